"""Megatron's training loop where its events do not reach: functions, counters and its own log."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.training import global_vars, training
from megatron.training.callbacks import Callback, CallbackContext

from scale_bema import file_names
from scale_bema.metrics.sinks import rewrite
from scale_bema.metrics.tensorboard import EventReader

_SAVE_TAG = "save/text_summary"  # Megatron logs each of its flags as text.

logger = logging.getLogger(__name__)


def intercept(name: str, wrapper: Callable[..., Any]) -> None:
    """Have the loop call `wrapper(function, *args, **kwargs)` in place of one of its functions."""
    current = getattr(training, name)
    # An earlier run in this process, as after an in-process restart, left its wrapper behind.
    function = getattr(current, "without_bema", current)
    wrapped: Any = functools.wraps(function)(functools.partial(wrapper, function))
    wrapped.without_bema = function
    setattr(training, name, wrapped)


def train_counters(context: Any) -> Any:
    """Megatron 0.21 keeps its counters in `train_state`, and 0.20 in its global args."""
    return getattr(context, "train_state", None) or global_vars.get_args()


def uses_fsdp() -> bool:
    return global_vars.get_run_config().checkpoint.ckpt_format == "fsdp_dtensor"


def skips_training() -> bool:
    return global_vars.get_run_config().validation.skip_train


def running_iteration(context: Any) -> int:
    """The number, from 1, of the iteration whose step has just ended."""
    state = getattr(context, "train_state", None)
    return 1 + (state.iteration if state else global_vars.get_args().curr_iteration)


class TensorBoardCleaner(Callback):
    """Takes the iterations that a restart repeats out of Megatron's own TensorBoard log.

    A restart marker cannot do that. It has one step for all tags, and would cut the curves
    "vs samples" at the iteration's number.
    """

    def on_train_start(self, context: CallbackContext) -> None:
        if not (writer := global_vars.get_tensorboard_writer()):  # only the last rank has one
            return
        folder, counters = Path(writer.get_logdir()), train_counters(context)
        save = global_vars.get_run_config().checkpoint.save
        try:
            for path in folder.glob("events.out.tfevents.*"):
                _cut(path, save, counters.iteration, counters.consumed_train_samples)
        except OSError as error:
            logger.warning("%s keeps the points of an abandoned attempt: %s", folder, error)


def _cut(path: Path, save: str | None, iteration: int, samples: int) -> None:
    """Move the later points of this run's file to `abandoned/`. Other files stay as they are."""
    kept: list[bytes] = []
    abandoned: list[bytes] = []
    is_ours = False
    for event in (reader := EventReader(path, check_data=False)):
        tag = event.summary.value[0].tag if event.summary.value else ""
        if tag == _SAVE_TAG:
            is_ours = _is_same_run(path, event.summary.value[0], save)
        last_kept = samples if tag.endswith(" vs samples") else iteration
        is_later = event.step > last_kept and tag not in ("", _SAVE_TAG)
        (abandoned if is_later else kept).append(reader.record)
    if is_ours and abandoned:
        # Without "tfevents" in its name, no reader takes it for a run.
        aside = path.parent / file_names.ABANDONED / path.name.replace(".tfevents.", ".")
        aside.parent.mkdir(exist_ok=True)
        with aside.open("ab") as file:
            file.writelines(abandoned)
        rewrite(path, kept)


def _is_same_run(path: Path, logged_save: Any, save: str | None) -> bool:
    """A log inside `--save` is the run's own even after the folder was moved."""
    if save is None:
        return False
    earlier = Path(logged_save.tensor.string_val[0].decode()).resolve()
    return earlier == Path(save).resolve() or path.resolve().is_relative_to(Path(save).resolve())
