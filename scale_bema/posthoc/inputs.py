"""The folders that `scale-bema average` was pointed to: their order, and their steps."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.reader import TRAINER_STATE
from scale_bema.file_names import CHECKPOINTS, DAMAGED, EXPORT_RECORD
from scale_bema.posthoc.formats.detect import ACCELERATE_MODEL, find_shards, has_safetensors
from scale_bema.posthoc.formats.step import named_step, saved_step
from scale_bema.run_folder import steps as trainer_steps
from scale_bema.text import first_few

NAME = re.compile(r"checkpoint-([0-9]{1,18})")
# Where this trainer and Accelerate, torchtitan, and Lightning keep a run's checkpoints.
_HOMES = (CHECKPOINTS, "checkpoint", "lightning_logs", "version_*")


@dataclass(frozen=True)
class Inputs:
    folders: Mapping[int, Path]
    """In order and by step. If there is a `why_no_steps`, by place in the list instead, from 1."""
    root: Path | None = None
    """The folder that holds them, unless they were listed one by one."""
    why_no_steps: str | None = None
    notes: Sequence[str] = ()
    """What was left out, for the user."""

    def name(self, step: int) -> str:
        """What to call the checkpoint of a step, whether or not there is one."""
        if step in self.folders:
            return self.folders[step].name
        by_trainer = any(NAME.fullmatch(folder.name) for folder in self.folders.values())
        return f"checkpoint-{step}" if by_trainer else f"checkpoint of step {step}"

    def nearest(self, step: int) -> str:
        return f"The nearest is {self.name(min(self.folders, key=lambda s: abs(s - step)))}."


def find_inputs(paths: Sequence[Path], last_step: int | None, allow_pickle: bool) -> Inputs:
    """One path is a run's folder. Several are the checkpoints themselves."""
    if len(paths) == 1:
        inputs = _from_run(paths[0], allow_pickle)
    else:
        # checkpoints/* also gives the folder of those that were set aside.
        aside = [path for path in paths if _holds_damaged(path)]
        inputs = _from_list([path for path in paths if path not in aside] or paths, allow_pickle)
        inputs = replace(inputs, notes=[f"Left out {path}, which is set aside." for path in aside])
    for folder in inputs.folders.values():
        if _holds_damaged(folder.resolve().parent):
            raise InputError(f"{folder} was set aside as damaged, and is not averaged.")
    if last_step is None:
        return inputs
    if inputs.why_no_steps:
        raise InputError(f"--last_step needs the folders' steps, but {inputs.why_no_steps}.")
    if last_step not in inputs.folders:
        raise InputError(
            f"{inputs.root or 'The list'} has no {inputs.name(last_step)}. "
            f"{inputs.nearest(last_step)}"
        )
    kept = {step: folder for step, folder in inputs.folders.items() if step <= last_step}
    return replace(inputs, folders=kept)


def _holds_damaged(folder: Path) -> bool:
    return folder.name == DAMAGED and bool(trainer_steps.checkpoints(folder))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}.") from None


def _from_run(root: Path, allow_pickle: bool) -> Inputs:
    folders = _checkpoints_in(root)
    if not folders:
        hint = ""
        if NAME.fullmatch(root.resolve().name) or find_shards(root):
            hint = " Name the folder above it, or list two or more model folders."
        raise InputError(f"{root} has no checkpoint-N folders, nor sharded checkpoints.{hint}")
    found: dict[int, Path] = {}
    for path in folders:
        if (step := named_step(path)) is not None and found.setdefault(step, path) != path:
            raise InputError(f"{found[step]} and {path} are the same step. Keep one.")
    notes = []
    # A link such as `latest` comes after the folder that it points to.
    for path in sorted((p for p in folders if named_step(p) is None), key=Path.is_symlink):
        if path.resolve() in map(Path.resolve, found.values()):
            continue
        if (step := _step(path, allow_pickle)) is None:
            raise InputError(
                f"Neither the name nor the contents of {path} give its step. List the checkpoints, "
                f"oldest first, for `--method mean` or `wsm`, or name them step-N."
            )
        if found.setdefault(step, path) != path:  # such as last.ckpt
            notes.append(f"Left out {path}, which has the step of {found[step].name}.")
    return Inputs(dict(sorted(found.items())), root, notes=notes)


