"""The shards and swap of a model under FSDP1 (`FullyShardedDataParallel`).

FSDP1 lays each unit's parameters end to end in one flat parameter, and gives each rank one range of
that. A rank may so hold all of a parameter, a part that starts in the middle of a row, or none of
it. Only this file uses FSDP1's private names.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from scale_bema.engines.torch import placement
from scale_bema.engines.torch.base import Part, TorchOptimizerAdapter
from scale_bema.engines.torch.placement import shards_of
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard, local_tensor, slice_shards, with_tensors

PIPELINE_REFUSAL = "Pipeline stages under FSDP1 are not supported. Use FSDP2 (`fully_shard`)."


def is_used_in(model: nn.Module) -> bool:
    return bool(_units(model))


class FSDP1Adapter(TorchOptimizerAdapter):
    """The masters are views of this rank's flat shards. Mixed precision casts only their copies."""

    def __init__(self, wrapped: nn.Module, optimizers: list[Any], shard_state: bool) -> None:
        self._model, self._first_rank = unwrap(wrapped)[0], ranks.members()[0]
        super().__init__([self._model], optimizers)
        with ranks.raise_on_all_ranks():
            if shard_state:
                raise InputError("`shard_state=True` is for DDP. FSDP1 shards the state anyway.")
            self._map_model()
        _, is_pipeline = placement.find_stages([self.exported_model])
        if is_pipeline:
            raise UnsupportedError(PIPELINE_REFUSAL)

    def masters(self) -> list[torch.Tensor]:
        return _local_tensors(self._parts)

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        parts = {index: self._parts[index] for index in indices}
        return dict(zip(parts, _local_tensors([*parts.values()]), strict=True))

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        weights = _Unflattened(self._model)
        self._check_names({key: weights.source(key) for key in weights.whole})
        return weights.local_shards(self._first_rank, without=self._names)

    @property
    def exported_model(self) -> nn.Module:
        return _Unflattened(self._model).unwrapped

    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        weights = _Unflattened(self._model)
        placement.check_trained(weights.unwrapped, weights.whole, named)
        keys = (key for key, tensor in weights.whole.items() if isinstance(tensor, nn.Parameter))
        return {key: weights.source(key) for key in keys}

    def _parts_of(self, parameters: dict[str, Any]) -> list[Part]:
        return _parts(parameters, self._first_rank)

    def _optimizer_param(self, source: Any) -> torch.Tensor:
        return source if isinstance(source, torch.Tensor) else source.optimizer_param

    def _tables(self, layer: nn.Module) -> list[Any]:
        return [layer._modules]  # FSDP1 rewrites a layer's parameters in each pass

    def prepare_write(self) -> None:
        _reshard(self._model)

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        _refuse_summoned(self._model)
        return _gradients_stashed(self._model)


