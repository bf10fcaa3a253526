"""The folders that `scale-bema average` was pointed to: their order, and their steps."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.reader import TRAINER_STATE
from scale_bema.file_names import CHECKPOINTS
from scale_bema.run_folder import steps

NAME = re.compile(r"checkpoint-([0-9]{1,18})")


@dataclass(frozen=True)
class Inputs:
    folders: Mapping[int, Path]
    """In order and by step. If there is a `why_no_steps`, by place in the list instead, from 1."""
    root: Path | None = None
    """The folder that holds them, unless they were listed one by one."""
    why_no_steps: str | None = None


def find_inputs(paths: Sequence[Path], last_step: int | None) -> Inputs:
    """One path is a run's folder. Several are the model folders themselves."""
    inputs = Inputs(_checkpoints_in(paths[0]), paths[0]) if len(paths) == 1 else _from_list(paths)
    if last_step is None:
        return inputs
    if inputs.why_no_steps:
        raise InputError(f"--last_step needs the folders' steps, but {inputs.why_no_steps}.")
    if last_step not in inputs.folders:
        raise InputError(
            f"{inputs.root or 'The list'} has no checkpoint-{last_step}. "
            f"{nearest(inputs.folders, last_step)}"
        )
    kept = {step: folder for step, folder in inputs.folders.items() if step <= last_step}
    return Inputs(kept, inputs.root)


def nearest(found: Collection[int], step: int) -> str:
    return f"The nearest is checkpoint-{min(found, key=lambda other: abs(other - step))}."


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}.") from None


def _checkpoints_in(root: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in _entries(root):
        match = NAME.fullmatch(path.name)
        if match and not path.is_file() and found.setdefault(int(match[1]), path) != path:
            raise InputError(f"{found[int(match[1])]} and {path} are the same step. Keep one.")
    if not found:
        hint = ""
        if NAME.fullmatch(root.resolve().name):
            hint = " Name the folder above it, or list two or more model folders."
        elif steps.checkpoints(root) or steps.checkpoints(root / CHECKPOINTS):
            hint = " It is from scale_bema's trainer, whose averages `scale-bema export` writes."
        raise InputError(f"{root} has no checkpoint-N folders.{hint}")
    return dict(sorted(found.items()))


def _from_list(paths: Sequence[Path]) -> Inputs:
    seen: dict[Path, Path] = {}
    for path in paths:
        _entries(path)  # refuses what is no folder
        if path.resolve() in seen:
            raise InputError(f"{seen[path.resolve()]} and {path} are the same folder. Keep one.")
        seen[path.resolve()] = path
    paths = _in_numeric_order(paths)
    places = dict(enumerate(paths, start=1))
    known = {path: step for path in paths if (step := _step(path)) is not None}
    if unknown := [path for path in paths if path not in known]:
        why = f"{unknown[0]} is not named checkpoint-N and has no {TRAINER_STATE}"
        return Inputs(places, why_no_steps=why)
    for (first, earlier), (second, later) in pairwise(known.items()):
        if later <= earlier:
            why = f"{second} (step {later}) is no later than {first} (step {earlier})"
            return Inputs(places, why_no_steps=why)
    return Inputs({step: path for path, step in known.items()})


def _in_numeric_order(paths: Sequence[Path]) -> list[Path]:
    """A shell puts checkpoint-1000 before checkpoint-200, so those of one run are sorted."""
    steps_of = {path: int(match[1]) for path in paths if (match := NAME.fullmatch(path.name))}
    runs: dict[Path, deque[Path]] = defaultdict(deque)
    for path in sorted(steps_of, key=steps_of.__getitem__):
        runs[path.parent.resolve()].append(path)
    return [runs[path.parent.resolve()].popleft() if path in steps_of else path for path in paths]


def _step(folder: Path) -> int | None:
    if match := NAME.fullmatch(folder.name):
        return int(match[1])
    state = folder / TRAINER_STATE
    try:
        step = json.loads(state.read_bytes())["global_step"]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{state} gives no global_step: {error!r}.") from None
    if type(step) is not int or not 0 <= step < 10**18:
        raise CheckpointError(f"{state} is damaged: its global_step is {step!r}.")
    return step
