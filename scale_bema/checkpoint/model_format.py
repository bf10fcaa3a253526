"""What an exported folder needs besides tensors, for plain, Transformers and PEFT models."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class ModelFormat:
    """How one kind of model is written. The defaults give a bare `model.safetensors`."""

    stem: str = "model"
    """The weight files' name."""
    rename: Callable[[str], str | None] = str
    """A parameter's name in the files, or None to leave it out."""
    write_extras: Callable[[Path, torch.dtype], object] = lambda folder, dtype: None
    """Writes config and tokenizer files, given the weights' dtype."""


def format_for(model: Any, tokenizer: Any = None) -> ModelFormat:
    """The format in which `model`'s own library would load it again."""
    if getattr(model, "peft_config", None):
        return _adapter_format(model, tokenizer)
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        return ModelFormat(write_extras=partial(_write_pretrained, model, tokenizer))
    return ModelFormat(write_extras=lambda folder, _: _write_tokenizer(model, tokenizer, folder))


def _write_pretrained(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    if type(model).__module__.startswith("transformers"):
        config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if (generation := getattr(model, "generation_config", None)) is not None:
        # `save_pretrained` refuses settings that many published models have.
        generation.to_json_file(folder / "generation_config.json")
    _write_tokenizer(model, tokenizer, folder)


def _write_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    source = getattr(getattr(model, "config", None), "name_or_path", None)
    if tokenizer is None and source:
        from transformers import AutoTokenizer
        from transformers.utils import cached_file

        try:
            # Without its files, AutoTokenizer would make up an empty tokenizer.
            if not any(_is_local(cached_file, source, name) for name in _TOKENIZER_FILES):
                raise FileNotFoundError("no tokenizer files")
            tokenizer = AutoTokenizer.from_pretrained(
                source, local_files_only=True, trust_remote_code=False
            )
        except (OSError, ValueError, ImportError):
            if getattr(model, "main_input_name", None) == "input_ids":
                warnings.warn(
                    f"The export has no tokenizer, because none could be loaded from {source}. "
                    f"Pass one as `export(path, tokenizer=...)`.",
                    stacklevel=2,
                )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def _is_local(cached_file: Callable[..., str | None], source: str, name: str) -> bool:
    try:
        return cached_file(source, name, local_files_only=True) is not None
    except OSError:
        return False


def _adapter_format(model: Any, tokenizer: Any) -> ModelFormat:
    """The active adapter alone, under the names that PEFT gives it."""
    from peft import PeftModel, get_peft_model_state_dict

    wrapped = isinstance(model, PeftModel)
    adapter = (model.active_adapters if wrapped else model.active_adapters())[0]
    # PEFT is shown a stand-in for each tensor, and its answer tells which it keeps under what name.
    tensors = {**model.state_dict(keep_vars=True)}
    stand_ins = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}
    keys = {id(stand_in): key for key, stand_in in stand_ins.items()}
    kept = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    prefix = "" if wrapped else "base_model.model."
    names = {keys[id(stand_in)]: prefix + name for name, stand_in in kept.items()}

    def write_extras(folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(model.peft_config[adapter])
        config.inference_mode = True
        config.save_pretrained(folder)
        _write_tokenizer(model, tokenizer, folder)

    return ModelFormat("adapter_model", names.get, write_extras)
