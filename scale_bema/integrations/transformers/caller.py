"""Finding the Trainer that calls a callback.

A callback is shown neither the Trainer, nor the wrapped model, nor the checkpoint that the run
resumes from. A drop-in cannot ask the user for them, so they are read from the call stack.
"""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer

from scale_bema.errors import UnsupportedError


class TrainCall(NamedTuple):
    """One call of `Trainer.train`."""

    trainer: Any
    resumed_from: Path | None
    output_dir: Path
    """Where its checkpoints go: in a hyperparameter search, the trial's own folder."""


def train_call(state: Any) -> TrainCall:
    """The call under way whose `TrainerState` is `state`."""
    frame = inspect.currentframe()
    while frame is not None:
        # Reading `f_locals` pins a frame's variables, so other frames are left alone.
        if "resume_from_checkpoint" in frame.f_code.co_varnames:
            variables = frame.f_locals
            trainer = variables.get("self")
            if isinstance(trainer, Trainer) and trainer.state is state:
                checkpoint = variables.get("resume_from_checkpoint")
                output_dir = trainer._get_output_dir(variables.get("trial"))
                return TrainCall(
                    trainer, Path(checkpoint) if checkpoint else None, Path(output_dir)
                )
        frame = frame.f_back
    raise UnsupportedError(
        "BEMACallback works inside `transformers.Trainer.train` only. In a loop of your own, use "
        "`scale_bema.attach(model, config, optimizer=optimizer)`."
    )
