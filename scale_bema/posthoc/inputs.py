"""Finding the checkpoints that a command was pointed to, and the step of each.

A run's checkpoints are the first of these that exist:

1. the `checkpoint-N` folders in its folder, as Transformers writes them;
2. the checkpoints in its folder, if any of them is named for a step;
3. those of the one run that is in a subfolder, such as `checkpoints/`. Several are refused;
4. the checkpoints in its folder, whatever their names.

A checkpoint's step is the first of these that exists:

1. the step in its name, such as `step-5`;
2. the step that the run saved in it;
3. a name that is only a number, such as `model_5.pt`;
4. the optimizer's count of its steps.
"""

import json
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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

TRANSFORMERS_CHECKPOINT = re.compile(r"checkpoint-[0-9]{1,18}")
TRANSFORMERS_STATE = "trainer_state.json"
"""The last file that Transformers' Trainer writes to a checkpoint."""

_ACCELERATE_STATE = "random_states_0.pkl"
# A folder with one of these is one checkpoint, though its parts may look like several.
_CHECKPOINT_MARKS = (TRANSFORMERS_STATE, _ACCELERATE_STATE, ACCELERATE_MODEL, "model/.metadata")
# Where our trainer and Accelerate, torchtitan, and Lightning keep a run's checkpoints.
_CHECKPOINT_SUBFOLDER = re.compile(rf"{CHECKPOINTS}|checkpoint|lightning_logs|version_.*")
# The files in which DeepSpeed and Megatron name their newest complete checkpoint.
_TRACKERS = ("latest", "latest_checkpointed_iteration.txt")

_NUMBER = r"([0-9]{1,18})(?:\.(?:ckpt|pth?|safetensors))?"
_STEP_NAME = re.compile(rf"(?:(?:.*[-_.])?(?:step|iter)[-_=]?|checkpoint-){_NUMBER}")
_NUMBER_NAME = re.compile(rf"(?:ckpt|checkpoint|model|epoch)?[-_=]?{_NUMBER}")

Say = Callable[[str], None]
"""Shows the user one line."""


@dataclass(frozen=True)
class Inputs:
    checkpoints: Mapping[int, Path]
    """Oldest first, by step. If `why_no_steps` is set, the keys are 1, 2, 3… instead."""
    run: Path | None = None
    """The run's folder, unless the checkpoints were listed one by one."""
    why_no_steps: str | None = None

    @property
    def last(self) -> Path:
        return self.checkpoints[max(self.checkpoints)]

    def name(self, step: int) -> str:
        """What to call the checkpoint of a step, whether or not there is one."""
        if step in self.checkpoints:
            return self.checkpoints[step].name
        if TRANSFORMERS_CHECKPOINT.fullmatch(self.last.name):
            return f"checkpoint-{step}"
        return f"checkpoint of step {step}"

    def nearest(self, step: int) -> str:
        return f"The nearest is {self.name(min(self.checkpoints, key=lambda s: abs(s - step)))}."


def find_inputs(
    paths: Sequence[Path], last_step: int | None, allow_pickle: bool, say: Say
) -> Inputs:
    """The checkpoints up to `last_step`. One path is a run's folder, and several are a list."""
    if len(paths) == 1:
        inputs = _from_run(paths[0], allow_pickle, say)
    else:
        inputs = _from_list(paths, allow_pickle, say)
    for checkpoint in inputs.checkpoints.values():
        if _holds_damaged(checkpoint.resolve().parent):
            raise InputError(f"{checkpoint} was set aside as damaged, and is not averaged.")

    kept = dict(inputs.checkpoints)
    if last_step is None:
        # The run may be saving its newest checkpoint right now.
        while inputs.run and len(kept) > 1:
            *_, previous, newest = kept.values()
            if not (why := _why_unfinished(previous, newest)):
                break
            say(f"Left out {newest}, which is not finished: {why}.")
            kept.popitem()
        return replace(inputs, checkpoints=kept)
    if inputs.why_no_steps:
        raise InputError(f"--last_step needs the folders' steps, but {inputs.why_no_steps}.")
    if last_step not in kept:
        raise InputError(
            f"{inputs.run or 'The list'} has no {inputs.name(last_step)}. "
            f"{inputs.nearest(last_step)}"
        )
    return replace(inputs, checkpoints={s: path for s, path in kept.items() if s <= last_step})


