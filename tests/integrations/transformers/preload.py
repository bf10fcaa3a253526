"""Imported once by the parent of the ranks that run a Trainer."""

from trl import DPOTrainer  # noqa: F401
