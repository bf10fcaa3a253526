"""What a swap does in Megatron besides writing this rank's working weights.

Under the distributed optimizer, a rank writes only its own slice of each bucket of the
data-parallel wrapper, and an all-gather sends the slices to the others. A forward pass also changes
state outside the model's buffers, which has to be put back for training to go on bit for bit.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from torch import nn

from scale_bema.engines.megatron.optimizers import is_sharded

_PACKAGE = "megatron.core.transformer"
# Auxiliary losses add up here until the loop logs them. A module that was never imported has none.
_LOSS_TRACKERS = {
    "moe.moe_utils": lambda module: getattr(module, "_MOE_LAYER_WISE_LOGGING_TRACKER", {}),  # 0.16
    "moe.moe_logging": lambda module: module.get_moe_metrics_tracker().metrics,
    "multi_token_prediction": lambda module: module.MTPLossLoggingHelper.tracker,
    "experimental_attention_variant.dsa": lambda module: module.DSAIndexerLossLoggingHelper.tracker,
}


def gathering_chunks(chunks: Sequence[Any]) -> list[Any]:
    """The chunks whose wrapper gathers weights after a step."""
    options = "use_distributed_optimizer", "overlap_param_gather"
    configs = ((chunk, getattr(chunk, "ddp_config", None)) for chunk in chunks)
    return [chunk for chunk, config in configs if any(getattr(config, o, False) for o in options)]


def finish_gathers(chunks: Sequence[Any]) -> None:
    """Wait for pending all-gathers. Otherwise `gather` would only wait too, and send nothing."""
    for group in _bucket_groups(chunks):
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)


def gather(chunks: Sequence[Any]) -> None:
    """Send each rank's slices of the sharded buckets to the others. The caller sends the rest."""
    for chunk in chunks:
        groups = _bucket_groups([chunk])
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
    """Keep the flags by which a backward pass asks for an all-gather after the optimizer's step.

    A swap between backward and step would clear them, and leave the weights one step behind.
    """
    flagged = [group for group in _bucket_groups(chunks) if not group.param_gather_dispatched]
    try:
        yield
    finally:
        for group in flagged:
            group.param_gather_dispatched = group.param_gather_handle is not None


def _bucket_groups(chunks: Sequence[Any]) -> list[Any]:
    return [
        g for chunk in chunks for g in chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    ]


@contextmanager
def preserve_forward_state(chunks: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        _restore_rng_on_exit(undo)
        for name, tracker_of in _LOSS_TRACKERS.items():
            if (module := sys.modules.get(f"{_PACKAGE}.{name}")) is not None:
                _restore_on_exit(tracker_of(module), undo)
        for layer in (layer for chunk in chunks for layer in chunk.modules()):
            # QK-clip scales the weights down by the largest attention logit since the last step.
            if (name := "current_max_attn_logits") in vars(layer):
                undo.callback(setattr, layer, name, getattr(layer, name))
            # Under delayed scaling, Transformer Engine takes FP8 scales from earlier passes.
            if (scaling := getattr(layer, "fp8_meta", {}).get("scaling_fwd")) is not None:
                _restore_on_exit(vars(scaling), undo)
        yield


def _restore_on_exit(record: dict[str, Any], undo: ExitStack) -> None:
    """Have `undo` restore a nested record.

    Tensors get their values back in place, because CUDA graphs refer to their memory.
    """
    undo.callback(record.update, dict(record))
    undo.callback(record.clear)
    for value in record.values():
        if isinstance(value, torch.Tensor):
            undo.callback(value.data.copy_, value.detach().clone())
        elif isinstance(value, dict):
            _restore_on_exit(value, undo)
        elif type(value).__name__ == "MetricEntry":
            _restore_on_exit(vars(value), undo)


def _restore_rng_on_exit(undo: ExitStack) -> None:
    """Dropout under model parallelism draws from the tracker's streams, and not from torch's."""
    tracker = random._CUDA_RNG_STATE_TRACKER
    if tracker is None or not tracker.get_states():
        return
    saved = {
        name: state.get_state() if isinstance(state, torch.Generator) else state.clone()
        for name, state in tracker.get_states().items()
    }

    def restore() -> None:
        states = tracker.get_states()
        for name, state in saved.items():
            if isinstance(states.get(name), torch.Generator):
                states[name].set_state(state)  # in place: CUDA graphs refer to this very object
            else:
                states[name] = state
        tracker.set_states(states)

    undo.callback(restore)