def find_checkpoint(path: Path, step: int | None, allow_pickle: bool, say: Say) -> Path:
    """`path` if it is a checkpoint. If it is a run, its checkpoint of `step`, or its newest."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if checkpoints_in(path):
        return find_inputs([path], step, allow_pickle, say).last
    if step is not None and (own := step_of(path, allow_pickle)) != step:
        raise InputError(f"--step picks a checkpoint of a run, and {path} is one of step {own}.")
    return path


def _from_run(run: Path, allow_pickle: bool, say: Say) -> Inputs:
    if not (paths := checkpoints_in(run)):
        hint = " Name the folder above it, or list two or more." if locate(run) else ""
        raise InputError(f"{run} holds no checkpoints of a run.{hint}")
    found: dict[int, Path] = {}
    for path in paths:
        if (step := named_step(path)) is not None and found.setdefault(step, path) != path:
            raise InputError(f"{found[step]} and {path} are the same step. Keep one.")
    # Other names, such as `last.ckpt` or a link `latest`, may repeat a step. Links come last.
    for path in sorted((p for p in paths if named_step(p) is None), key=Path.is_symlink):
        if path.resolve() in map(Path.resolve, found.values()):
            continue
        if (step := step_of(path, allow_pickle)) is None:
            pickles = "" if allow_pickle else " A step in a pickle needs --allow_pickle."
            raise InputError(
                f"Neither the name nor the contents of {path} give its step. List the checkpoints, "
                f"oldest first, for `--method mean` or `wsm`, or name them step-N.{pickles}"
            )
        if found.setdefault(step, path) != path:
            say(f"Left out {path}, which has the step of {found[step].name}.")
    return Inputs(dict(sorted(found.items())), run)


def _from_list(listed: Sequence[Path], allow_pickle: bool, say: Say) -> Inputs:
    paths: dict[Path, Path] = {}
    for path in listed:
        # `checkpoints/*` also matches the folder of our trainer's damaged checkpoints.
        if _holds_damaged(path) and not all(map(_holds_damaged, listed)):
            say(f"Left out {path}, which is set aside.")
            continue
        if not path.is_file():
            _entries(path)  # refuses what cannot be read
        if earlier := paths.get(path.resolve()):
            raise InputError(f"{earlier} and {path} are the same checkpoint. Keep one.")
        paths[path.resolve()] = path

    steps = {p: step for p in paths.values() if (step := step_of(p, allow_pickle)) is not None}
    ordered = _sorted_within_runs([*paths.values()], steps)
    places = dict(enumerate(ordered, start=1))
    if unknown := [path for path in ordered if path not in steps]:
        why = f"neither the name nor the contents of {unknown[0]} give its step"
        return Inputs(places, why_no_steps=why)
    for first, second in pairwise(ordered):
        if steps[second] <= steps[first]:
            why = f"{second} (step {steps[second]}) is no later than {first} (step {steps[first]})"
            return Inputs(places, why_no_steps=why)
    return Inputs({steps[path]: path for path in ordered})


def _sorted_within_runs(paths: Sequence[Path], steps: Mapping[Path, int]) -> list[Path]:
    """Sort each run's checkpoints by step, since a shell's `*` puts step 1000 before step 200.

    A model folder with a name of the user's choosing belongs to no run, and keeps its place.
    """
    run_of = {
        path: _enclosing_checkpoint(path).parent.resolve()
        for path in steps
        if named_step(path) is not None or kind_of(path) != "safetensors"
    }
    runs: dict[Path, deque[Path]] = defaultdict(deque)
    for path in sorted(run_of, key=steps.__getitem__):
        runs[run_of[path]].append(path)
    return [runs[run_of[path]].popleft() if path in run_of else path for path in paths]


def _why_unfinished(previous: Path, checkpoint: Path) -> str | None:
    """A checkpoint is unfinished if it lacks what its tool writes last, and `previous` has that."""
    for name in _TRACKERS:
        if (tracker := checkpoint.parent / name).is_file():
            tracked = tracker.read_text(errors="replace").strip()
            step = int(tracked) if tracked.isdecimal() else named_step(Path(tracked))
            if step is not None and step < (named_step(checkpoint) or 0):
                return f"{name} names an earlier one"
    if (previous / TRANSFORMERS_STATE).exists() and not (checkpoint / TRANSFORMERS_STATE).exists():
        return f"it has no {TRANSFORMERS_STATE}"
    if kind_of(previous) == "dcp" and not any(checkpoint.glob("**/.metadata")):
        return "it has no .metadata"
    if state_folders(previous) and not state_folders(checkpoint):
        return "it has no BEMA state, unlike the one before"
    # `torch.save` writes a zip file, whose directory comes last.
    if zipfile.is_zipfile(previous) and checkpoint.is_file() and not zipfile.is_zipfile(checkpoint):
        return "its end is missing"
    return None


def _holds_damaged(folder: Path) -> bool:
    """Whether our trainer has moved checkpoints that it could not load to `folder`."""
    return folder.name == DAMAGED and bool(trainer_steps.checkpoints(folder))


def checkpoints_in(run: Path) -> list[Path]:
    """A run's checkpoints, by the rules at the top. Empty if `run` is itself one checkpoint."""
    if run.is_file():
        return []
    folders = [path for path in _entries(run) if not path.is_file() and path.name[0] != "."]
    # Rule 1 comes before the marks, because `trainer.save_state()` puts one in the run's folder.
    if found := [path for path in folders if TRANSFORMERS_CHECKPOINT.fullmatch(path.name)]:
        return found
    has_mark = any((run / mark).exists() for mark in _CHECKPOINT_MARKS)
    if has_mark or TRANSFORMERS_CHECKPOINT.fullmatch(run.resolve().name):
        return []

    subruns = [path for path in folders if _may_be_run(path)]
    own = [path for path in folders if path not in subruns and _is_checkpoint(path)]
    if not own:
        own = [f for f in torch_files(run) if f.suffix == ".ckpt" or re.search("[0-9]", f.name)]
    if any(named_step(path) is not None for path in own):  # rule 2
        return own
    if named_step(run.resolve()) is not None and not subruns:
        return []

    inner = {subrun: found for subrun in subruns if (found := checkpoints_in(subrun))}
    if len(inner) > 1:
        raise InputError(
            f"{run} holds several runs: {first_few(map(str, inner), 3)}. Name one, or list the "
            f"checkpoints."
        )
    return next(iter(inner.values()), own)  # rules 3 and 4


