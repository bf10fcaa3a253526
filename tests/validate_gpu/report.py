"""The report: one Markdown file, which is rewritten whenever there is news."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from scale_bema.files import atomic_write

BENCHMARKS = "benchmarks"

_PRETEND = (
    "**This was no GPU run.** It used the pretend device, which runs the CUDA branches on a CPU. "
    "It shows nothing about a real card, its times mean nothing, and no speed target is judged."
)


class Result(NamedTuple):
    outcome: str
    """One of "passed", "failed", "running", "not run" and "left out"."""
    seconds: float | None = None
    note: str = ""
    detail: str = ""


@dataclass
class Report:
    path: Path
    pretend: bool
    results: dict[str, dict[str, Result]]
    """By file and by check. A file that has none was not run."""
    facts: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    stopped: str | None = None
    """Why the run ended early."""
    finished: bool = False
    _started: float = field(default_factory=time.monotonic)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def record(self, file: str, name: str, result: Result) -> None:
        with self._lock:
            self.results[file][name] = result
            if result.outcome in ("passed", "failed"):
                print(f"{result.outcome:6} {_time(result):>6} s  {file}  {name}", flush=True)
            self.write()

    def write(self) -> None:
        with self._lock, atomic_write(self.path) as path:
            path.write_text("\n\n".join(self._sections()) + "\n", encoding="utf-8")

    @property
    def passed(self) -> bool:
        outcomes = {result.outcome for _, _, result in self._rows()}
        return outcomes - {"left out"} == {"passed"} and not (self.stopped or self._missed())

    def verdict(self) -> str:
        counts = Counter(result.outcome for _, _, result in self._rows())
        counts["short of target"] = self._missed()
        word = "Unfinished" if not self.finished else "Passed" if self.passed else "Failed"
        where = " on the pretend device" if self.pretend else ""
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return f"{word}{where}: {summary}, in {time.monotonic() - self._started:.0f} s."

    def _missed(self) -> int:
        return 0 if self.pretend else sum(not target["met"] for target in self.targets)

    def _rows(self) -> Iterator[tuple[str, str, Result]]:
        for file, results in self.results.items():
            for name, result in (results or {"all of its checks": Result("not run")}).items():
                yield file, name, result

    def _sections(self) -> Iterator[str]:
        yield "# Rehearsal of the GPU validation" if self.pretend else "# GPU validation"
        if self.pretend:
            yield _PRETEND
        yield f"**{self.verdict()}**"
        if self.stopped:
            yield _quoted(self.stopped)
        yield _table(["", "This run"], self.facts.items())
        if self.tables:
            yield "## Speed"
        if self.targets:
            yield _table(["", "Target", "Measured", "Outcome"], map(self._judged, self.targets))
        yield from self.tables
        yield "## Checks"
        rows = [(f, f"`{name}`", r.outcome, _time(r), r.note) for f, name, r in self._rows()]
        yield _table(["File", "Check", "Outcome", "Seconds", "Note"], rows)
        failures = defaultdict(list)  # one cause often fails many checks
        for file, name, result in self._rows():
            if result.outcome == "failed":
                failures[file, f"{result.note}\n{result.detail}"].append(name)
        for (file, text), names in failures.items():
            yield f"## Failed in {file}"
            yield "\n".join(f"- `{name}`" for name in names)
            yield _quoted(text)

    def _judged(self, target: dict[str, Any]) -> list[str]:
        if self.pretend:
            return [target["name"], target["goal"], "", "not judged"]
        outcome = "met" if target["met"] else "**missed**"
        return [target["name"], target["goal"], target["measured"], outcome]


def _time(result: Result) -> str:
    return "" if result.seconds is None else f"{result.seconds:.1f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _quoted(text: str) -> str:
    return f"````text\n{text.strip()}\n````"
