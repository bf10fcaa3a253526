"""Supervised fine-tuning with BEMA, under DeepSpeed or Megatron-Core."""

from scale_bema.train.entry import main

__all__ = ["main"]
