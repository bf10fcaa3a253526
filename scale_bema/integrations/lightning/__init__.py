"""BEMA for Lightning's Trainer."""

from scale_bema.integrations.lightning.callback import BEMACallback

__all__ = ["BEMACallback"]
