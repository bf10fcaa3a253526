"""Reads the `log_history` in a Transformers Trainer's `trainer_state.json`."""

import json
import sys
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError

TRAINER_STATE = "trainer_state.json"
_MAX_BYTES = 256 << 20

History = list[tuple[int, dict[str, float]]]
"""A step and its values for each call of the Trainer's `log`, oldest first."""


def find_trainer_state(folder: Path) -> Path | None:
    """The state with the most steps in a checkpoint's folder or in a Trainer's `output_dir`."""
    numbered = folder.glob(f"checkpoint-*/{TRAINER_STATE}")
    steps = {path: path.parent.name.removeprefix("checkpoint-") for path in numbered}
    by_step = sorted((int(step), path) for path, step in steps.items() if step.isdecimal())
    # The top-level state, from `save_state`, is stale if the run was extended afterwards.
    if (final := folder / TRAINER_STATE).is_file() and (
        not by_step or any(step >= by_step[-1][0] for step, _ in read_history(final))
    ):
        return final
    return by_step[-1][1] if by_step else None


def read_history(path: Path) -> History:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        state = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a Trainer's state: {error}.") from None
    return history_of(state, path)


def is_trainer_state(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("log_history"), list)


def history_of(state: Any, path: Path) -> History:
    """The numbers, under the tags that the Trainer gives them in TensorBoard and W&B."""
    if not is_trainer_state(state):
        raise InputError(f"{path} is not a Trainer's state: it has no log_history.")
    history = []
    for number, entry in enumerate(state["log_history"], start=1):
        step = entry.get("step") if isinstance(entry, dict) else None
        if type(step) is not int or not 0 <= step < 2**53:
            raise InputError(f"Entry {number} of the log_history in {path} has no step number.")
        values = {_tag(k): float(v) for k, v in entry.items() if k != "step" and _is_number(v)}
        history.append((step, values))
    return history


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < sys.float_info.max)


def _tag(key: str) -> str:
    return key.replace("_", "/", 1) if key.startswith(("eval_", "test_")) else f"train/{key}"
