"""Plain torch, DistributedDataParallel and FSDP."""
