"""Reads the settings, code and package versions of the last launch that trained a run."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.export.record import read_record
from scale_bema.metrics.attempts import Attempt, read_attempts, recorded_attempts
from scale_bema.metrics.log_history import find_trainer_state
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST, RECORDS, read_manifest
from scale_bema.report.records import read_stored

_MAX_SETTINGS = 20_000
"""The most values in one run's settings. A few lines of YAML aliases can expand to billions."""

_OUTPUT_FOLDER_SETTINGS = ("output_dir", "--output_dir", "--save")


@dataclass(frozen=True)
class Origin:
    settings: dict[str, Any]
    """By dotted name or by flag, without secrets."""
    versions: dict[str, Any]
    """The commit, and each package's version."""
    snapshot: Snapshot | None
    notes: list[str]


def read_origin(folder: Path) -> Origin:
    notes = []
    attempts = read_attempts(folder) if recorded_attempts(folder) else []
    # An attempt without steps ran only an evaluation, or was rolled back.
    attempts = [attempt for attempt in attempts if attempt.steps] or attempts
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
    elif any(other.snapshot for other in recorded_attempts(folder)):
        paths = []  # What is in code/ belongs to other attempts.
    else:  # A script may take snapshots without telling a logger.
        manifests = (folder / file_names.CODE).glob(f"[!.]*/{MANIFEST}")
        paths = [manifest.parent.parent for manifest in manifests]
    if not paths:
        raise InputError("It has no code snapshot.")
    if not paths[0].exists():
        raise InputError(f"Its code snapshot, {paths[0]}, is gone.")
    snapshots = (Snapshot(path, read_manifest(path)) for path in paths)
    return max(snapshots, key=lambda snapshot: str(snapshot.record.launch.time))


def _launch(snapshot: Snapshot | None, attempt: Attempt | None) -> dict[str, Any]:
    """The record of this attempt's launch. A shared snapshot's manifest may have another run's."""
    if snapshot is None:
        return {}
    launch = vars(snapshot.record.launch)
    if not (attempt and attempt.snapshot) or attempt.time == launch["time"]:
        return launch
    for record in map(read_stored, (snapshot.path / RECORDS / "launches").glob("*.json")):
        if isinstance(record, dict) and record.get("time") == attempt.time:
            return record
    return {}


def _settings(folder: Path, launch: dict[str, Any], attempt: Attempt | None) -> dict[str, Any]:
    """The run's settings, from the first of four sources that has any."""
    sources = (
        read_stored(folder / file_names.CONFIG),
        launch.get("config"),
        _trainer_settings(folder),
        _flags(attempt.command if attempt else launch.get("command")),
    )
    for source in sources:
        if source and isinstance(source, dict) and _is_small(source):
            # Redacted again, since an earlier release may have missed what this one finds.
            with suppress(InputError):
                return {k: v for k, v in _flat(redact(source)) if k not in _OUTPUT_FOLDER_SETTINGS}
    return {}


def _is_small(settings: Any) -> bool:
    values = [settings]
    for value in values:
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > _MAX_SETTINGS:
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
    except Exception:  # A damaged pickle can raise anything.
        return {}
    settings = {
        name: value.arguments[0] if isinstance(value, _Inert) else value  # An enum's value.
        for name, value in arguments.items()
        if not name.startswith("_") and (not isinstance(value, _Inert) or value.arguments)
    }
    return settings | {"bema": read_record(folder / file_names.BEMA_MODEL).get("bema") or {}}


class _Inert:
    """Takes the place of every class and function that a pickle names, so that none runs."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __str__(self) -> str:
        return " ".join(map(str, self.arguments))


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (_Inert,), {})  # A new class each time, since a pickle can alter it.
