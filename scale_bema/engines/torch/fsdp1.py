"""The hook's view of a trained or reference model under FSDP1 (`FullyShardedDataParallel`)."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from scale_bema.engines.torch import checks, flat_parameters
from scale_bema.engines.torch.base import TorchOptimizerAdapter
from scale_bema.engines.torch.placement import shards_of
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.dtensor import local
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shape, Shard, with_tensors


class _Part(NamedTuple):
    """A local tensor: one box in a flat parameter, or a tensor that FSDP1 does not flatten."""

    shards: list[Shard]
    source: Any
    """The flat parameter's handle, or the tensor itself."""
    view: tuple[Shape, Shape, int] | None = None
    """The box's size, strides and start in the flat parameter's local shard."""


class _Weights:
    """A wrapped model's parameters and persistent buffers, under their names before wrapping."""

    def __init__(self, model: nn.Module) -> None:
        skeleton, self._flattened = flat_parameters.skeleton(model)
        self.unwrapped, _ = unwrap(skeleton)
        self.whole = first_names(named_tensors(self.unwrapped))

    def trained_as(self, key: str) -> torch.Tensor:
        flattened = self._flattened.get(id(self.whole[key]))
        return self.whole[key] if flattened is None else flattened.trained_as

    def parts(self, keys: Iterable[str]) -> Iterator[_Part]:
        for key in keys:
            tensor = self.whole[key]
            if (flattened := self._flattened.get(id(tensor))) is None:
                yield _Part(shards_of(key, tensor), tensor)
                continue
            for box in flattened.shards(key):
                view = box.size, flattened.strides, box.start
                yield _Part([replace(box, start=0)], flattened.handle, view)

    def local_shards(self, keys: Iterable[str]) -> list[tuple[Shard, torch.Tensor]]:
        parts = list(self.parts(keys))
        return with_tensors((part.shards for part in parts), _local_tensors(parts))


def _local_tensors(parts: Sequence[_Part]) -> list[torch.Tensor]:
    handles = {part.source for part in parts if part.view}
    flat = {handle: flat_parameters.local_shard(handle) for handle in handles}
    return [_box(flat[source], *view) if view else local(source) for _, source, view in parts]


def _box(flat: torch.Tensor, size: Shape, strides: Shape, start: int) -> torch.Tensor:
    return flat[start:].as_strided(size, strides)


class FSDP1Adapter(TorchOptimizerAdapter):
    """The masters are views of the flat shards, which FSDP1 casts as it gathers them."""

    def __init__(self, wrapped: nn.Module, optimizers: list[Any], shard_state: bool) -> None:
        super().__init__(unwrap(wrapped)[0], optimizers)
        self._parts: list[_Part] = []
        with ranks.raise_on_all_ranks():
            if shard_state:
                raise InputError("`shard_state=True` is for DDP. FSDP1 shards the state anyway.")
            weights = self._track_new_parameters()
            for optimizer in optimizers:
                checks.check_optimizer(optimizer, self._trained)
            self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now
        checks.check_replicas_agree({key: weights.whole[key] for key in self._trained})

    @property
    def exported_model(self) -> nn.Module:
        return _Weights(self._model).unwrapped

    def masters(self) -> list[torch.Tensor]:
        return _local_tensors(self._parts)

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        parts = {index: self._parts[index] for index in indices}
        return dict(zip(parts, _local_tensors([*parts.values()]), strict=True))

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        weights = _Weights(self._model)
        return weights.local_shards(key for key in weights.whole if key not in self._trained)

    def prepare_write(self) -> None:
        flat_parameters.reshard(self._model)

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        flat_parameters.refuse_summoned(self._model)
        return flat_parameters.gradients_stashed(self._model)

    def _track_new_parameters(self) -> _Weights:
        """Add the parameters that take gradients and have no state yet."""
        weights = _Weights(self._model)
        checks.check_model(weights.unwrapped)
        checks.check_trained(weights.unwrapped, weights.whole)
        others = {
            key: weights.trained_as(key)
            for key, tensor in weights.whole.items()
            if isinstance(tensor, nn.Parameter) and key not in self._trained
        }
        new = {key: parameter for key, parameter in others.items() if parameter.requires_grad}
        self._parts += weights.parts(new)
        self.shards[:] = [part.shards for part in self._parts]
        self._trained |= new
        self._frozen = [parameter for key, parameter in others.items() if key not in new]
        return weights


class FSDP1Reference(ReferenceAdapter):
    def __init__(self, model: nn.Module) -> None:
        flat_parameters.refuse_summoned(model)
        self._model, self.module = model, _Weights(model).unwrapped
        checks.check_model(self.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        weights = _Weights(self._model)
        return weights.local_shards(weights.whole)

    @contextmanager
    def writing(self) -> Iterator[None]:
        flat_parameters.reshard(self._model)
        yield