def _may_be_run(folder: Path) -> bool:
    """Whether it is named like `checkpoints/`, or holds steps without being a checkpoint itself."""
    if _CHECKPOINT_SUBFOLDER.fullmatch(folder.name):
        return folder.is_dir()
    inner = *folder.glob("*"), *folder.glob(f"{CHECKPOINTS}/*")
    has_steps = any(named_step(path) is not None for path in inner)
    return has_steps and named_step(folder) is None and kind_of(folder) is None


def _is_checkpoint(folder: Path) -> bool:
    """Training state counts under any name. Weights alone must be named for a step."""
    kind, is_named = kind_of(folder), named_step(folder) is not None
    if kind == "trainer":
        return is_named  # one under another name has been set aside
    if kind in ("store", "zero", "dcp") or (folder / _ACCELERATE_STATE).exists():
        return True
    if any(state != folder for state in state_folders(folder)):
        return True
    if not is_named or (folder / EXPORT_RECORD).exists():
        return False
    return bool(kind or torch_files(folder) or not _entries(folder))  # a save may have just begun


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read as a folder: {error.strerror}.") from None


def named_step(path: Path) -> int | None:
    """The step in names like checkpoint-5, step-5, global_step5, iter_0000005 or step=5.ckpt."""
    if path.name == "release":  # Megatron's name for a converted model that training starts from
        return 0 if (path / ".metadata").exists() else None
    return int(match[1]) if (match := _STEP_NAME.fullmatch(path.name)) else None


def step_of(path: Path, allow_pickle: bool) -> int | None:
    """A checkpoint's step, by the rules at the top. Files are opened only as far as needed."""
    return next(
        (int(step) for step in _step_candidates(path, allow_pickle) if step is not None), None
    )


def _step_candidates(path: Path, allow_pickle: bool) -> Iterator[int | None]:
    checkpoint = _enclosing_checkpoint(path)
    yield named_step(path)  # rule 1
    yield named_step(checkpoint)

    yield _transformers_step(path)  # rule 2
    location = locate(path) or Location("safetensors", path)
    if location.kind == "trainer":
        yield TrainerCheckpoint.open(path).run.step
    # Without the flag, a BEMA state beside the pickles can still tell the step.
    if location.is_pickled and (allow_pickle or not state_folders(path)):
        location.check_allowed(allow_pickle)
        yield _pickled_step(location)
    yield from (state.step for state in states_in(path, allow_pickle))

    if allow_pickle and location.kind in ("dcp", "torch"):
        from scale_bema.export.weights import state_dicts

        # Rule 3 is not for Accelerate, whose checkpoint_N counts the saves.
        number = _NUMBER_NAME.fullmatch(checkpoint.name)
        if number and not (checkpoint / _ACCELERATE_STATE).exists():
            yield int(number[1])
        optimizer = location.path.with_name("optimizer_0")  # rule 4; Accelerate saves it apart
        saved = state_dicts.load(optimizer if optimizer.is_dir() else location.path)
        yield state_dicts.step(saved, of_optimizer=True)


def _enclosing_checkpoint(path: Path) -> Path:
    """`path`, or its parent if `path` holds only its shards, as checkpoint-5/global_step5 does."""
    is_part = path.name in (ACCELERATE_MODEL, "model")
    is_part |= bool(TRANSFORMERS_CHECKPOINT.fullmatch(path.parent.name))
    return path.parent if is_part and kind_of(path) not in (None, "safetensors") else path


def _pickled_step(location: Location) -> int | None:
    from scale_bema.export.weights import state_dicts, zero

    with reading(location.path):
        if location.kind == "zero":
            return zero.step(location.path)
        lightning = location.path / "meta.pt"  # the non-tensor part of its sharded checkpoints
        saved = state_dicts.load(lightning if lightning.exists() else location.path)
        return state_dicts.step(saved)


def _transformers_step(folder: Path) -> int | None:
    state = folder / TRANSFORMERS_STATE
    try:
        step = json.loads(state.read_bytes())["global_step"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{state} gives no global_step: {error!r}.") from None
    if type(step) is not int or not 0 <= step < 10**18:
        raise CheckpointError(f"{state} is damaged: its global_step is {step!r}.")
    return step
