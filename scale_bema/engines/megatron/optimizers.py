"""Where each of Megatron's optimizers keeps its master weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from scale_bema.errors import UnsupportedError

# JOINED engines.megatron.buckets:
# The buckets of Megatron's data-parallel wrapper, and the all-gathers that fill them.


def gathering(chunks: Sequence[Any]) -> list[Any]:
    """The chunks whose wrapper gathers weights after a step."""
    options = "use_distributed_optimizer", "overlap_param_gather"
    configs = ((chunk, getattr(chunk, "ddp_config", None)) for chunk in chunks)
    return [chunk for chunk, config in configs if any(getattr(config, o, False) for o in options)]


def is_sharded(group: Any) -> bool:
    """Whether a bucket group has flat weights, of which each rank updates a slice."""
    compact = getattr(group, "num_optimizer_shards", 1) is None  # a layer-wise optimizer's layout
    return group.ddp_config.use_distributed_optimizer and not compact


def finish_gathers(chunks: Sequence[Any]) -> None:
    """Otherwise `gather` would only wait for a pending one, and would not send the new weights."""
    for group in _groups(chunks):
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)


def gather(chunks: Sequence[Any]) -> None:
    """Send each rank's slices of the sharded buckets to the others. The caller sends the rest."""
    for chunk in chunks:
        groups = _groups([chunk])
        if all(map(is_sharded, groups)):
            chunk.start_param_sync(force_sync=True)
            continue
        for group in groups:
            if is_sharded(group):
                chunk._start_bucket_group_param_sync(group, force_sync=True)
            else:  # its own gather would pass through the gradient buffer, and zero it
                group.param_gather_dispatched = True


@contextmanager
def preserve_due_gathers(chunks: Sequence[Any]) -> Iterator[None]:
    """Backward flags each bucket for an all-gather after the optimizer's step.

    A swap between backward and step would clear the flag, and leave the weights one step behind.
    """
    flagged = [group for group in _groups(chunks) if not group.param_gather_dispatched]
    try:
        yield
    finally:
        for group in flagged:
            group.param_gather_dispatched = group.param_gather_handle is not None


def _groups(chunks: Sequence[Any]) -> list[Any]:
    return [
        g for chunk in chunks for g in chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    ]


# JOINED engines.megatron.optimizers:
# Where each of Megatron's optimizers keeps its master weights.

DROP_FP8 = "Drop --fp8-param-gather: the matrix products stay in FP8."
# Options of the optimizer's or the data-parallel wrapper's config, and why each is refused.
_REFUSED_OPTIONS = {
    "use_megatron_fsdp": "needs the wrapper of megatron-core 0.21. Drop --use-megatron-fsdp.",
    "use_custom_fsdp": "shards the weights that the model computes with. Drop that flag.",
    "fp4_param_gather": "packs two weights into a byte. Drop --fp4-param-gather.",
    "reuse_grad_buf_for_mxfp8_param_ag": f"gathers weights through the gradient buffer. {DROP_FP8}",
}
_LAYER_WISE = "LayerWiseDistributedOptimizer"


@dataclass(frozen=True, eq=False)
class Master:
    """The elements of one model parameter that this rank averages."""

    parameter: nn.Parameter
    values: Callable[[], torch.Tensor]
    """Returns the most precise copy of those elements that can be reached."""
    working: Callable[[], torch.Tensor]
    """Returns the same elements in the copy that the model computes with."""
    optimizer: Any = None
    """The inner optimizer, if it is known."""
    stepped: torch.Tensor | None = None
    """The tensor by which the inner optimizer knows the elements."""
    begin: int | None = None
    """Where the elements start in the flattened parameter, or None if they are all of it."""
    owned: bool | None = None
    """Whether this rank stores them. None leaves that to the first data-parallel rank."""
    fixed: torch.Tensor | None = None
    """What `values` returns, if that is always the same tensor."""


@dataclass
class Masters:
    """What this rank averages."""

    local: list[Master] = field(default_factory=list)
    hidden_by: str | None = None
    """What hides the fp32 masters, if working weights stand in for them."""
    gathers: list[Callable[[], None]] = field(default_factory=list)
    """Collectives that spread the working weights which the data-parallel wrapper does not."""


class UnmappedOptimizer(Exception):
    """Its argument names an optimizer or an option whose masters cannot be mapped."""


def masters_of(optimizer: Any) -> Masters:
    found = Masters()
    try:
        _collect(optimizer, found)
    except AttributeError as error:
        raise UnmappedOptimizer(f"this release's {_megatron_class(optimizer)} ({error})") from error
    return found


