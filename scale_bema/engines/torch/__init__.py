"""The adapters for torch's own training: one process, DDP, FSDP, tensor parallelism and pipelines.

FSDP1 flattens parameters, so it has an adapter of its own in `fsdp1`. `adapter` serves the rest,
and `base` has what the two share.
"""
