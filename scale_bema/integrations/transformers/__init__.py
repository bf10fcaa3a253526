"""BEMA for the Transformers Trainer, with the arguments of TRL's callback."""

from scale_bema.integrations.transformers.callback import BEMACallback

__all__ = ["BEMACallback"]
