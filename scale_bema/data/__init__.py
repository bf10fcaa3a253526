"""Reading, tokenising and ordering examples."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scale_bema.data.config import DataConfig

if TYPE_CHECKING:
    from scale_bema.batches import Example
    from scale_bema.data.examples import Data
    from scale_bema.data.load import load_data
    from scale_bema.data.order import Order

__all__ = ["Data", "DataConfig", "Example", "Order", "load_data"]

# Imported on first use, so that reading a config does not wait for torch.
_MODULES = {"Data": ".examples", "load_data": ".load", "Order": ".order", "Example": "..batches"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
