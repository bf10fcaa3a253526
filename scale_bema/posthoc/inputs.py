"""The checkpoints that a command was pointed to: their order, and their steps."""

import json
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from scale_bema.checkpoint import steps as trainer_steps
from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.weights.base import (
    ACCELERATE_MODEL,
    Location,
    kind_of,
    locate,
    reading,
    torch_files,
)
from scale_bema.file_names import CHECKPOINTS, DAMAGED, EXPORT_RECORD
from scale_bema.posthoc.stored import state_folders, states_in
from scale_bema.text import first_few

NAME = re.compile(r"checkpoint-([0-9]{1,18})")
TRAINER_STATE = "trainer_state.json"
"""The last file that Transformers' Trainer writes to a checkpoint."""

_SUFFIX = r"(?:\.(?:ckpt|pth?|safetensors))?"
_NAMED = re.compile(rf"(?:(?:.*[-_.])?(?:step|iter)[-_=]?|checkpoint-)([0-9]{{1,18}}){_SUFFIX}")
_NUMBERED = re.compile(rf"(?:ckpt|checkpoint|model|epoch)?[-_=]?([0-9]{{1,18}}){_SUFFIX}")
# Where this trainer and Accelerate, torchtitan, and Lightning keep a run's checkpoints.
_HOMES = (CHECKPOINTS, "checkpoint", "lightning_logs", "version_*")
_ACCELERATE_FILE = "random_states_0.pkl"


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
        return _without_unfinished(inputs) if inputs.root else inputs
    if inputs.why_no_steps:
        raise InputError(f"--last_step needs the folders' steps, but {inputs.why_no_steps}.")
    if last_step not in inputs.folders:
        raise InputError(
            f"{inputs.root or 'The list'} has no {inputs.name(last_step)}. "
            f"{inputs.nearest(last_step)}"
        )
    kept = {step: folder for step, folder in inputs.folders.items() if step <= last_step}
    return replace(inputs, folders=kept)


def find_checkpoint(path: Path, step: int | None, allow_pickle: bool) -> tuple[Path, list[str]]:
    """`path` if it is a checkpoint. Of a run, that of `step` or its newest. Also returns notes."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not checkpoints_in(path):
        if step is not None and (own := step_of(path, allow_pickle)) != step:
            raise InputError(
                f"--step picks a checkpoint of a run, and {path} is one of step {own}."
            )
        return path, []
    inputs = find_inputs([path], step, allow_pickle)
    return inputs.folders[max(inputs.folders)], [*inputs.notes]


def _without_unfinished(inputs: Inputs) -> Inputs:
    """A run may be saving its newest checkpoint right now."""
    folders, notes = dict(inputs.folders), [*inputs.notes]
    while len(folders) > 1 and (why := _why_unfinished(*[*folders.values()][-2:])):
        notes.append(f"Left out {folders.popitem()[1]}, which is not finished: {why}.")
    return replace(inputs, folders=folders, notes=notes)


def _why_unfinished(previous: Path, checkpoint: Path) -> str | None:
    """By what each tool writes last."""
    for name in ("latest", "latest_checkpointed_iteration.txt"):  # DeepSpeed's and Megatron's
        if (tracker := checkpoint.parent / name).is_file():
            tracked = tracker.read_text(errors="replace").strip()
            step = int(tracked) if tracked.isdecimal() else named_step(Path(tracked))
            if step is not None and step < (named_step(checkpoint) or 0):
                return f"{name} names an earlier one"
    if (previous / TRAINER_STATE).exists() and not (checkpoint / TRAINER_STATE).exists():
        return f"it has no {TRAINER_STATE}"
    if kind_of(previous) == "dcp" and not any(checkpoint.glob("**/.metadata")):
        return "it has no .metadata"
    if state_folders(previous) and not state_folders(checkpoint):
        return "it has no BEMA state, unlike the one before"
    if zipfile.is_zipfile(previous) and checkpoint.is_file() and not zipfile.is_zipfile(checkpoint):
        return "its end is missing"
    return None


def _holds_damaged(folder: Path) -> bool:
    return folder.name == DAMAGED and bool(trainer_steps.checkpoints(folder))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}.") from None


def _from_run(root: Path, allow_pickle: bool) -> Inputs:
    if not (folders := checkpoints_in(root)):
        hint = " Name the folder above it, or list two or more." if locate(root) else ""
        raise InputError(f"{root} holds no checkpoints of a run.{hint}")
    found: dict[int, Path] = {}
    for path in folders:
        if (step := named_step(path)) is not None and found.setdefault(step, path) != path:
            raise InputError(f"{found[step]} and {path} are the same step. Keep one.")
    notes = []
    # A link such as `latest` comes after the folder that it points to.
    for path in sorted((p for p in folders if named_step(p) is None), key=Path.is_symlink):
        if path.resolve() in map(Path.resolve, found.values()):
            continue
        if (step := step_of(path, allow_pickle)) is None:
            pickles = "" if allow_pickle else " A step in a pickle needs --allow_pickle."
            raise InputError(
                f"Neither the name nor the contents of {path} give its step. List the checkpoints, "
                f"oldest first, for `--method mean` or `wsm`, or name them step-N.{pickles}"
            )
        if found.setdefault(step, path) != path:  # such as last.ckpt
            notes.append(f"Left out {path}, which has the step of {found[step].name}.")
    return Inputs(dict(sorted(found.items())), root, notes=notes)


def checkpoints_in(root: Path) -> list[Path]:
    """A run's checkpoints, as folders or files. None if `root` is a checkpoint itself."""
    if root.is_file():
        return []
    folders = [path for path in _entries(root) if not path.is_file() and path.name[0] != "."]
    if by_trainer := [path for path in folders if NAME.fullmatch(path.name)]:
        return by_trainer
    marks = (TRAINER_STATE, ACCELERATE_MODEL, _ACCELERATE_FILE, "model/.metadata")
    if NAME.fullmatch(root.resolve().name) or any((root / mark).exists() for mark in marks):
        return []
    homes = [home for pattern in _HOMES for home in sorted(root.glob(pattern)) if home.is_dir()]
    homes += [path for path in folders if path not in homes and _is_run(path)]
    own = [path for path in folders if path not in homes and _is_checkpoint(path)]
    own = own or [f for f in torch_files(root) if f.suffix == ".ckpt" or re.search("[0-9]", f.name)]
    if any(named_step(path) is not None for path in own):
        return own
    if named_step(root.resolve()) is not None and not homes:
        return []
    inner = {home: found for home in homes if (found := checkpoints_in(home))}
    if len(inner) > 1:
        raise InputError(
            f"{root} holds several runs: {first_few(map(str, inner), 3)}. Name one, or list the "
            f"checkpoints."
        )
    return next(iter(inner.values()), own)


