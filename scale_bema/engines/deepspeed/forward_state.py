"""What a forward pass changes in a DeepSpeed engine, for a swap to put back.

Attributes are listed by name, so that a setting which the user changes inside a swap stays.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

# `eval_batch` fixes the shapes that stages exchange, and leaves its data behind if it raises.
_PIPELINE = (
    "data_iterator",
    "eval_return_logits",
    "first_output_send",
    "pipe_recv_buf",
    "meta_buffer",
    "grad_layer",
    "_grad_layer_buf",
    "pipe_partition_input_meta_cache",
    "pipe_partition_output_meta_cache",
    "pipe_partition_grad_meta_cache",
    "grad_partition_grad_layer_meta_cache",
)


@contextmanager
def preserved(engine: Any) -> Iterator[None]:
    owners = [(owner, names) for owner, names in _attributes(engine) if owner is not None]
    saved = [(vars(owner), _copy(owner, names)) for owner, names in owners]
    try:
        yield
    finally:
        for attributes, values in saved:
            attributes.update(values)


def _attributes(engine: Any) -> Iterator[tuple[Any, tuple[str, ...] | None]]:
    """Objects with the attributes that a pass may change. None stands for all of them."""
    yield engine, _PIPELINE
    # ZeRO takes a forward pass for the start of the next micro-batch.
    yield engine.optimizer, ("micro_step_id",)
    yield getattr(engine.optimizer, "_backward_hook_state", None), None
    yield get_cuda_rng_tracker(), ("states_",)  # dropout under model parallelism
    yield getattr(engine, "random_ltd_scheduler", None), ("state",)
    # A timer would count the pass as training, and one that an error left running cannot start.
    yield engine.tput_timer, None
    yield engine.timers, ("timers",)
    yield from ((timer, None) for timer in engine.timers.timers.values())


def _copy(owner: Any, names: tuple[str, ...] | None) -> dict[str, Any]:
    """Releases and kinds of engine differ in which of `names` they have."""
    return {
        name: copy.copy(value) if isinstance(value, dict | list) else value
        for name, value in vars(owner).items()
        if names is None or name in names
    }
