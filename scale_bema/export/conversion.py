"""Transformers renames, fuses and splits tensors as it loads them. This undoes that, lazily.

Transformers' own `revert_weight_conversion` needs the whole state dict in memory. So we run it on
meta tensors, record its operations, and replay them when a tensor is read.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from scale_bema.errors import UnsupportedError
from scale_bema.export.tensors import (
    Derivations,
    DerivedRead,
    Tensors,
    computations,
    connected_groups,
    lazy,
    metas,
    specs_of,
)
from scale_bema.sharding.shard import LazyShard, Region, TensorSpec

Values = dict[Any, torch.Tensor]
"""The state dict's tensors by key, and what has been computed from them so far."""


def to_disk_layout(model: Any, tensors: Tensors) -> Tensors:
    """Convert `tensors` from `model`'s state dict to what its `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    inputs = metas(specs_of(tensors))
    try:
        with _Recorder(inputs) as recorder:
            outputs = revert_weight_conversion(_WithoutZero3(model, inputs), dict(inputs))
    except (RuntimeError, ValueError) as error:  # a conversion that has no inverse, or needs values
        raise UnsupportedError(
            f"This {type(model).__name__} cannot be exported with the names and shapes that its "
            f"files have: how Transformers converts them as it loads cannot be undone ({error!r})."
        ) from error

    recipes = {name: recorder.recipes[id(meta)] for name, meta in outputs.items()}
    specs = {name: TensorSpec(tuple(meta.shape), meta.dtype) for name, meta in outputs.items()}
    derivations = Derivations()
    converted: Tensors = {}
    # Results that share an input are made together, so that it is read once.
    for names in connected_groups({name: recipe.inputs for name, recipe in recipes.items()}):
        needed = sorted(set().union(*(recipes[name].inputs for name in names)))
        if len(needed) == 1 and all(_is_box(outputs[name], inputs[needed[0]]) for name in names):
            # These are only slices of one tensor, so they can be read a block at a time.
            source, whole = tensors[needed[0]], inputs[needed[0]]
            for name in names:
                part = partial(_read_box, source, whole, outputs[name])
                is_whole = outputs[name] is whole
                read = source.read if is_whole else DerivedRead(part, computations([source]))
                converted[name] = lazy(name, specs[name], read)
        else:
            converted |= derivations.add(
                {key: tensors[key] for key in needed},
                partial(_compute, {name: recipes[name] for name in names}),
                {name: specs[name] for name in names},
            )
    return converted


def rearranged(model: Any, tensors: Tensors) -> Tensors:
    """Like `to_disk_layout`, for a `model` that was built from a config and not loaded from files.

    If no tensor has to be split or joined, the names stay: both spellings are in use on disk.
    """
    converted = to_disk_layout(model, tensors)
    return converted if renames(tensors, converted) is None else tensors


def renames(before: Tensors, after: Tensors) -> dict[str, str] | None:
    """The new name for each old one, or None if a conversion did more than rename and drop."""
    keys = {id(tensor.read): key for key, tensor in before.items()}
    names = {keys[id(t.read)]: name for name, t in after.items() if id(t.read) in keys}
    return names if len(names) == len(after) else None


def _is_box(view: torch.Tensor, whole: torch.Tensor) -> bool:
    """Whether `view` is a box of `whole`, with its axes in any order: one expert's matrix, say."""
    if view.untyped_storage() is not whole.untyped_storage() or view.dtype != whole.dtype:
        return False
    if view is whole or not view.numel():
        return True
    box = _box(view, whole)
    return whole[box].numel() == view.numel() == math.prod(a.stop - a.start for a in box)


def _box(view: torch.Tensor, whole: torch.Tensor) -> Region:
    """The region of `whole` that `view` covers, worked out from its offset and strides."""
    lengths = {step: n for n, step in zip(view.shape, view.stride(), strict=True) if n > 1}
    corner = map(int, np.unravel_index(int(view.storage_offset()), whole.shape))
    axes = zip(corner, whole.shape, whole.stride(), strict=True)
    return tuple(slice(at, at + (lengths.get(step, 1) if n > 1 else 1)) for at, n, step in axes)


def _read_box(
    source: LazyShard, whole: torch.Tensor, view: torch.Tensor, region: Region
) -> torch.Tensor:
    view = view[region]
    values = source.read(_box(view, whole))
    axes = zip(values.shape, whole.stride(), values.stride(), strict=True)
    steps = {in_whole: in_values for n, in_whole, in_values in axes if n > 1}
    return values.as_strided(view.shape, [steps.get(step, 1) for step in view.stride()])


class _Recipe(NamedTuple):
    """How a tensor is made from those of the state dict."""

    inputs: frozenset[str]
    compute: Callable[[Values], torch.Tensor]
    meta: torch.Tensor
    """Kept alive, because recipes are looked up by its id."""


def _compute(recipes: Mapping[str, _Recipe], values: Values) -> Values:
    return {name: recipe.compute(values) for name, recipe in recipes.items()}


class _Recorder(TorchFunctionMode):
    """Records the recipe of each tensor that is made from `inputs`."""

    def __init__(self, inputs: Values) -> None:
        super().__init__()
        self.recipes = {
            id(meta): _Recipe(frozenset([key]), itemgetter(key), meta)
            for key, meta in inputs.items()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous:  # a copy would hide that the result is a view
            return args[0]
        if re.fullmatch(r"__setitem__|[a-z_]*[a-z]_", func.__name__):
            raise NotImplementedError(f"{func.__name__} works in place, which is not recorded")
        call = (args, kwargs or {})
        used = {id(x): self.recipes[id(x)] for x in tree_leaves(call) if id(x) in self.recipes}
        inputs = frozenset().union(*(recipe.inputs for recipe in used.values()))

        def compute(index: int, values: Values) -> torch.Tensor:
            if (compute, index) not in values:
                # Replay the call, with real values in place of the meta tensors.
                real = tree_map(lambda x: used[id(x)].compute(values) if id(x) in used else x, call)
                results = tree_leaves(func(*real[0], **real[1]))
                values.update({(compute, n): result for n, result in enumerate(results)})
            return values[compute, index]

        result = func(*call[0], **call[1])
        for index, output in enumerate(tree_leaves(result)):
            if isinstance(output, torch.Tensor):
                self.recipes[id(output)] = _Recipe(inputs, partial(compute, index), output)
        return result


class _WithoutZero3:
    """A model as conversions would see it, had it been loaded without ZeRO-3."""

    def __init__(self, model: Any, parameters: Values) -> None:
        # Some conversions ask for a parameter's shape, which ZeRO-3 has emptied.
        self._model, self.get_parameter = model, parameters.__getitem__
        # Under ZeRO-3, Transformers also keeps the conversions that the source did not need.
        # Undoing those would give names that it never had, such as LayerNorm.gamma.
        conversions = getattr(model, "_weight_conversions", None) or []
        records_use = conversions and hasattr(conversions[0], "was_used")  # not in early releases
        if records_use and any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            self._weight_conversions = [each for each in conversions if each.was_used()]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
