"""Where each of Megatron's optimizers keeps its master weights.

Without the distributed optimizer, every data-parallel rank has a master for each whole parameter of
its model chunks. With it, a rank has masters for one slice of each bucket, which may begin or end
inside a parameter. Where masters cannot be reached, the working weights take their place.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from scale_bema.errors import UnsupportedError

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
    """The tensor that the inner optimizer updates, and by which it keys its state."""
    begin: int | None = None
    """Where the elements start in the flattened parameter, or None if they are all of it."""
    owned: bool | None = None
    """Whether this rank stores them. None leaves that to the first data-parallel rank."""
    fixed: torch.Tensor | None = None
    """What `values` returns, if that is always the same tensor. It saves a call per update."""


@dataclass
class Masters:
    """What this rank averages."""

    local: list[Master] = field(default_factory=list)
    hidden_by: str | None = None
    """The optimizer or option that hides the fp32 masters, if working weights replace them."""
    gathers: list[Callable[[], None]] = field(default_factory=list)
    """Collectives that send this rank's working weights to the others, if the wrapper has none."""


class _UnreachableMasters(Exception):
    """Its argument names the optimizer or the option that hides them."""


def masters_of(chunks: Sequence[nn.Module], optimizer: Any) -> Masters:
    found = Masters()
    try:
        _collect(optimizer, found)
    except _UnreachableMasters as cause:
        return _working_weights(chunks, str(cause))
    except AttributeError as error:
        return _working_weights(chunks, f"this release's {megatron_class(optimizer)} ({error})")
    return found


def refuse_options(optimizer: Any, chunks: Sequence[nn.Module]) -> None:
    configs = [getattr(part, "config", None) for part in leaves(optimizer)]
    for option, reason in _REFUSED_OPTIONS.items():
        for config in (*configs, *(getattr(chunk, "ddp_config", None) for chunk in chunks)):
            if getattr(config, option, False):
                raise UnsupportedError(
                    f"scale_bema cannot average under Megatron's {option}, which {reason}"
                )


def steps_taken(optimizer: Any) -> int:
    """The optimizer's step count on this rank, or -1 if it has none."""
    return max(map(int, _step_counters(optimizer)), default=-1)


def may_be_restored(optimizer: Any) -> bool:
    """Whether a step counter exceeds its in-place writes in this process. A plain int has none."""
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
    """The optimizers inside a chained one, such as those of the dense and the expert weights."""
    parts = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def megatron_class(optimizer: Any) -> str:
    """The name of the most derived Megatron class, because each has a layout of its own."""
    own = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("megatron.")]
    return (own[0] if own else type(optimizer)).__name__


def is_sharded(group: Any) -> bool:
    """Whether a bucket group has flat weights, of which each rank updates a slice."""
    compact = getattr(group, "num_optimizer_shards", 1) is None  # a layer-wise optimizer's layout
    return group.ddp_config.use_distributed_optimizer and not compact


def _collect(optimizer: Any, found: Masters) -> None:
    kind = megatron_class(optimizer)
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
        raise _UnreachableMasters(f"the optimizer {kind}")
    elif getattr(optimizer.config, "offload_optimizer_states", False):
        raise _UnreachableMasters("Megatron's offload_optimizer_states")  # frees them between steps
    else:
        config = optimizer.config
        # Transformer Engine's precision-aware Adam keeps the masters itself, as scaled fp16 or as
        # the bits that bf16 rounds away. It is handed the working weights, so those are averaged.
        precision_aware = config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
        if precision_aware and (config.bf16 or config.fp16) and not config.optimizer_cpu_offload:
            found.hidden_by = "Megatron's use_precision_aware_optimizer"
        if not optimizer.is_stub_optimizer:  # a stub's parameters are all frozen
            found.local += _READERS[kind](optimizer)


def _master(
    parameter: nn.Parameter, inner: Any, stepped: torch.Tensor, working: Callable, **place: Any
) -> Master:
    if not hasattr(inner, "param_to_fp32_param"):
        return Master(parameter, lambda: stepped, working, inner, stepped, fixed=stepped, **place)

    def values() -> torch.Tensor:
        # Under CPU offload, the inner optimizer makes its own fp32 copy of a 16-bit tensor, and a
        # new one whenever it loads a checkpoint.
        return inner.param_to_fp32_param.get(stepped, stepped)

    return Master(parameter, values, working, inner, stepped, **place)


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


class _Slice(NamedTuple):
    """The elements of a flattened parameter that one data-parallel rank averages."""

    rank: int
    parameter: nn.Parameter
    begin: int
    end: int

    def values(self) -> torch.Tensor:
        return self.parameter.detach().view(-1)[self.begin : self.end]


def _working_weights(chunks: Sequence[Any], hidden_by: str) -> Masters:
    """Working weights in place of masters, split over ranks as the distributed optimizer would.

    Under `overlap_param_gather`, a rank's own slice is the only one that is fresh after a step.
    """
    found = Masters(hidden_by=hidden_by)
    for chunk in chunks:
        if not hasattr(chunk, "expert_parallel_buffers"):  # no wrapper, so no group to split over
            trained = (p for p in chunk.parameters() if p.requires_grad)
            found.local += (Master(p, p.detach, p.detach) for p in trained)
            continue
        config = chunk.ddp_config
        # With several optimizer instances, each has all of the slices. The first stores them.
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
                continue  # the wrapper's own all-gather spreads these slices
            if config.overlap_param_gather:
                raise UnsupportedError(
                    f"Under {hidden_by} with overlap_param_gather, scale_bema cannot tell which "
                    f"rank has the new weights after a step. Turn overlap_param_gather off."
                )
            found.gathers.append(partial(_broadcast, slices, group))
    return found


def _slices(buffer: Any) -> Iterator[_Slice]:
    """Divide each bucket of `buffer` equally among the ranks, and yield every rank's slices."""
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
