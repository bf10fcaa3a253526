"""Errors whose message is written for the user: commands print them without a traceback."""

RESTART = (
    "Go back to a checkpoint from before that. In a loop of your own, you can also restore good "
    "weights and call `bema.restart()` to start the average again."
)
"""The cure for an average that is not finite."""


class ScaleBemaError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ScaleBemaError, ValueError):
    """A setting, an argument or a file of the user's cannot be used."""


class UnsupportedError(ScaleBemaError, NotImplementedError):
    """The engine is set up in a way whose weights cannot be mapped correctly."""


class UsageError(ScaleBemaError, RuntimeError):
    """A call came at a moment when it would do harm, such as a step inside a swap."""


class NonFiniteError(ScaleBemaError, FloatingPointError):
    """The weights, their average or the loss hold NaN or infinity."""


class CheckpointError(ScaleBemaError, RuntimeError):
    """Stored state cannot be written, or is damaged, or belongs to another run."""


class DamagedCheckpointError(CheckpointError):
    """A file of stored state is missing, cut short, changed, malformed or from another checkpoint.

    Unlike a failed read or another model's state, it will never load, whoever tries.
    """
