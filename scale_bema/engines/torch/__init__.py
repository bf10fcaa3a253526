"""The adapters for torch's own training: one process, DDP, FSDP, tensor parallelism and pipelines.

`placement` says where a rank's tensors lie in the whole model. FSDP1 flattens parameters, so it has
an adapter of its own in `fsdp1`, and `base` has what the two share. `fsdp2` prepares FSDP2 for a
swap.
"""
