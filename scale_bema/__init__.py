"""Bias-corrected weight averaging (BEMA), in place on each rank's shard."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scale_bema.averaging.config import BEMAConfig
from scale_bema.engines import deepspeed_loads
from scale_bema.errors import (
    CheckpointError,
    InputError,
    NonFiniteError,
    ScaleBemaError,
    UsageError,
)

if TYPE_CHECKING:
    from scale_bema.hook import BEMA, attach
    from scale_bema.integrations.transformers import BEMACallback

__all__ = [
    "BEMA",
    "BEMACallback",
    "BEMAConfig",
    "CheckpointError",
    "InputError",
    "NonFiniteError",
    "ScaleBemaError",
    "UsageError",
    "attach",
]

deepspeed_loads.start_recording()

# These need torch, which the metrics and snapshot commands start without.
_LAZY = {"BEMA": "hook", "attach": "hook", "BEMACallback": "integrations.transformers"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
