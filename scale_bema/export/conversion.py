"""Transformers renames, fuses and splits tensors as it loads them. This undoes that, lazily.

Its own inverse needs the whole state dict in memory. So it is run on meta tensors, and what it did
to each is done again when that tensor is read.
"""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from scale_bema.export.tensors import Derivations, Tensors, lazy, metas, spec_of
from scale_bema.sharding.shard import LazyShard, Region, TensorSpec

Values = Mapping[str, torch.Tensor]


def to_disk_layout(model: Any, tensors: Tensors) -> Tensors:
    """`tensors`, named as in `model`'s memory, as its `save_pretrained` would write them."""
    from transformers.core_model_loading import revert_weight_conversion

    inputs = metas({key: spec_of(tensor) for key, tensor in tensors.items()})
    try:
        with _Recorder(inputs) as recorder:
            outputs = revert_weight_conversion(_WholeShapes(model, inputs), dict(inputs))
    except (RuntimeError, ValueError) as error:  # a conversion that has no inverse, or needs values
        warnings.warn(
            f"Transformers cannot undo how it converted this model's weights ({error!r}), so they "
            f"keep the names that they have in memory.",
            stacklevel=2,
        )
        return tensors

    keys = {meta.untyped_storage(): key for key, meta in inputs.items()}
    derivations = Derivations()
    converted: Tensors = {}
    for name, meta in outputs.items():
        spec = TensorSpec(tuple(meta.shape), meta.dtype)
        if (key := keys.get(meta.untyped_storage())) is None:
            recipe = recorder.recipes[id(meta)]
            needed = {key: tensors[key] for key in sorted(recipe.inputs)}
            converted |= derivations.add(needed, partial(_named, name, recipe), {name: spec})
        elif meta is inputs[key]:
            converted[name] = lazy(name, spec, tensors[key].read)
        else:
            converted[name] = lazy(name, spec, partial(_read_view, tensors[key], meta))
    return converted


def rearranged(model: Any, tensors: Tensors) -> Tensors:
    """As `to_disk_layout`, for a `model` built from a config, which knows no files of its own.

    If no tensor has to be split or joined, the names stay: both spellings are in use on disk.
    """
    converted = to_disk_layout(model, tensors)
    return converted if renames(tensors, converted) is None else tensors


def renames(before: Tensors, after: Tensors) -> dict[str, str] | None:
    """The new name for each old one, or None if a conversion did more than rename and drop."""
    keys = {id(tensor.read): key for key, tensor in before.items()}
    names = {keys[id(t.read)]: name for name, t in after.items() if id(t.read) in keys}
    return names if len(names) == len(after) else None


def _read_view(source: LazyShard, view: torch.Tensor, region: Region) -> torch.Tensor:
    """Read only the smallest contiguous box around a view: one expert's matrix, not all of them."""
    view, shape = view[region], source.shard.shape
    first = int(view.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    box, start, spans_rows = [], 0, False
    corners = zip(np.unravel_index(first, shape), np.unravel_index(last, shape), strict=True)
    for dim, (low, high) in enumerate(corners):
        box.append(slice(0, shape[dim]) if spans_rows else slice(int(low), int(high) + 1))
        start += box[-1].start * math.prod(shape[dim + 1 :])
        spans_rows |= bool(low != high)
    values = source.read(tuple(box)).flatten()[first - start :]
    return values.as_strided(view.shape, view.stride())


class _Recipe(NamedTuple):
    """How a tensor is made from those of the state dict."""

    inputs: frozenset[str]
    compute: Callable[[Values], torch.Tensor]
    meta: torch.Tensor
    """Kept alive, because its id finds the recipe."""


def _named(name: str, recipe: _Recipe, values: Values) -> Values:
    return {name: recipe.compute(values)}


class _Recorder(TorchFunctionMode):
    """Notes the recipe of each tensor that is made from `inputs`."""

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
            real = tree_map(lambda x: used[id(x)].compute(values) if id(x) in used else x, call)
            return tree_leaves(func(*real[0], **real[1]))[index]

        result = func(*call[0], **call[1])
        for index, output in enumerate(tree_leaves(result)):
            if isinstance(output, torch.Tensor):
                self.recipes[id(output)] = _Recipe(inputs, partial(compute, index), output)
        return result


class _WholeShapes:
    """A model for conversions that ask for a parameter's shape, which ZeRO-3 has emptied."""

    def __init__(self, model: Any, parameters: Values) -> None:
        self._model, self.get_parameter = model, parameters.__getitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
