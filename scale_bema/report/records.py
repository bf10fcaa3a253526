"""The settings, code and packages of the last launch that trained a run."""

import bisect
import json
import math
import pickle
import re
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from scale_bema import file_names
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.errors import InputError
from scale_bema.export.record import read_record
from scale_bema.metrics import sinks
from scale_bema.metrics.attempts import Attempt, read_attempts, recorded_attempts
from scale_bema.metrics.log_history import find_trainer_state, read_history
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST, RECORDS, read_manifest
from scale_bema.text import weights_label

# JOINED report.stored:
# Reading what a run stored, which may have been damaged or edited since.

T = TypeVar("T")


def setting(content: Any, *keys: str) -> Any:
    """`content[key][key]...`, or None."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def read(path: Path) -> Any:
    """JSON or YAML. None if it cannot be read: the report then claims nothing that rests on it."""
    try:
        return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return None


def validated(kind: type[T], content: Any, source: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(f"{source} is damaged. At {where}: {first['msg']}.") from None


# JOINED report.log:
# The losses that a run logged, in its `metrics.jsonl` or a Transformers Trainer's state.

_EVALUATION = re.compile(rf"eval/(?:([^/]+)/(?!live|tuned))?({'|'.join(WEIGHTS)}|tuned)/loss")
_TRAINER_TAGS = {
    "train/loss": "train/loss",
    "eval/loss": "eval/live/loss",
    "eval/bema_loss": "eval/bema/loss",
}
_MAX_LOSS = 1e30
"""A loss beyond ± this counts as not finite. No axis could show it beside the others."""


class Weights(NamedTuple):
    """One of the models that a run evaluates."""

    kind: str
    average: str | None = None

    def __str__(self) -> str:
        words = weights_label(self.kind)
        return words if self.average is None else f"{words} ({self.average})"


LIVE, TUNED = Weights("live"), Weights("tuned")


@dataclass
class Log:
    """Every loss is finite or NaN."""

    steps: array = field(default_factory=lambda: array("d"))
    losses: array = field(default_factory=lambda: array("d"))
    """The training loss at each of `steps`."""
    held_out: dict[int, dict[Weights, float]] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    damaged_lines: int = 0
    last_step: int = 0
    resumes: list[int] = field(default_factory=list)

    @property
    def first_step(self) -> int:
        """Above 1 if the run began from another run's checkpoint."""
        return int(self.steps[0]) if self.steps else 1

    @property
    def average(self) -> Weights | None:
        """The main average, among those that were evaluated."""
        logged = dict.fromkeys(weights for row in self.held_out.values() for weights in row)
        main = [w for w in logged if not w.average and w not in (LIVE, TUNED)]
        return min(main, key=lambda weights: weights.kind != "bema", default=None)

    @property
    def applied_steps(self) -> int:
        """The last step as an average counts it."""
        return self.last_step - len(self.skipped)


