"""What differs between runs: their settings, their commits and packages, and their code."""

import difflib
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from scale_bema.provenance import Snapshot
from scale_bema.provenance.manifest import changed_files
from scale_bema.provenance.rules import syntax_of
from scale_bema.provenance.secrets import PRIVATE_KEY, REDACTED, find_secrets, replace_secrets
from scale_bema.report.origin import read_origin
from scale_bema.text import first_few, shortened, shortened_apart

_MAX_PRINTED = 10  # Rows of a table in the terminal.
_MAX_FILES = 200
# Larger files are not compared, since difflib's time grows with the square of the lines.
_MAX_FILE_BYTES, _MAX_FILE_LINES = 1_000_000, 10_000
_MAX_DIFF_LINES, _MAX_TOTAL_LINES = 400, 4000
_NOT_SET = "(not set)"


@dataclass(frozen=True)
class Table:
    title: str
    runs: list[str]
    """The names of the runs that recorded any values for this table."""
    rows: dict[str, list[str]]
    """Each run's value, for the keys at which they differ."""
    hidden: list[str]
    """The other keys that have a redacted value, in which the runs may differ."""

    def lines(self) -> list[str]:
        if len(self.runs) < 2:
            return []
        if not self.rows and self.hidden:
            return [f"{self.title}: {_not_compared(self.hidden)}. No other value differs."]
        if not self.rows:
            return [f"{self.title}: the same in {first_few(self.runs)}."]
        lines = [f"{self.title} that differ ({' | '.join(shortened_apart(self.runs, 30))}):"]
        for key, values in [*self.rows.items()][:_MAX_PRINTED]:
            lines.append(f"  {shortened(key, 60)}: {' | '.join(shortened_apart(values, 30))}")
        if (rest := len(self.rows) - _MAX_PRINTED) > 0:
            lines.append(f"  and {rest:,} more")
        if self.hidden:
            lines.append(f"  {_not_compared(self.hidden)}")
        return lines


class FileChange(NamedTuple):
    path: str
    kind: str
    diff: list[str]
    note: str
    """What the diff leaves out, and why."""


class CodeChanges(NamedTuple):
    paths: dict[str, list[str]]
    """All paths that differ, by kind of change."""
    files: list[FileChange]
    """The diffs of the first `_MAX_FILES` of those paths."""
    hidden: list[str]
    """Files that both snapshots redacted or left out as secret. They may differ there."""

    @property
    def unlisted(self) -> int:
        return sum(map(len, self.paths.values())) - len(self.files)

    def summary(self) -> str:
        kinds = (f"{kind} {first_few(paths, 5)}" for kind, paths in self.paths.items())
        return "; ".join(filter(None, [*kinds, _not_compared(self.hidden)])) or "the same files"


@dataclass(frozen=True)
class Differences:
    notes: list[str]
    settings: Table
    versions: Table
    code: list[tuple[str, str, CodeChanges]]
    """For each comparison: the base run's name, the other run's name, and the changes."""

    def lines(self) -> list[str]:
        code = [f"Code from {old} to {new}: {each.summary()}." for old, new, each in self.code]
        return [*self.settings.lines(), *self.versions.lines(), *code, *self.notes]


def compare(folders: Mapping[str, Path]) -> Differences:
    """`folders` are the runs by name."""
    origins = {name: read_origin(folder) for name, folder in folders.items()}
    snapshots = {name: origin.snapshot for name, origin in origins.items() if origin.snapshot}
    code, names = [], [*snapshots]
    for name in names[1:]:
        # Compare with an earlier run that has the same files, or else with the first run.
        twin = next(n for n in names if snapshots[n].record.files == snapshots[name].record.files)
        base = names[0] if twin == name else twin
        code.append((base, name, compare_code(snapshots[base], snapshots[name])))
    return Differences(
        [f"{name}: {' '.join(origin.notes)}" for name, origin in origins.items() if origin.notes],
        _table("Settings", {name: origin.settings for name, origin in origins.items()}),
        _table("Versions", {name: origin.versions for name, origin in origins.items()}),
        code,
    )


