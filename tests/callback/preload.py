"""Imported once by the parent of the ranks that run a Trainer."""

from trl import DPOTrainer  # noqa: F401

import tests.callback.distributed
import tests.deepspeed_engine.preload  # noqa: F401
