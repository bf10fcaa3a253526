"""The checkpoints in which each rank has saved its own shards, read in one process."""
