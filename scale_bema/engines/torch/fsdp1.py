"""The hook's view of a trained or reference model under FSDP1 (`FullyShardedDataParallel`)."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from scale_bema.engines.torch import checks, flat_parameters, stages
from scale_bema.engines.torch.base import Part, TorchOptimizerAdapter
from scale_bema.engines.torch.placement import shards_of
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.dtensor import local
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shape, Shard, with_tensors

PIPELINE_REFUSAL = "Pipeline stages under FSDP1 are not supported. Use FSDP2 (`fully_shard`)."


class _Weights:
    """A wrapped model's parameters and persistent buffers, under their names before wrapping."""

    def __init__(self, model: nn.Module) -> None:
        skeleton, self._flattened = flat_parameters.unflattened_skeleton(model)
        self.unwrapped, _ = unwrap(skeleton)
        self.whole = named_tensors(self.unwrapped)

    def source(self, key: str) -> Any:
        """Its place in a flat parameter, or the tensor itself if FSDP1 does not flatten it."""
        return self._flattened.get(id(self.whole[key]), self.whole[key])

    def local_shards(
        self, first_rank: int, without: Collection[Any] = ()
    ) -> list[tuple[Shard, torch.Tensor]]:
        sources = {key: self.source(key) for key in first_names(self.whole)}
        parts = _parts({key: s for key, s in sources.items() if s not in without}, first_rank)
        return with_tensors((part.shards for part in parts), _local_tensors(parts))


def _parts(sources: dict[str, Any], first_rank: int) -> list[Part]:
    """A box in a flat parameter is found by its size, strides and start in the local shard."""
    parts = []
    for key, source in sources.items():
        if isinstance(source, torch.Tensor):
            parts.append(Part(shards_of(key, source, first_rank), source))
            continue
        for box in source.shards(key, first_rank):
            view = box.size, source.strides, box.start
            parts.append(Part([replace(box, start=0)], source, view))
    return parts


def _local_tensors(parts: Sequence[Part]) -> list[torch.Tensor]:
    handles = {source.handle for _, source, view in parts if view}
    flat = {handle: flat_parameters.local_shard(handle) for handle in handles}
    return [_box(flat[each.handle], *view) if view else local(each) for _, each, view in parts]


def _box(flat: torch.Tensor, size: Shape, strides: Shape, start: int) -> torch.Tensor:
    return flat[start:].as_strided(size, strides)


class FSDP1Adapter(TorchOptimizerAdapter):
    """The masters are views of the flat shards, which FSDP1 casts as it gathers them."""

    def __init__(self, wrapped: nn.Module, optimizers: list[Any], shard_state: bool) -> None:
        self._model, self._first_rank = unwrap(wrapped)[0], ranks.members()[0]
        super().__init__([self._model], optimizers)
        with ranks.raise_on_all_ranks():
            if shard_state:
                raise InputError("`shard_state=True` is for DDP. FSDP1 shards the state anyway.")
            self._start()
        _, is_pipeline = stages.find([self.exported_model])
        if is_pipeline:
            raise UnsupportedError(PIPELINE_REFUSAL)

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
        self._check_names({key: weights.source(key) for key in weights.whole})
        return weights.local_shards(self._first_rank, without=self._names)

    def prepare_write(self) -> None:
        flat_parameters.reshard(self._model)

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        flat_parameters.refuse_summoned(self._model)
        return flat_parameters.gradients_stashed(self._model)

    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        weights = _Weights(self._model)
        checks.check_model(weights.unwrapped)
        checks.check_trained(weights.unwrapped, weights.whole, named)
        keys = (key for key, tensor in weights.whole.items() if isinstance(tensor, nn.Parameter))
        return {key: weights.source(key) for key in keys}

    def _parts_of(self, parameters: dict[str, Any]) -> list[Part]:
        return _parts(parameters, self._first_rank)

    def _trained_as(self, source: Any) -> torch.Tensor:
        return source if isinstance(source, torch.Tensor) else source.trained_as

    def _tables(self, layer: nn.Module) -> list[Any]:
        return [layer._modules]  # FSDP1 rewrites a layer's parameters in each pass


class FSDP1Reference(ReferenceAdapter):
    def __init__(self, model: nn.Module) -> None:
        flat_parameters.refuse_summoned(model)
        self._model, self.module = model, _Weights(model).unwrapped
        checks.check_model(self.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return _Weights(self._model).local_shards(ranks.members()[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        flat_parameters.reshard(self._model)
        yield
