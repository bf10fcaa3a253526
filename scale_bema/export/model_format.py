"""What an exported folder needs besides tensors, for plain, Transformers and PEFT models."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.sharding.names import first_names, named_tensors, plain_name
from scale_bema.sharding.shard import LazyShard

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class ModelFormat:
    """How one kind of model is written. The defaults give a bare `model.safetensors`."""

    stem: str = "model"
    """The weight files' name, without `.safetensors`."""
    rename: Callable[[str], str | None] = plain_name
    """A parameter's name in the files, or None to leave it out."""
    write_extras: Callable[[Path, torch.dtype], object] = lambda folder, dtype: None
    """Writes config and tokenizer files, given the weights' dtype."""
    copies: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A tied tensor's other names, for loaders that expect a copy under each name."""

    def with_copies(self, pieces: Iterable[LazyShard]) -> Iterator[LazyShard]:
        for piece in pieces:
            yield piece
            for key in self.copies.get(plain_name(piece.shard.key), ()):
                yield piece._replace(shard=replace(piece.shard, key=key))


def format_for(model: Any, tokenizer: Any = None, trained: Collection[str] = ()) -> ModelFormat:
    """The format in which `model`'s own library would load it again.

    `trained` names the parameters that have been trained, even if they are frozen now.
    """
    if getattr(model, "peft_config", None):
        return _adapter_format(model, tokenizer, set(map(plain_name, trained)))
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        names = _hub_names(model)
        return ModelFormat(
            rename=lambda key: names.get(plain_name(key), plain_name(key)),
            write_extras=partial(_write_pretrained, model, tokenizer),
        )
    return ModelFormat(write_extras=lambda folder, _: _write_tokenizer(model, tokenizer, folder))


def _is_transformers_model(model: Any) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def _hub_names(model: Any) -> dict[str, str]:
    """Transformers renames some tensors on loading. These are their names in the original files.

    If it also rearranged tensors, as when it fuses experts, all names stay as they are in memory.
    """
    if not _is_transformers_model(model):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    tensors = named_tensors(model)
    try:
        names = _trace_renames(tensors, partial(revert_weight_conversion, model))
    except (RuntimeError, ValueError):  # a rearrangement that has no inverse, or needs values
        return {}
    return names if names and names.keys() == tensors.keys() else {}


def _trace_renames(tensors: Mapping[str, torch.Tensor], convert: Callable) -> dict[str, str] | None:
    """Old name to new name for each tensor that `convert` keeps, or None if it computes new ones.

    It is run on meta tensors of the whole shapes, which ZeRO-3 keeps in `ds_shape`.
    """
    metas = {
        key: torch.empty(getattr(tensor, "ds_shape", tensor.shape), device="meta")
        for key, tensor in tensors.items()
    }
    keys = {id(meta): key for key, meta in metas.items()}
    kept = convert(dict(metas))
    if not all(id(meta) in keys for meta in kept.values()):
        return None
    return {keys[id(meta)]: name for name, meta in kept.items()}


