"""What a forward pass changes in Megatron besides buffers, so that a swap can put it back."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from torch import nn

_PACKAGE = "megatron.core.transformer"
# Auxiliary losses add up here until the loop logs them. A module that was never imported has none.
_LOSS_TRACKERS = {
    "moe.moe_utils": lambda module: getattr(module, "_MOE_LAYER_WISE_LOGGING_TRACKER", {}),  # 0.16
    "moe.moe_logging": lambda module: module.get_moe_metrics_tracker().metrics,
    "multi_token_prediction": lambda module: module.MTPLossLoggingHelper.tracker,
    "experimental_attention_variant.dsa": lambda module: module.DSAIndexerLossLoggingHelper.tracker,
}


@contextmanager
def preserved(chunks: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        _keep_random_streams(undo)
        for name, tracker_of in _LOSS_TRACKERS.items():
            if (module := sys.modules.get(f"{_PACKAGE}.{name}")) is not None:
                _keep(tracker_of(module), undo)
        for layer in (layer for chunk in chunks for layer in chunk.modules()):
            # QK-clip scales the weights down by the largest attention logit since the last step.
            if (name := "current_max_attn_logits") in vars(layer):
                undo.callback(setattr, layer, name, getattr(layer, name))
            # Under delayed scaling, Transformer Engine takes FP8 scales from earlier passes.
            if (scaling := getattr(layer, "fp8_meta", {}).get("scaling_fwd")) is not None:
                _keep(vars(scaling), undo)
        yield


def _keep(record: dict[str, Any], undo: ExitStack) -> None:
    """Tensors get their values back in place, because CUDA graphs refer to their memory."""
    undo.callback(record.update, dict(record))
    undo.callback(record.clear)
    for value in record.values():
        if isinstance(value, torch.Tensor):
            undo.callback(value.data.copy_, value.detach().clone())
        elif isinstance(value, dict):
            _keep(value, undo)
        elif type(value).__name__ == "MetricEntry":
            _keep(vars(value), undo)


def _keep_random_streams(undo: ExitStack) -> None:
    tracker = random._CUDA_RNG_STATE_TRACKER
    if tracker is not None and (states := tracker.get_states()):
        saved = {name: _clone_rng_state(state) for name, state in states.items()}
        undo.callback(_restore_rng_states, tracker, saved)


def _clone_rng_state(state: torch.Tensor | torch.Generator) -> torch.Tensor:
    return state.get_state() if isinstance(state, torch.Generator) else state.clone()


def _restore_rng_states(tracker: Any, saved: dict[str, torch.Tensor]) -> None:
    states = tracker.get_states()
    for name, state in saved.items():
        if isinstance(states.get(name), torch.Generator):
            states[name].set_state(state)  # in place: CUDA graphs refer to this very object
        else:
            states[name] = state
    tracker.set_states(states)