def read_log(folder: Path) -> Log | None:
    """None if nothing logged there."""
    log, attempts, path = Log(), recorded_attempts(folder), folder / file_names.METRICS
    if path.is_file():
        try:
            _read_rows(log, _rows(log, path), path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if not (log.steps or log.held_out) and path.stat().st_size:
            raise InputError(f"{path} has no line with a whole-number step and a loss.")
    elif not attempts:
        if (state := find_trainer_state(folder)) is None:
            return None
        _read_rows(log, _trainer_rows(state), state)
        if saved := re.fullmatch("checkpoint-([0-9]+)", state.parent.name):  # it may log rarely
            log.last_step = max(log.last_step, int(saved[1]))
    for attempt in attempts:  # going back to an earlier step abandons the resumes after it
        log.resumes = [step for step in log.resumes if step < attempt.resume_step]
        if 0 < attempt.resume_step < log.last_step:  # else it only opened the run, to evaluate
            log.resumes.append(attempt.resume_step)
    return log


def _finite_or_nan(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _MAX_LOSS else math.nan


def _trainer_rows(state: Path) -> list[dict[str, float]]:
    rows: dict[int, dict[str, float]] = {}
    for step, values in read_history(state):
        losses = {ours: values[tag] for tag, ours in _TRAINER_TAGS.items() if tag in values}
        rows.setdefault(step, {"step": step}).update(losses)
    return [rows[step] for step in sorted(rows)]


def _read_rows(log: Log, rows: Iterable[dict[str, Any]], path: Path) -> None:
    known: set[str] = set()
    evaluations: dict[str, Weights] = {}
    for row in rows:
        step = row["step"]
        if not 0 <= step < 2**53:
            raise InputError(f"{path} has step {step}, which no run can have.")
        log.last_step = max(log.last_step, step)
        if not known.issuperset(row):
            known.update(row)
            matches = filter(None, map(_EVALUATION.fullmatch, row))
            evaluations |= {match[0]: Weights(match[2], match[1]) for match in matches}
        if "train/loss" in row:  # a late line adds to an earlier step, or replaces its loss
            place = slice(bisect.bisect_left(log.steps, step), bisect.bisect_right(log.steps, step))
            log.steps[place] = array("d", [step])
            log.losses[place] = array("d", [_finite_or_nan(row["train/loss"])])
        if "train/skipped" in row:
            log.skipped.add(step)
        for tag, weights in evaluations.items():
            if tag in row:
                if not isinstance(row[tag], int | float | None):  # jq writes NaN as null
                    raise InputError(f"{tag} at step {step} in {path} is not a number.")
                log.held_out.setdefault(step, {})[weights] = _finite_or_nan(row[tag])
    log.held_out = dict(sorted(log.held_out.items()))


def _rows(log: Log, path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as lines:
        for line in lines:
            if row := sinks.parse_row(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):  # the last may still be being written
                log.damaged_lines += 1


# JOINED report.origin:
# The settings, code and packages of the last launch that trained a run.

MAX_SETTINGS = 20_000
"""Values in one run's settings. A few lines of YAML aliases can stand for billions."""

_OWN_FOLDER = ("output_dir", "--output_dir", "--save")


@dataclass(frozen=True)
class Origin:
    settings: dict[str, Any]
    """By dotted name or by flag, without secrets."""
    versions: dict[str, Any]
    """The commit, and each package's version."""
    snapshot: Snapshot | None
    notes: list[str]


def read_origin(folder: Path) -> Origin:
    attempts, notes = recorded_attempts(folder) and read_attempts(folder), []
    attempts = [attempt for attempt in attempts if attempt.steps] or attempts  # no evaluations
    last = attempts[-1] if attempts else None
    try:
        snapshot = _snapshot(folder, last)
    except InputError as error:
        snapshot, notes = None, [str(error)]
    launch = _launch(snapshot, last)
    settings = _settings(folder, launch, last)
    if not settings:
        notes.append("It records no settings.")
    if snapshot and (count := len({attempt.snapshot for attempt in attempts} - {None})) > 1:
        notes.append(f"Its launches ran {count} versions of the code. The last is compared.")
    versions = dict(_flat(launch.get("packages") or {}))
    if snapshot:
        versions = {"commit": f"{snapshot.record.commit or 'none'!s:.12}"} | versions
    return Origin(settings, versions, snapshot, notes)


def _snapshot(folder: Path, attempt: Attempt | None) -> Snapshot:
    if attempt and attempt.snapshot_path:
        paths = [folder / str(attempt.snapshot_path)]
    else:  # a script may take snapshots without telling a logger
        told = any(other.snapshot for other in recorded_attempts(folder))
        found = () if told else (folder / file_names.CODE).glob(f"[!.]*/{MANIFEST}")
        paths = [manifest.parent.parent for manifest in found]
    if not paths:
        raise InputError("It has no code snapshot.")
    if not paths[0].exists():
        raise InputError(f"Its code snapshot, {paths[0]}, is gone.")
    snapshots = (Snapshot(path, read_manifest(path)) for path in paths)
    return max(snapshots, key=lambda snapshot: str(snapshot.record.launch.time))


def _launch(snapshot: Snapshot | None, attempt: Attempt | None) -> dict[str, Any]:
    """Runs may share a snapshot, whose manifest then has the launch of only one of them."""
    if snapshot is None:
        return {}
    launch = vars(snapshot.record.launch)
    if not (attempt and attempt.snapshot) or attempt.time == launch["time"]:
        return launch
    records = map(read, (snapshot.path / RECORDS / "launches").glob("*.json"))
    return next((r for r in records if setting(r, "time") == attempt.time), {})


def _settings(folder: Path, launch: dict[str, Any], attempt: Attempt | None) -> dict[str, Any]:
    sources = (
        read(folder / file_names.CONFIG),
        launch.get("config"),
        _trainer_settings(folder),
        _flags(attempt.command if attempt else launch.get("command")),
    )
    for source in sources:
        if source and isinstance(source, dict) and _is_small(source):
            # Redacted again, since an earlier release may have missed what this one finds.
            with suppress(InputError):
                return {k: v for k, v in _flat(redact(source)) if k not in _OWN_FOLDER}
    return {}


def _is_small(settings: Any) -> bool:
    values = [settings]
    for value in values:
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > MAX_SETTINGS:
            return False
    return True


def _flat(settings: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            yield from _flat(value, f"{name}.{key}" if name else str(key))
    else:
        yield name, settings


def _flags(command: Any) -> dict[str, Any]:
    """A command line by flag, with the words before the first flag as the "command"."""
    if not isinstance(command, list):
        return {}
    values: list[str] = []
    flags = {"command": values}
    for word in redact([*map(str, command)]):
        if flag := re.fullmatch(r"(?s)(--[\w.-]+)(?:=(.*))?", word):
            values = flags.setdefault(flag[1], [])
            values += filter(None, [flag[2]])
        else:
            values.append(word)
    return {name: " ".join(words) or True for name, words in flags.items()}


def _trainer_settings(folder: Path) -> dict[str, Any]:
    """A Transformers Trainer's arguments, and the average's settings if it has been written."""
    try:
        state = find_trainer_state(folder)
        with zipfile.ZipFile((state.parent if state else folder) / "training_args.bin") as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            arguments = vars(_InertUnpickler(archive.open(name)).load())
    except Exception:  # a damaged pickle can raise anything
        return {}
    settings = {
        name: value.arguments[0] if isinstance(value, _Inert) else value  # an enum's value
        for name, value in arguments.items()
        if not name.startswith("_") and (not isinstance(value, _Inert) or value.arguments)
    }
    return settings | {"bema": read_record(folder / file_names.BEMA_MODEL).get("bema") or {}}


class _Inert:
    """Stands in for every class and function that a pickle names, so that none of them runs."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __str__(self) -> str:
        return " ".join(map(str, self.arguments))


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})  # a class of its own, since a pickle can alter it