def _write_pretrained(model: Any, tokenizer: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    if _is_transformers_model(model):
        config.architectures = [_original_class(model).__name__]
        if model._auto_class is not None:
            from transformers.dynamic_module_utils import custom_object_save

            # It copies the source files of its argument's class, so pass an empty instance.
            custom_object_save(object.__new__(_original_class(model)), folder, config=config)
    config.save_pretrained(folder)
    if (generation := getattr(model, "generation_config", None)) is not None:
        # Not `save_pretrained`, which refuses settings that many published models have.
        generation.to_json_file(folder / "generation_config.json")
    _write_tokenizer(model, tokenizer, folder)


def _original_class(model: Any) -> type:
    """FSDP2 gives a module a new class, such as FSDPLlamaForCausalLM, that no loader knows."""
    classes = type(model).__mro__
    return next(cls for cls in classes if not cls.__module__.startswith("torch.distributed"))


def _write_tokenizer(model: Any, tokenizer: Any, folder: Path) -> None:
    source = getattr(getattr(model, "config", None), "name_or_path", None)
    if tokenizer is None and source:
        from transformers import AutoTokenizer

        try:
            # Without its files, AutoTokenizer would make up an empty tokenizer.
            if not any(_is_on_disk(source, name) for name in _TOKENIZER_FILES):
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


def _is_on_disk(source: str, name: str) -> bool:
    from transformers.utils import cached_file

    try:
        return cached_file(source, name, local_files_only=True) is not None
    except OSError:
        return False


def active_adapter(model: Any) -> str:
    """The name of the PEFT adapter that `model` trains."""
    if not getattr(model, "peft_config", None):
        raise InputError("The trained model has no PEFT adapter.")
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise UnsupportedError(f"One PEFT adapter must be active, not {len(names)}: {names}.")
    return names[0]


def _adapter_format(model: Any, tokenizer: Any, trained: set[str]) -> ModelFormat:
    """The active adapter under PEFT's names, with whatever else differs from the base model."""
    from peft import PeftModel

    adapter, tensors = active_adapter(model), named_tensors(model)
    names = _adapter_names(model, adapter, tensors)
    first = {id(tensor): key for key, tensor in first_names(tensors).items()}
    # Changed base weights go into the file too: PEFT loads every key that the model has.
    included = {id(tensors[key]) for key in names}
    changed = _changed_base_tensors(model, adapter)
    for key in first.values():
        tensor = tensors[key]
        other_adapter = not model.peft_config.keys().isdisjoint(key.split("."))
        differs = key in trained or tensor.requires_grad or id(tensor) in changed
        if differs and id(tensor) not in included and not other_adapter:
            names[key] = key
    copies: dict[str, list[str]] = {}
    for key in names:
        if first[id(tensors[key])] != key:
            copies.setdefault(first[id(tensors[key])], []).append(key)
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."

    def rename(key: str) -> str | None:
        name = names.get(plain_name(key))
        return name and prefix + name

    return ModelFormat(
        "adapter_model", rename, partial(_write_adapter_config, model, adapter, tokenizer), copies
    )


def _adapter_names(model: Any, adapter: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The tensors that PEFT would save for `adapter`, with their names in its file."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    unsupported = UnsupportedError(
        f"A {type(config).__name__} adapter cannot be exported, because PEFT computes its file "
        f"from the weights. Call `model.save_pretrained` inside `with bema.swapped()` instead."
    )
    if config.is_prompt_learning:
        raise unsupported
    convert = partial(get_peft_model_state_dict, adapter_name=adapter, save_embedding_layers=False)
    try:
        names = _trace_renames(tensors, partial(convert, model))
    except (RuntimeError, IndexError) as error:
        raise unsupported from error
    if names is None:
        raise unsupported
    return names


def _changed_base_tensors(model: Any, adapter: str) -> set[int]:
    """The ids of what changes without a gradient: running statistics and resized embeddings."""
    norms = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    tensors: list[torch.Tensor] = [buffer for norm in norms for buffer in norm.buffers()]
    if _vocabulary_was_resized(model, model.peft_config[adapter].base_model_name_or_path):
        embeddings = model.get_input_embeddings(), model.get_output_embeddings()
        tensors += nn.ModuleList(filter(None, embeddings)).parameters()
    return set(map(id, tensors))


def _vocabulary_was_resized(model: Any, base: str | None) -> bool:
    config = getattr(model, "config", None)
    if not base or config is None or not hasattr(config, "get_text_config"):
        return False
    if not _is_on_disk(base, "config.json"):
        return False
    original = type(config).from_pretrained(base, local_files_only=True)
    sizes = {getattr(each.get_text_config(), "vocab_size", None) for each in (original, config)}
    return len(sizes) > 1


def _write_adapter_config(
    model: Any, adapter: str, tokenizer: Any, folder: Path, dtype: torch.dtype
) -> None:
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    mapping = None
    if config.task_type is None:  # then AutoPeftModel needs to be told the class
        cls = _original_class(base)
        mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(folder, auto_mapping_dict=mapping)
    _write_tokenizer(model, tokenizer, folder)
