"""`scale-bema export` and `scale-bema average`: averaged weights from a run's checkpoints."""