def compare_code(old: Snapshot, new: Snapshot) -> CodeChanges:
    paths = changed_files(old.record.files, new.record.files)
    changed = [(kind, path) for kind in paths for path in paths[kind]]
    files, room = [], _MAX_TOTAL_LINES
    for kind, path in changed[:_MAX_FILES]:
        try:
            if not room:
                raise _NotShown(f"the diffs have reached {_MAX_TOTAL_LINES:,} lines")
            before, after = _lines(old, path), _lines(new, path)
        except _NotShown as reason:
            files.append(FileChange(path, kind, [], f"No diff: {reason}."))
            continue
        before, after = _masked(before, after), _masked(after, before)
        diff = [*difflib.unified_diff(before, after, lineterm="")][2:]  # Without the files' names.
        shown = diff[: min(room, _MAX_DIFF_LINES)]
        room -= len(shown)
        rest = len(diff) - len(shown)
        note = f"{rest:,} more line(s) are not shown." if rest else ""
        if not diff:
            note = "No line differs, except in a secret or its ending. Its mode may differ."
        files.append(FileChange(path, kind, shown, note))
    return CodeChanges(paths, files, sorted({*old.record.altered} & {*new.record.altered}))


def _table(title: str, by_run: Mapping[str, Mapping[str, Any]]) -> Table:
    by_run = {name: values for name, values in by_run.items() if values}
    rows, hidden = {}, []
    for key in dict.fromkeys(key for values in by_run.values() for key in values):
        row = [_text(values[key]) if key in values else _NOT_SET for values in by_run.values()]
        if REDACTED in row:  # Another run's value for that key is a secret too.
            row = [text if text in (_NOT_SET, "null") else REDACTED for text in row]
        if len(set(row)) > 1:
            rows[key] = row
        elif REDACTED in key or REDACTED in row[0]:
            hidden.append(shortened(key, 60))
    # Keys that some runs merely lack come last: that usually just means another release or program.
    in_order = sorted(rows, key=lambda key: len(set(rows[key]) - {_NOT_SET}) < 2)
    return Table(title, [*by_run], {key: rows[key] for key in in_order}, hidden)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 10 and 10.0 are one setting.
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _not_compared(names: list[str]) -> str:
    return f"redacted values could not be compared in {first_few(names, 5)}" if names else ""


class _NotShown(Exception):
    """Says why a file gets no diff."""


def _masked(lines: list[str], other: list[str]) -> list[str]:
    """Redact each changed line that starts like a redacted one in `other`: it may be secret too."""
    starts = {line.partition(REDACTED)[0] for line in other if REDACTED in line}
    starts, common, masked = {start for start in starts if start.strip()}, set(other), []
    for line in lines:
        is_new = line not in common and REDACTED not in line
        start = max(filter(line.startswith, starts), key=len, default="") if is_new else ""
        masked.append(start + REDACTED if start else line)
    return masked


def _lines(snapshot: Snapshot, path: str) -> list[str]:
    """A file's lines, without secrets."""
    entry, file = snapshot.record.files.get(path), snapshot.path / path
    if entry is None:
        if path in snapshot.record.skipped:
            raise _NotShown(f"one snapshot left it out ({snapshot.record.skipped[path]})")
        return []
    if "link" in entry:
        return [f"link to {entry['link']}"]
    if path in snapshot.record.allowed:
        raise _NotShown("it was allowed into a snapshot unchecked, and may hold secrets")
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise _NotShown(f"it has more than {_MAX_FILE_BYTES:,} bytes")
        data = file.read_bytes() if file.is_file() else b""
    except (OSError, ValueError):
        raise _NotShown("its copy cannot be read") from None
    # Someone may have put a key back, to run from the copy.
    if hashlib.sha256(data).hexdigest() != entry.get("sha256"):
        raise _NotShown("its copy was changed after the snapshot was taken")
    if b"\0" in data:
        raise _NotShown("it is binary")
    if data.count(b"\n") > _MAX_FILE_LINES:
        raise _NotShown(f"it has more than {_MAX_FILE_LINES:,} lines")
    # An earlier release may have missed a secret that this one finds.
    secrets = find_secrets(data, syntax_of(path, data))
    if any(secret.rule == PRIVATE_KEY for secret in secrets):
        raise _NotShown("it holds a private key")
    text = replace_secrets(data, secrets).decode(errors="backslashreplace").expandtabs(4)
    return re.split(r"\r?\n", re.sub(r"\r?\n\Z", "", text)) if text else []
