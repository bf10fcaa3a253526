"""`tuning.json`: which weights a run's tuning tried, and which won."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError

FILE_NAME = "tuning.json"
VERSION = 1

_WEIGHTS = ("live", "ema", "bema", "ouema", "dema")


def read_record(run: Path) -> dict[str, Any] | None:
    """A run's record, with every field present and of its type. None if the run has none."""
    path = run / FILE_NAME
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(record, dict) and record.get("version", VERSION) != VERSION:
        raise InputError(f"{path} has format {record['version']!r}; this release reads {VERSION}.")
    match record:
        case {"version": _, "step": int(), "examples": int(), "best": best, "trials": [*trials]}:
            for number, trial in enumerate(trials, start=1):
                if not _is_trial(trial):
                    raise InputError(f"Entry {number} under `trials` in {path} is not a trial.")
            if best not in trials or not math.isfinite(best["loss"]):
                raise InputError(f"`best` in {path} is not one of its trials with a finite loss.")
            if not isinstance(record.get("unseen", {}), dict):
                raise InputError(f"`unseen` in {path} does not map names to losses.")
            return record
    raise InputError(f"{path} needs a version, a step, examples, the best trial and all trials.")


def _is_trial(trial: object) -> bool:
    match trial:
        case {
            "weights": weights,
            "average": None | str(),
            "alpha": None | int() | float() as alpha,
            "searched": bool(searched),
            "loss": int() | float() as loss,
        } if weights in _WEIGHTS:
            try:
                float(loss)
                return not searched if alpha is None else math.isfinite(alpha)
            except OverflowError:
                return False
    return False


def describe(trial: Mapping[str, Any]) -> str:
    """A trial's weights in words."""
    if trial["weights"] == "live":
        return "the live weights"
    words = trial["weights"].upper()
    if trial["weights"] == "bema":
        words = f"BEMA at α = {trial['alpha']:.3g}" if trial["searched"] else "standard BEMA"
    return words if trial["average"] is None else f"{words} of the average {trial['average']}"
