"""What a run stores: its checkpoints, its records, and the lock on its folder."""
