"""Reads the file that checks run on: a dump, a `metrics.jsonl` or a `trainer_state.json`."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.metrics.checks.series import Data, Series
from scale_bema.metrics.log_history import history_of, is_trainer_state
from scale_bema.metrics.sinks.jsonl import parse_row, values_of

MAX_BYTES = 2 * 10**9
_FORM = '{"tag": {"step": value}}, which `scale-bema metrics dump` writes'


def read_data(path: Path) -> Data:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file of the form {_FORM}.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 10**9} GB.")
        is_jsonl = path.suffix.lower() == ".jsonl"
        tags = _read_lines(path) if is_jsonl else json.loads(path.read_bytes())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. It must have the form {_FORM}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}). It must have the form {_FORM}.") from None
    if is_trainer_state(tags):
        history, tags = history_of(tags, path), defaultdict(dict)
        for step, values in history:
            for tag, value in values.items():
                tags[tag][step] = value
    if not isinstance(tags, dict):
        raise InputError(f"{path} does not have the form {_FORM}.")
    return Data({tag: _entry(path, tag, entry) for tag, entry in tags.items()})


def _read_lines(path: Path) -> dict[str, dict[int, Any]]:
    tags: dict[str, dict[int, Any]] = defaultdict(dict)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if row := parse_row(line):
                for tag, value in values_of(row).items():
                    tags[tag][row["step"]] = value
            # A check must not pass because rows were skipped. Only the last line may be cut off.
            elif line.endswith(b"\n") and not line.isspace():
                raise InputError(f'Line {number} of {path} is not like {{"step": 1, "tag": 0.5}}.')
    if not tags:
        raise InputError(f'{path} has no metrics. Each line is like {{"step": 1, "tag": 0.5}}.')
    return tags


def _entry(path: Path, tag: str, entry: Any) -> Series | float:
    if not isinstance(entry, dict):
        return _number(entry, path, tag)
    points = {}
    for step, value in entry.items():
        try:
            number = int(step)
        except ValueError:
            raise InputError(f"In {path}, {step!r:.40} of {tag!r} is not a step number.") from None
        points[number] = _number(value, path, tag)
    return Series(tag, points)


def _number(value: Any, path: Path, tag: str) -> float:
    if value is None:  # What jq and other strict JSON tools make of NaN.
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"In {path}, {value!r:.40} of {tag!r} is not a number.") from None
