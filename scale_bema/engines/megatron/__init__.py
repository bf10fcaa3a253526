"""Megatron-Core: the hook's adapter, and the trainer's model and step."""