def _is_run(folder: Path) -> bool:
    """As in `runs/`, when that is named in place of one of them."""
    inner = *folder.glob("*"), *folder.glob(f"{CHECKPOINTS}/*")
    has_steps = any(named_step(path) is not None for path in inner)
    return has_steps and named_step(folder) is None and kind_of(folder) is None


def _is_checkpoint(folder: Path) -> bool:
    kind, is_named = kind_of(folder), named_step(folder) is not None
    if kind == "trainer":
        return is_named  # one under another name has been set aside
    if kind in ("store", "zero", "dcp") or (folder / _ACCELERATE_FILE).exists():
        return True
    if any(state != folder for state in state_folders(folder)):
        return True
    if not is_named or (folder / EXPORT_RECORD).exists():
        return False
    return bool(kind or torch_files(folder) or not _entries(folder))  # a save may have just begun


def _from_list(paths: Sequence[Path], allow_pickle: bool) -> Inputs:
    seen: dict[Path, Path] = {}
    for path in paths:
        if not path.is_file():
            _entries(path)  # refuses what cannot be read
        if path.resolve() in seen:
            raise InputError(
                f"{seen[path.resolve()]} and {path} are the same checkpoint. Keep one."
            )
        seen[path.resolve()] = path
    steps = {path: step for path in paths if (step := step_of(path, allow_pickle)) is not None}
    paths = _in_numeric_order(paths, steps)
    places = dict(enumerate(paths, start=1))
    known = {path: steps[path] for path in paths if path in steps}
    if unknown := [path for path in paths if path not in known]:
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
        if named_step(path) is not None or kind_of(path) != "safetensors"
    }
    runs: dict[Path, deque[Path]] = defaultdict(deque)
    for path in sorted(run_of, key=steps.__getitem__):
        runs[run_of[path]].append(path)
    return [runs[run_of[path]].popleft() if path in run_of else path for path in paths]


def _outer(folder: Path) -> Path:
    """The checkpoint that a listed folder is, or whose shards it holds."""
    inner = folder.name in (ACCELERATE_MODEL, "model") or NAME.fullmatch(folder.parent.name)
    return folder.parent if inner and kind_of(folder) not in (None, "safetensors") else folder


def named_step(path: Path) -> int | None:
    """As in checkpoint-5, step-5, global_step5, iter_0000005 and epoch=0-step=5.ckpt."""
    if path.name == "release":  # Megatron's name for a converted model that training starts from
        return 0 if (path / ".metadata").exists() else None
    return int(match[1]) if (match := _NAMED.fullmatch(path.name)) else None


def step_of(path: Path, allow_pickle: bool) -> int | None:
    return next((int(step) for step in _steps(path, allow_pickle) if step is not None), None)


def _steps(path: Path, allow_pickle: bool) -> Iterator[int | None]:
    """What may tell a checkpoint's step, the most reliable first."""
    yield from (named_step(path), named_step(_outer(path)))
    yield _trainer_step(path)
    location = locate(path) or Location("safetensors", path)
    if location.kind == "trainer":
        yield TrainerCheckpoint.open(path).run.step
    if location.kind in ("zero", "dcp", "torch") and (allow_pickle or not state_folders(path)):
        location.check_allowed(allow_pickle)
        with reading(location.path):
            step = _loop_step(location)
        yield step
    yield from (state.step for state in states_in(path, allow_pickle))
    if location.kind in ("dcp", "torch"):
        from scale_bema.export.weights import state_dicts

        number = _NUMBERED.fullmatch(_outer(path).name)
        if number and not (_outer(path) / _ACCELERATE_FILE).exists():  # it counts its saves
            yield int(number[1])
        optimizer = location.path.with_name("optimizer_0")  # Accelerate's
        saved = state_dicts.load(optimizer if optimizer.is_dir() else location.path)
        yield state_dicts.step(saved, of_optimizer=True)


def _loop_step(location: Location) -> int | None:
    from scale_bema.export.weights import state_dicts, zero

    if location.kind == "zero":
        return zero.step(location.path)
    lightning = location.path / "meta.pt"
    return state_dicts.step(state_dicts.load(lightning if lightning.exists() else location.path))


def _trainer_step(folder: Path) -> int | None:
    state = folder / TRAINER_STATE
    try:
        step = json.loads(state.read_bytes())["global_step"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{state} gives no global_step: {error!r}.") from None
    if type(step) is not int or not 0 <= step < 10**18:
        raise CheckpointError(f"{state} is damaged: its global_step is {step!r}.")
    return step
