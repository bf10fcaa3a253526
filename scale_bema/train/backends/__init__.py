"""What only the trainer needs from an engine: its settings, its model and its step.

Each engine has a package here, which implements the two interfaces in `base.py`: `settings.py`,
which imports neither the engine nor torch, and `backend.py`. `flags.BACKENDS` lists the first, and
`trainer.build_backend` builds the second.
"""
