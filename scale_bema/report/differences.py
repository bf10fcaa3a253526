"""What differs between runs: their settings, their commits and packages, and their code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scale_bema.provenance.redaction import REDACTED
from scale_bema.report.code_changes import CodeChanges, compare_code, not_compared
from scale_bema.report.origin import read_origin
from scale_bema.text import first_few, shortened, shortened_apart

MAX_PRINTED = 10
"""Rows of a table in the terminal."""

_NOT_SET = "(not set)"


@dataclass(frozen=True)
class Table:
    title: str
    runs: list[str]
    """Those that record such values."""
    rows: dict[str, list[str]]
    """Each run's value, for the keys at which they differ."""
    hidden: list[str]
    """The other keys that have a redacted value, in which the runs may differ."""

    def lines(self) -> list[str]:
        if len(self.runs) < 2:
            return []
        if not self.rows and self.hidden:
            return [f"{self.title}: {not_compared(self.hidden)}. No other value differs."]
        if not self.rows:
            return [f"{self.title}: the same in {first_few(self.runs)}."]
        lines = [f"{self.title} that differ ({' | '.join(shortened_apart(self.runs, 30))}):"]
        for key, values in [*self.rows.items()][:MAX_PRINTED]:
            lines.append(f"  {shortened(key, 60)}: {' | '.join(shortened_apart(values, 30))}")
        rest = len(self.rows) - MAX_PRINTED
        lines += [f"  and {rest:,} more"] * (rest > 0)
        return lines + [f"  {not_compared(self.hidden)}"] * bool(self.hidden)


@dataclass(frozen=True)
class Differences:
    notes: list[str]
    settings: Table
    versions: Table
    code: list[tuple[str, str, CodeChanges]]
    """From which run to which, and what changed."""

    def lines(self) -> list[str]:
        code = [f"Code from {old} to {new}: {each.summary()}." for old, new, each in self.code]
        return [*self.settings.lines(), *self.versions.lines(), *code, *self.notes]


def compare(folders: Mapping[str, Path]) -> Differences:
    """`folders` are the runs by name."""
    origins = {name: read_origin(folder) for name, folder in folders.items()}
    snapshots = {name: origin.snapshot for name, origin in origins.items() if origin.snapshot}
    code, names = [], [*snapshots]
    for name in names[1:]:
        # Against the first run, unless that would repeat the diffs of an earlier one.
        twin = next(n for n in names if snapshots[n].record.files == snapshots[name].record.files)
        base = names[0] if twin == name else twin
        code.append((base, name, compare_code(snapshots[base], snapshots[name])))
    return Differences(
        [f"{name}: {' '.join(origin.notes)}" for name, origin in origins.items() if origin.notes],
        _table("Settings", {name: origin.settings for name, origin in origins.items()}),
        _table("Versions", {name: origin.versions for name, origin in origins.items()}),
        code,
    )


def _table(title: str, by_run: Mapping[str, Mapping[str, Any]]) -> Table:
    by_run = {name: values for name, values in by_run.items() if values}
    rows, hidden = {}, []
    for key in dict.fromkeys(key for values in by_run.values() for key in values):
        row = [_text(values[key]) if key in values else _NOT_SET for values in by_run.values()]
        if REDACTED in row:  # a value in the same place is a secret too
            row = [text if text in (_NOT_SET, "null") else REDACTED for text in row]
        if len(set(row)) > 1:
            rows[key] = row
        elif REDACTED in key or REDACTED in row[0]:
            hidden.append(shortened(key, 60))
    # A key that differs only by its absence mostly tells of another release or program.
    in_order = sorted(rows, key=lambda key: len(set(rows[key]) - {_NOT_SET}) < 2)
    return Table(title, [*by_run], {key: rows[key] for key in in_order}, hidden)


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 10 and 10.0 are one setting
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