def refuse_options(optimizer: Any, chunks: Sequence[nn.Module]) -> None:
    configs = [getattr(part, "config", None) for part in leaves(optimizer)]
    for option, reason in _REFUSED_OPTIONS.items():
        for config in (*configs, *(getattr(chunk, "ddp_config", None) for chunk in chunks)):
            if getattr(config, option, False):
                raise UnsupportedError(
                    f"scale_bema cannot average under Megatron's {option}, which {reason}"
                )


def gathers_fp8(chunks: Sequence[nn.Module]) -> bool:
    return any(getattr(getattr(c, "ddp_config", None), "fp8_param_gather", False) for c in chunks)


def require_fp32_masters(optimizer: Any, masters: Masters) -> None:
    """FP8 weights are too coarse to stand in for masters, and only one optimizer quantises them."""
    parts = leaves(optimizer)
    if others := {_megatron_class(part) for part in parts} - {"DistributedOptimizer"}:
        obstacle = f"the optimizer {min(others)}, or without training"
    elif any(part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 for part in parts):
        obstacle = "this recipe with --use-precision-aware-optimizer"
    elif masters.hidden_by:
        obstacle = masters.hidden_by
    else:
        return
    raise UnsupportedError(f"scale_bema cannot average FP8 weights under {obstacle}. {DROP_FP8}")


def steps_taken(optimizer: Any) -> Iterator[int]:
    return map(int, _step_counters(optimizer))


def may_be_restored(optimizer: Any) -> bool:
    """Only a tensor can show that it was counted up in this process, by its number of writes."""
    return any(int(step) > getattr(step, "_version", 0) for step in _step_counters(optimizer))


def _step_counters(optimizer: Any) -> Iterator[Any]:
    """torch's optimizers count steps for each tensor, and the fused ones for each group."""
    for part in leaves(optimizer):
        if hasattr(part, "optimizer"):
            yield from _step_counters(part.optimizer)
        elif isinstance(part, torch.optim.Optimizer):
            holders = *part.state.values(), *part.param_groups
            yield from (each["step"] for each in holders if each.get("step") is not None)


def leaves(optimizer: Any) -> list[Any]:
    parts = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def _collect(optimizer: Any, found: Masters) -> None:
    kind = _megatron_class(optimizer)
    if isinstance(optimizer, torch.optim.Optimizer):
        found.local += _torch_masters(optimizer)
    elif kind in ("ChainedOptimizer", _LAYER_WISE):
        first = len(found.local)
        for part in optimizer.chained_optimizers:
            _collect(part, found)
        if kind == _LAYER_WISE:  # it gives each whole parameter to one data-parallel rank
            found.local[first:] = [replace(master, owned=True) for master in found.local[first:]]
            if getattr(optimizer, "param_layout", None) != "padded":
                found.gathers.append(optimizer.allgather_params)
    elif kind not in _READERS:
        raise UnmappedOptimizer(f"the optimizer {kind}")
    elif getattr(optimizer.config, "offload_optimizer_states", False):
        raise UnmappedOptimizer("Megatron's offload_optimizer_states")  # frees them between steps
    else:
        config = optimizer.config
        # Transformer Engine keeps them, as scaled fp16 or as what bf16 rounds away.
        in_engine = config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
        if in_engine and (config.bf16 or config.fp16) and not config.optimizer_cpu_offload:
            found.hidden_by = "Megatron's use_precision_aware_optimizer"
        if not optimizer.is_stub_optimizer:  # a stub's parameters are all frozen
            found.local += _READERS[kind](optimizer)


def _megatron_class(optimizer: Any) -> str:
    """The name of the most derived Megatron class, because each has a layout of its own."""
    own = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("megatron.")]
    return (own[0] if own else type(optimizer)).__name__


def _master(
    parameter: nn.Parameter, inner: Any, stepped: torch.Tensor, working: Callable, **place: Any
) -> Master:
    def values() -> torch.Tensor:
        # Under CPU offload, the inner optimizer makes its own fp32 copy of a 16-bit tensor, and a
        # new one whenever it loads a checkpoint.
        return inner.param_to_fp32_param.get(stepped, stepped) if offloaded else stepped

    offloaded = hasattr(inner, "param_to_fp32_param")
    return Master(
        parameter, values, working, inner, stepped, fixed=None if offloaded else stepped, **place
    )


def _torch_masters(inner: torch.optim.Optimizer) -> Iterator[Master]:
    for group in inner.param_groups:
        yield from (_master(p, inner, p, p.detach) for p in group["params"] if p.requires_grad)


