"""Show a run's launches, and which snapshot made which steps."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from scale_bema.cli.flags import Parser
from scale_bema.cli.metrics.tables import print_table
from scale_bema.metrics import Attempt, read_attempts


def main(argv: list[str]) -> int:
    parser = Parser(prog="scale-bema metrics attempts", description=__doc__)
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run's output folder")
    parser.add_argument("--json", action="store_true", help="print all that is recorded, as JSON")
    args = parser.parse_args(argv)

    attempts = read_attempts(args.folder)
    if args.json:
        print(json.dumps([_record(attempt) for attempt in attempts], indent=2))
    else:
        titles = ("Attempt", "Started (UTC)", "Resumed at", "Steps", "Snapshot", "Commit")
        print_table(titles, map(_row, attempts))
    return 0


def _row(attempt: Attempt) -> tuple[str, ...]:
    return (
        str(attempt.number),
        attempt.time[:19].replace("T", " "),
        str(attempt.resume_step or "-"),
        f"{attempt.steps[0]}-{attempt.steps[-1]}" if attempt.steps else "none",
        attempt.snapshot or "-",
        (attempt.commit or "-")[:12],
    )


def _record(attempt: Attempt) -> dict[str, Any]:
    steps = {"first": attempt.steps[0], "last": attempt.steps[-1]} if attempt.steps else None
    return {**dataclasses.asdict(attempt), "steps": steps}