def _checkpoints_in(root: Path) -> list[Path]:
    folders = [path for path in _entries(root) if not path.is_file() and path.name[0] != "."]
    if by_trainer := [path for path in folders if NAME.fullmatch(path.name)]:
        return by_trainer
    if NAME.fullmatch(root.resolve().name) or (root / ACCELERATE_MODEL).is_dir():
        return []
    homes = [home for pattern in _HOMES for home in sorted(root.glob(pattern)) if home.is_dir()]
    own = [path for path in folders if path not in homes and _is_checkpoint(path)]
    if any(named_step(path) is not None for path in own):
        return own
    inner = {home: found for home in homes if (found := _checkpoints_in(home))}
    if len(inner) > 1:
        raise InputError(
            f"{root} holds several runs: {first_few(map(str, inner), 3)}. Name one, or list the "
            f"checkpoints."
        )
    return next(iter(inner.values()), own)


def _is_checkpoint(folder: Path) -> bool:
    if (shards := find_shards(folder)) and shards.kind == "trainer":
        # One under another name has been set aside.
        return named_step(folder) is not None
    if shards or named_step(folder) is None:
        return bool(shards)
    # A save that has only begun, or a last one in safetensors, as torchtitan can make it.
    is_export = (folder / EXPORT_RECORD).exists()
    return not _entries(folder) or (has_safetensors(folder) and not is_export)


def _from_list(paths: Sequence[Path], allow_pickle: bool) -> Inputs:
    seen: dict[Path, Path] = {}
    for path in paths:
        _entries(path)  # refuses what is no folder
        if path.resolve() in seen:
            raise InputError(f"{seen[path.resolve()]} and {path} are the same folder. Keep one.")
        seen[path.resolve()] = path
    steps = {path: step for path in paths if (step := _step(path, allow_pickle)) is not None}
    paths = _in_numeric_order(paths, steps)
    places = dict(enumerate(paths, start=1))
    known = {path: steps[path] for path in paths if path in steps}
    if unknown := [path for path in paths if path not in known]:
        why = f"{unknown[0]} is not named checkpoint-N and has no {TRAINER_STATE}"
        if find_shards(unknown[0]):
            why = f"neither the name nor the contents of {unknown[0]} give its step"
        return Inputs(places, why_no_steps=why)
    for (first, earlier), (second, later) in pairwise(known.items()):
        if later <= earlier:
            why = f"{second} (step {later}) is no later than {first} (step {earlier})"
            return Inputs(places, why_no_steps=why)
    return Inputs({step: path for path, step in known.items()})


def _in_numeric_order(paths: Sequence[Path], steps: Mapping[Path, int]) -> list[Path]:
    """A shell puts checkpoint-1000 before checkpoint-200, so those of one run are sorted."""
    run_of = {
        path: _outer(path).parent.resolve()
        for path in steps
        if NAME.fullmatch(path.name) or find_shards(path)
    }
    runs: dict[Path, deque[Path]] = defaultdict(deque)
    for path in sorted(run_of, key=steps.__getitem__):
        runs[run_of[path]].append(path)
    return [runs[run_of[path]].popleft() if path in run_of else path for path in paths]


def _outer(folder: Path) -> Path:
    """The checkpoint that a listed folder is, or whose shards it holds."""
    inner = folder.name in (ACCELERATE_MODEL, "model") or NAME.fullmatch(folder.parent.name)
    return folder.parent if inner and find_shards(folder) else folder


def _step(folder: Path, allow_pickle: bool) -> int | None:
    if match := NAME.fullmatch(folder.name):
        return int(match[1])
    if not (shards := find_shards(folder)):
        return _trainer_step(folder)
    for step in (named_step(folder), named_step(_outer(folder)), _trainer_step(folder)):
        if step is not None:
            return step
    return saved_step(_outer(folder), shards, allow_pickle)


def _trainer_step(folder: Path) -> int | None:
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
