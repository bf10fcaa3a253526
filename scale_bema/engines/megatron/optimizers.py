"""Where each of Megatron's optimizers keeps its master weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from scale_bema.errors import UnsupportedError

# Options of the optimizer's or the data-parallel wrapper's config, and why each is refused.
_REFUSED_OPTIONS = {
    "use_precision_aware_optimizer": "keeps the master weights inside Transformer Engine",
    "optimizer_cpu_offload": "keeps a second copy of the master weights on the host",
    "offload_optimizer_states": "frees the master weights between steps",
    "optimizer_cuda_graph": "replays the optimizer's step without calling it",
    "use_megatron_fsdp": "shards the weights that the model computes with",
    "use_custom_fsdp": "shards the weights that the model computes with",
    "fp8_param_gather": "keeps the model's weights quantised",
    "fp4_param_gather": "keeps the model's weights quantised",
    "reuse_grad_buf_for_mxfp8_param_ag": "gathers weights through the gradient buffer",
}


@dataclass(frozen=True, eq=False)
class Master:
    """The elements of one model parameter that this rank's optimizer updates."""

    parameter: nn.Parameter
    tensor: torch.Tensor
    """The master weights: the most precise copy of those elements."""
    working: Callable[[], torch.Tensor]
    """Returns the same elements in the copy that the model computes with."""
    optimizer: torch.optim.Optimizer
    """The inner optimizer, which has the state of `tensor`."""
    begin: int | None = None
    """Under the distributed optimizer, where the elements start in the flattened parameter."""
    instance: int = 0
    """Which copy of the distributed optimizer this is, if there are several."""


def masters_of(optimizer: Any) -> list[Master]:
    """This rank's masters. Refuses an optimizer that it does not know."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return list(_torch_masters(optimizer))
    refuse_options(getattr(optimizer, "config", None))
    kind = _megatron_class(optimizer)
    if kind == "ChainedOptimizer":
        return [master for part in optimizer.chained_optimizers for master in masters_of(part)]
    if kind not in _READERS:
        raise UnsupportedError(
            f"scale_bema cannot find the master weights of a {kind}. It knows torch's optimizers, "
            f"Megatron's {', '.join(_READERS)}, and chains of these."
        )
    if optimizer.is_stub_optimizer:  # all of this rank's parameters are frozen
        return []
    try:
        return list(_READERS[kind](optimizer))
    except AttributeError as error:
        raise UnsupportedError(
            f"The {kind} of this Megatron-Core release differs from those that scale_bema was "
            f"tested with (0.16 and 0.21): {error}."
        ) from error


def refuse_options(config: Any) -> None:
    for option, reason in _REFUSED_OPTIONS.items():
        if getattr(config, option, False):
            raise UnsupportedError(
                f"scale_bema cannot average under Megatron's {option}, which {reason}."
            )


def steps_taken(master: Master) -> int | None:
    """torch's optimizers count steps for each tensor, and the fused ones for each group."""
    state = master.optimizer.state.get(master.tensor, {})
    for counts in (state, *master.optimizer.param_groups):
        if counts.get("step") is not None:
            return int(counts["step"])
    return None


def _megatron_class(optimizer: Any) -> str:
    """The name of the most derived Megatron class, because each has a layout of its own."""
    own = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("megatron.")]
    return (own[0] if own else type(optimizer)).__name__


def _torch_masters(inner: torch.optim.Optimizer) -> Iterator[Master]:
    for group in inner.param_groups:
        yield from (Master(p, p, p.detach, inner) for p in group["params"] if p.requires_grad)


def _mixed_precision_masters(optimizer: Any) -> Iterator[Master]:
    for parameter, tensor in _zip_groups(
        optimizer.float16_groups + optimizer.fp32_from_fp32_groups,
        optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups,
    ):
        yield Master(parameter, tensor, parameter.detach, optimizer.optimizer)


def _distributed_masters(optimizer: Any) -> Iterator[Master]:
    for parameter, tensor in _zip_groups(
        optimizer.model_float16_groups + optimizer.model_fp32_groups,
        optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups,
    ):
        ranges = optimizer._get_model_param_range_map(parameter)
        buffer, _, bucket = optimizer.model_param_gbuf_map[parameter]
        place = optimizer.buffers[buffer].buckets[bucket], ranges["gbuf_world_in_bucket"]
        yield Master(
            parameter,
            tensor,
            partial(_bucket_slice, *place),
            optimizer.optimizer,
            begin=ranges["param"].start,
            instance=optimizer.distributed_optimizer_instance_id,
        )


def _bucket_slice(bucket: Any, span: Any) -> torch.Tensor:
    return bucket.param_data.view(-1)[span.start : span.end]


def _zip_groups(parameters: list[list], tensors: list[list]) -> Iterator[tuple[Any, Any]]:
    for groups in zip(parameters, tensors, strict=True):
        yield from zip(*groups, strict=True)


_READERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "FP32Optimizer": lambda optimizer: _torch_masters(optimizer.optimizer),
    "Float16OptimizerWithFloat16Params": _mixed_precision_masters,
    "DistributedOptimizer": _distributed_masters,
}
