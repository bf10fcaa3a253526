"""The report: one Markdown file with the verdict, the machine, the speeds and pytest's output."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scale_bema.files import atomic_write

_PRETEND = (
    "**This was no GPU run.** It used the pretend device, which runs the CUDA branches on a CPU. "
    "It shows nothing about a real card, its times mean nothing, and no speed target is judged."
)


@dataclass
class Step:
    """A file of checks, or a benchmark."""

    name: str
    outcome: str = "not run"
    """Later "running", and then "passed" or "failed"."""
    seconds: float = 0
    note: str = ""
    output: str = ""


@dataclass
class Report:
    path: Path
    pretend: bool
    steps: list[Step]
    facts: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    stopped: str | None = None
    """Why the run ended early."""
    finished: bool = False
    _started: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def finish(self, step: Step, passed: bool) -> None:
        step.outcome = "passed" if passed else "failed"
        print(f"{step.outcome} {step.seconds:5.0f} s  {step.name}  {step.note}", flush=True)
        self.write()

    def write(self) -> None:
        with self._lock, atomic_write(self.path) as path:
            path.write_text("\n\n".join(self._sections()) + "\n", encoding="utf-8")

    @property
    def passed(self) -> bool:
        all_passed = all(step.outcome == "passed" for step in self.steps)
        return all_passed and not self.stopped and not self._missed_targets()

    def verdict(self) -> str:
        counts = Counter(step.outcome for step in self.steps)
        counts["short of target"] = self._missed_targets()
        word = "Unfinished" if not self.finished else "Passed" if self.passed else "Failed"
        where = " on the pretend device" if self.pretend else ""
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return f"{word}{where}: {summary}, in {time.monotonic() - self._started:.0f} s."

    def _missed_targets(self) -> int:
        return 0 if self.pretend else sum(not target["met"] for target in self.targets)

    def _sections(self) -> Iterator[str]:
        yield "# Rehearsal of the GPU validation" if self.pretend else "# GPU validation"
        if self.pretend:
            yield _PRETEND
        yield f"**{self.verdict()}**"
        if self.stopped:
            yield _quoted(self.stopped)
        yield _table(["", "This run"], self.facts.items())
        rows = [(step.name, step.outcome, f"{step.seconds:.0f}", step.note) for step in self.steps]
        yield _table(["Step", "Outcome", "Seconds", "Note"], rows)
        if self.tables:
            yield "## Speed"
        if self.targets:
            yield _table(["", "Target", "Measured", "Outcome"], map(self._judged, self.targets))
        yield from self.tables
        for step in self.steps:
            if step.output:
                yield f"## {step.name}"
                yield _quoted(step.output)

    def _judged(self, target: dict[str, Any]) -> list[str]:
        if self.pretend:
            return [target["name"], target["goal"], "", "not judged"]
        outcome = "met" if target["met"] else "**missed**"
        return [target["name"], target["goal"], target["measured"], outcome]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _quoted(text: str) -> str:
    return f"````text\n{text.strip()}\n````"
