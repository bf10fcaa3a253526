"""Megatron-LM's GPT pre-training, in its own flags, with `--bema`."""

from scale_bema.pretrain_gpt.entry import main

__all__ = ["main"]