class FSDP1Reference(ReferenceAdapter):
    """An FSDP1 model that averaged weights are copied into."""

    def __init__(self, model: nn.Module) -> None:
        _refuse_summoned(model)
        self._model, self.module = model, _Unflattened(model).unwrapped
        placement.check_model(self.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return _Unflattened(self._model).local_shards(ranks.members()[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        _reshard(self._model)
        yield


# Finding the model's parameters in the flat ones


@dataclass(frozen=True)
class _Flattened:
    """One of the model's parameters, as a range of a flat parameter."""

    handle: Any
    index: int

    @property
    def optimizer_param(self) -> nn.Parameter:
        """What an optimizer would hold: the original under `use_orig_params`, else the flat one."""
        flat = self.handle.flat_param
        return flat if flat._params is None else flat._params[self.index]

    @property
    def strides(self) -> tuple[int, ...]:
        """The whole parameter's strides. FSDP1 flattens it in the order of its memory format."""
        flat = self.handle.flat_param
        if flat._contiguities[self.index]:
            return torch.empty(flat._shapes[self.index], device="meta").stride()
        return flat._strides[self.index]

    def shards(self, key: str, first_rank: int) -> list[Shard]:
        """This rank's boxes. Each lies at its `start` in the local shard, with `strides`."""
        flat = self.handle.flat_param
        shape, place = tuple(flat._shapes[self.index]), flat._shard_param_infos[self.index]
        if not place.in_shard:
            return []
        owned = dist.get_rank() == first_rank
        if self.handle.uses_sharded_strategy:
            # Under hybrid sharding, several groups hold the same shards. The first stores them.
            owned = first_rank in dist.get_process_group_ranks(self.handle.process_group)
        # Cut the range into boxes with the dimensions in memory order, then restore their order.
        order = sorted(range(len(shape)), key=self.strides.__getitem__, reverse=True)
        in_memory = Shard.whole(key, [shape[dim] for dim in order], owned=owned)
        span = place.intra_param_start_idx, place.intra_param_end_idx + 1

        def in_shape_order(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(values[order.index(dim)] for dim in range(len(shape)))

        return [
            replace(
                box, shape=shape, offset=in_shape_order(box.offset), size=in_shape_order(box.size)
            )
            for box in slice_shards([in_memory], *span, at=place.offset_in_shard)
        ]


class _Unflattened:
    """A wrapped model's parameters and persistent buffers, under their names before wrapping."""

    def __init__(self, model: nn.Module) -> None:
        skeleton, self._flattened = _unflattened_skeleton(model)
        self.unwrapped, _ = unwrap(skeleton)
        self.whole = named_tensors(self.unwrapped)

    def source(self, key: str) -> Any:
        """A tensor's place in a flat parameter, or the tensor itself if it is not flattened."""
        return self._flattened.get(id(self.whole[key]), self.whole[key])

    def local_shards(
        self, first_rank: int, without: Collection[Any] = ()
    ) -> list[tuple[Shard, torch.Tensor]]:
        sources = {key: self.source(key) for key in first_names(self.whole)}
        parts = _parts({key: s for key, s in sources.items() if s not in without}, first_rank)
        return with_tensors((part.shards for part in parts), _local_tensors(parts))


def _unflattened_skeleton(model: nn.Module) -> tuple[nn.Module, dict[int, _Flattened]]:
    """`model` as it was before wrapping, with meta tensors for the flattened parameters.

    It shares everything else with `model`, whose own `state_dict` would gather all weights. Also
    returns where the values of each meta tensor lie, by its id.
    """
    metas: dict[nn.Module, dict[str, nn.Parameter]] = defaultdict(dict)
    flattened = {}
    for handle in _handles(model):
        flat = handle.flat_param
        dtype = getattr(flat, "_local_shard", flat).dtype
        for index, (name, module, _) in enumerate(flat._param_infos):
            if flat._param_extensions[index] is not None:
                raise UnsupportedError(
                    f"{flat._fqns[index]} is split by tensor parallelism under FSDP1, which "
                    f"scale_bema cannot map. Use FSDP2 (`fully_shard`)."
                )
            source = _Flattened(handle, index)
            values = torch.empty(flat._shapes[index], dtype=dtype, device="meta")
            meta = metas[module][name] = nn.Parameter(values, source.optimizer_param.requires_grad)
            flattened[id(meta)] = source
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            metas[module][name] = metas[first_module][first_name]

    def rebuild(module: Any) -> Any:
        if isinstance(module, FullyShardedDataParallel):
            return rebuild(module.module)
        if module is None:
            return None
        # A shallow copy, in which the meta tensors replace the flat parameter and its views.
        twin, own = object.__new__(type(module)), metas[module]
        vars(twin).update({k: v for k, v in vars(module).items() if k not in own})
        vars(twin).update(
            _parameters={k: p for k, p in module._parameters.items() if k != "_flat_param"} | own,
            _modules={name: rebuild(child) for name, child in module._modules.items()},
        )
        return twin

    return rebuild(model), flattened


def _parts(sources: dict[str, Any], first_rank: int) -> list[Part]:
    """One master for each box. Its `index` is the box's size, strides and start in the shard."""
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
    flat_shards = {handle: _local_shard(handle) for handle in handles}
    tensors = []
    for _, source, view in parts:
        if view is None:
            tensors.append(local_tensor(source))
        else:
            size, strides, start = view
            tensors.append(flat_shards[source.handle][start:].as_strided(size, strides))
    return tensors


def _local_shard(handle: Any) -> torch.Tensor:
    """This rank's part of a flat parameter, in full precision, wherever it has been moved."""
    flat = handle.flat_param
    if not hasattr(flat, "_local_shard"):  # before the first pass
        return flat.data
    # FSDP1 would copy a value assigned to an original parameter's `data` only in the next pass.
    is_sharded = flat.data_ptr() == flat._local_shard.data_ptr()
    if handle._use_orig_params and is_sharded and handle._training_state.name == "IDLE":
        handle._writeback_orig_params()
    return flat._local_shard


def _handles(model: nn.Module) -> list[Any]:
    return [unit._handle for unit in _units(model) if unit._handle is not None]


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FullyShardedDataParallel)]


# Resetting FSDP1 for a swap


def _refuse_summoned(model: nn.Module) -> None:
    if any(unit.training_state.name == "SUMMON_FULL_PARAMS" for unit in _units(model)):
        raise UsageError(
            "Weights cannot be swapped or overwritten inside `summon_full_params`, which would "
            "write its own copy back over them. Nothing was changed; summon them inside instead."
        )


def _reshard(model: nn.Module) -> None:
    """Drop every gathered copy of the weights, so that the next pass gathers the shards anew.

    The root keeps its copy after a forward pass, as do all units under SHARD_GRAD_OP.
    """
    units = [unit for unit in _units(model) if unit._is_root is not None]
    # A prefetch, or a copy to or from the host, may be under way.
    for device in {unit.compute_device for unit in units if unit.compute_device.type != "cpu"}:
        torch.accelerator.synchronize(device)
    for unit in units:
        unit.training_state = type(unit.training_state).IDLE  # an error may have ended a pass
        if (handle := unit._handle) is None:
            continue
        _local_shard(handle)  # takes in any values assigned to the original parameters
        handle._training_state, handle._prefetched = type(handle._training_state).IDLE, False
        handle._use_sharded_flat_param()
        for name in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"):
            if (gathered := getattr(handle.flat_param, name, None)) is not None:
                gathered.untyped_storage().resize_(0)


@contextmanager
def _gradients_stashed(model: nn.Module) -> Iterator[None]:
    """Stash the pending gradients during the block, and drop any that the block computes."""
    flats = [handle.flat_param for handle in _handles(model)]
    with ExitStack() as undo:
        for parameter in {*flats, *model.parameters()}:
            undo.callback(_set_gradient, parameter, parameter.grad)
            parameter.grad = None
        for flat in flats:
            undo.callback(setattr, flat, "_post_backward_called", flat._post_backward_called)
            if (mask := flat._is_grad_none_mask) is not None:
                undo.callback(setattr, flat, "_is_grad_none_mask", list(mask))
            undo.callback(_set_saved_grad_shard, flat, vars(flat).pop("_saved_grad_shard", None))
            if getattr(flat, "_cpu_grad", None) is not None:
                undo.callback(setattr, flat, "_cpu_grad", flat._cpu_grad)
                flat._cpu_grad = None
        yield


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Assign through `data`, which accepts another dtype, device or size (as under `no_sync`)."""
    parameter.grad = None if gradient is None else torch.empty_like(parameter)
    if parameter.grad is not None and gradient is not None:
        parameter.grad.data = gradient


def _set_saved_grad_shard(flat: Any, gradient: torch.Tensor | None) -> None:
    """Set the accumulated gradient shard. FSDP1 tests whether the attribute exists."""
    vars(flat).pop("_saved_grad_shard", None)
    if gradient is not None:
        flat._saved_grad_shard = gradient
