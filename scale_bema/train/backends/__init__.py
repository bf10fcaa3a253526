"""What only the trainer needs from an engine: its settings, its model and its step.

Each engine has a package here. Its `settings.py` subclasses `BackendSettings`, imports neither the
engine nor torch, and is listed in `flags.BACKENDS`. Its `backend.py` implements `TrainBackend`, and
is built by `trainer.build_backend`.
"""
