"""`scale-bema export` and `scale-bema average`: averaged weights from a run's checkpoints.

Both run in one process, and keep tensors on disk until they write them, a block at a time:

1. `inputs` finds the checkpoints and their steps.
2. `export` reads the average that the run kept (`stored`), if need be with another γ (`window`).
   Or `average` merges the live weights: `recipe` weighs the checkpoints, and `history` opens them.
3. `layout` gives the tensors their names in a model folder, and `output` writes that folder.
"""
