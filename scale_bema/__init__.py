"""Bias-corrected weight averaging (BEMA), in place on each rank's shard."""
