"""How a model is exported: plain, or as Transformers, PEFT or diffusers would save it."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.errors import InputError
from scale_bema.export import peft_adapter, source_files
from scale_bema.export.config_files import edited
from scale_bema.export.conversion import renames, to_disk_layout
from scale_bema.export.libraries import (
    base_model,
    check_loadable,
    generation_config_of,
    is_diffusers_model,
    is_transformers_model,
    original_class,
)
from scale_bema.export.peft_adapter import Merge
from scale_bema.export.tensors import Tensors, aliases, placeholders, placeholders_of
from scale_bema.sharding.names import first_names, named_tensors, plain_name
from scale_bema.sharding.shard import LazyShard, TensorSpec

MODEL, ADAPTER, DIFFUSERS = STEMS = "model", "adapter_model", "diffusion_pytorch_model"
"""The names of weight files, without `.safetensors`."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Ties = Iterable[Sequence[str]]
"""For each tensor, all its names."""


@dataclass(frozen=True)
class ModelFormat:
    """How one kind of model is written. The defaults give a bare `model.safetensors`."""

    stem: str = MODEL
    convert: Callable[[Tensors], Tensors] = dict
    """Converts the model's tensors to those in the files. A tied input has only its first name."""
    write_extras: Callable[[Path, torch.dtype], object] = lambda folder, dtype: None
    """Writes all other files, given the weights' dtype."""
    dtype_of: Callable[[LazyShard], torch.dtype] = lambda piece: piece.dtype
    """The dtype in which `convert` needs a piece's tensor."""
    diffusers_lora: bool = False
    """Whether an adapter is also written under the names that diffusers loads."""
    check: Callable[[], object] = lambda: None
    """Raises what `convert` would, without reading a tensor."""

    def renames(self, specs: Mapping[str, TensorSpec]) -> dict[str, str | None]:
        """The keys that `convert` renames, or drops (None). Empty if it also splits or joins."""
        tensors = placeholders(specs)
        if (names := renames(tensors, self.convert(tensors))) is None:
            return {}
        return {key: name for key in specs if (name := names.get(plain_name(key))) != key}


def format_for(
    model: Any,
    tokenizer: Any = None,
    trained: Collection[str] = (),
    *,
    dtype: torch.dtype | None = None,
    merge_adapter: bool = False,
) -> ModelFormat:
    """The format in which `model`'s own library would load it again.

    `trained` names the parameters that have been trained, even if they are frozen now.
    """
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"dtype is one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
    dtype_of = partial(_dtype_in_file, base_model(model), dtype)
    if merge_adapter:
        library = _merged_format(Merge(model), dtype_of)
    else:
        library = replace(library_format(model, trained), dtype_of=dtype_of)

    def write_extras(folder: Path, weights_dtype: torch.dtype) -> None:
        check_loadable(model, trained)
        library.write_extras(folder, dtype or weights_dtype)
        source_files.write_source_files(model, tokenizer, folder)

    return replace(library, write_extras=write_extras)


def library_format(model: Any, trained: Collection[str]) -> ModelFormat:
    """Like `format_for`, without the files from the folder that the model was loaded from."""
    is_adapter = getattr(model, "peft_config", None)
    return _adapter_format(model, trained) if is_adapter else _whole_format(model)


def _dtype_in_file(model: Any, dtype: torch.dtype | None, piece: LazyShard) -> torch.dtype:
    if dtype is None or piece.dtype not in _DTYPES:
        return piece.dtype
    # `from_pretrained(dtype=)` keeps some tensors in fp32, such as the biases that balance experts.
    in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if any(f".{name}." in f".{piece.shard.key}." for name in in_fp32):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def _adapter_format(model: Any, trained: Collection[str]) -> ModelFormat:
    names = peft_adapter.file_names(model, set(map(plain_name, trained)))
    return ModelFormat(
        ADAPTER,
        lambda tensors: {name: tensors[key] for name, key in names.items()},
        lambda folder, _: peft_adapter.write_config(model, folder),
        diffusers_lora=is_diffusers_model(base_model(model)),
    )


def _merged_format(merge: Merge, dtype_of: Callable[[LazyShard], torch.dtype]) -> ModelFormat:
    base, inputs = _whole_format(merge.base, merge.ties()), merge.inputs
    firsts = [names[0] for names in merge.ties()]

    def convert(tensors: Tensors) -> Tensors:
        merged = merge.apply(tensors, dtype_of)
        return base.convert({name: merged[name] for name in firsts})

    def dtype_before_merge(piece: LazyShard) -> torch.dtype:
        """A merge's inputs keep their precision, so that its result is rounded only once."""
        if plain_name(piece.shard.key) in inputs:
            return torch.promote_types(piece.dtype, dtype_of(piece))
        return dtype_of(piece)

    return replace(base, convert=convert, dtype_of=dtype_before_merge)


def _whole_format(model: Any, ties: Ties | None = None) -> ModelFormat:
    """The format of a whole model. After a merge, `ties` replaces the ties that `model` has."""
    if is_transformers_model(model):
        return _transformers_format(model, ties)
    if is_diffusers_model(model):
        ties = ties or aliases(named_tensors(model))
        copies = {name: names[0] for names in ties for name in names}  # its loader ties nothing
        return ModelFormat(
            DIFFUSERS,
            lambda tensors: {name: tensors[key] for name, key in copies.items()},
            lambda folder, _: _write_diffusers_config(model, folder),
        )
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        return ModelFormat(write_extras=partial(_write_configs, model, False))
    return ModelFormat()


def _transformers_format(model: Any, ties: Ties | None) -> ModelFormat:
    """A tied tensor is stored only under the names that `from_pretrained` does not tie itself."""
    declared = getattr(model, "all_tied_weights_keys", {})
    # A merge undoes a declared tie if only one of the two layers has an adapter.
    untied = ties is not None and any(
        name in declared and declared[name] not in names for names in ties for name in names
    )
    ignored = set(model._keys_to_ignore_on_save or ())
    stored_as = {
        names[0]: [name for name in names if untied or name not in declared] or names[:1]
        for names in ties or aliases(named_tensors(model))
    }

    def convert(tensors: Tensors) -> Tensors:
        stored = {name: t for key, t in tensors.items() for name in stored_as.get(key, [key])}
        return to_disk_layout(model, {key: t for key, t in stored.items() if key not in ignored})

    def check() -> None:
        convert(placeholders_of(first_names(named_tensors(model))))

    return ModelFormat(MODEL, convert, partial(_write_configs, model, untied), check=check)


def _write_configs(model: Any, untied: bool, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    parts: list[Any] = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    for part in (config, *parts):
        if getattr(part, "dtype", None):
            part.dtype = dtype
        if untied and getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    if is_transformers_model(model):
        config.architectures = [original_class(model).__name__]
        if model._auto_class is not None:
            from transformers.dynamic_module_utils import custom_object_save

            # It copies the source files of its argument's class, so pass an empty instance.
            custom_object_save(object.__new__(original_class(model)), folder, config=config)
    config.save_pretrained(folder)
    if (generation := generation_config_of(model)) is not None:
        # Not `save_pretrained`, which refuses settings that many published models have.
        generation.to_json_file(folder / "generation_config.json")


def _write_diffusers_config(model: Any, folder: Path) -> None:
    model.save_config(folder)
    with edited(folder / model.config_name) as config:
        config["_class_name"] = original_class(model).__name__
