"""Imported once by the parent of the ranks that run a Trainer."""

from trl import DPOTrainer  # noqa: F401

from scale_bema.engines.deepspeed import cpu

cpu.prepare()
