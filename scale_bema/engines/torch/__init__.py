"""Plain torch, DistributedDataParallel and FSDP2."""