def _mixed_precision_masters(optimizer: Any) -> Iterator[Master]:
    for parameter, stepped in _zip_groups(
        optimizer.float16_groups + optimizer.fp32_from_fp32_groups,
        optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups,
    ):
        yield _master(parameter, optimizer.optimizer, stepped, parameter.detach)


def _distributed_masters(optimizer: Any) -> Iterator[Master]:
    # The precision-aware optimizer hands the inner one this rank's slices of the working weights.
    precision_aware = optimizer.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
    half = "shard_float16_groups" if precision_aware else "shard_fp32_from_float16_groups"
    for parameter, stepped in _zip_groups(
        optimizer.model_float16_groups + optimizer.model_fp32_groups,
        getattr(optimizer, half) + optimizer.shard_fp32_groups,
    ):
        ranges = optimizer._get_model_param_range_map(parameter)
        buffer, _, bucket = optimizer.model_param_gbuf_map[parameter]
        place = optimizer.buffers[buffer].buckets[bucket], ranges["gbuf_world_in_bucket"]
        yield _master(
            parameter,
            optimizer.optimizer,
            stepped,
            partial(_bucket_slice, *place),
            begin=ranges["param"].start,
            owned=optimizer.distributed_optimizer_instance_id == 0,
        )


def _bucket_slice(bucket: Any, span: Any) -> torch.Tensor:
    return bucket.param_data.view(-1)[span.start : span.end]


def _zip_groups(parameters: list[list], tensors: list[list]) -> Iterator[tuple[Any, Any]]:
    for groups in zip(parameters, tensors, strict=True):
        yield from zip(*groups, strict=True)


_READERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "FP32Optimizer": lambda optimizer: _torch_masters(optimizer.optimizer),
    "Float16OptimizerWithFloat16Params": _mixed_precision_masters,
    "GraphedGradCopyFloat16Optimizer": _mixed_precision_masters,
    "DistributedOptimizer": _distributed_masters,
}


# JOINED engines.megatron.working_weights:
# Following the working weights, under an optimizer whose masters cannot be mapped.
#
# Each bucket is split over its data-parallel ranks as the distributed optimizer would split it. Under
# `overlap_param_gather`, a rank's own slice is the only one that is fresh after a step.


class _Slice(NamedTuple):
    """The elements of a flattened parameter that one data-parallel rank follows."""

    rank: int
    parameter: nn.Parameter
    begin: int
    end: int

    def values(self) -> torch.Tensor:
        return self.parameter.detach().view(-1)[self.begin : self.end]


def as_masters(chunks: Sequence[Any], hidden_by: str) -> Masters:
    found = Masters(hidden_by=hidden_by)
    for chunk in chunks:
        if not hasattr(chunk, "expert_parallel_buffers"):  # no wrapper, so no group to split over
            trained = (p for p in chunk.parameters() if p.requires_grad)
            found.local += (Master(p, p.detach, p.detach) for p in trained)
            continue
        config = chunk.ddp_config
        owned = config.num_distributed_optimizer_instances == 1
        owned = owned or chunk.inter_dist_opt_group.rank() == 0
        for buffer in chunk.buffers + chunk.expert_parallel_buffers:
            group, slices = buffer.data_parallel_group, list(_slices(buffer))
            found.local += (
                Master(s.parameter, s.values, s.values, begin=s.begin, owned=owned)
                for s in slices
                if s.rank == group.rank()
            )
            if is_sharded(chunk.param_to_bucket_group[buffer.params[0]]):
                continue
            if config.overlap_param_gather:
                raise UnsupportedError(
                    f"Under {hidden_by} with overlap_param_gather, scale_bema cannot tell which "
                    f"rank has the new weights after a step. Turn overlap_param_gather off."
                )
            found.gathers.append(partial(_broadcast, slices, group))
    return found


def _slices(buffer: Any) -> Iterator[_Slice]:
    for parameter, (start, stop, index) in buffer.param_index_map.items():
        bucket = buffer.buckets[index]
        share = -(-bucket.grad_data.numel() // buffer.data_parallel_group.size())
        start, stop = start - bucket.offset, stop - bucket.offset
        for rank in range(start // share, -(-stop // share)):
            begin, end = max(start, rank * share), min(stop, (rank + 1) * share)
            yield _Slice(rank, parameter, begin - start, end - start)


def _broadcast(slices: Sequence[_Slice], group: dist.ProcessGroup) -> None:
    for each in slices:
        dist.broadcast(each.values().data, group=group, group_src=each.rank)
