"""`scale-bema metrics`: lists a run's attempts, checks its metrics, and merges TensorBoard logs."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.metrics import checks, read_attempts
from scale_bema.metrics.log_history import TRAINER_STATE
from scale_bema.text import printable

_TAGS_SHOWN = 200
_EXIT_CODES = {"PASS": 0, "FAIL": 1, "ERROR": 2}
_STYLES = {"PASS": "green", "FAIL": "bold red", "ERROR": "bold yellow"}
_CHECK_EXAMPLES = """\
examples:
  'data["train/loss"]["20"] < 0.9'
  '"20" in data["eval/loss"]'
  'max(data["train/grad_norm"]) < 100'
  'mean(data["train/loss"], -10, 0, ignore_top_p=0.1) < 0.5'    the last ten steps
  'median(data["train/loss"], 1, 11) > 1'                       steps 1 to 10
  'ratio_above(data["train/grad_norm"], 5) < 0.02'
"""


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    return {"attempts": _attempts, "check": _check, "dump": _dump}[args.action](args)


def _parser() -> Parser:
    parser = Parser(prog="scale-bema metrics")
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    add = actions.add_parser(
        "attempts",
        help="show a run's launches, and which snapshot made which steps",
        description=_attempts.__doc__,
    ).add_argument
    add("folder", metavar="RUN", type=Path, help="the run's output folder")
    add("--json", action="store_true", help="print all that is recorded, as JSON")

    add = actions.add_parser(
        "check",
        help="test expressions on a dump, to gate a nightly run",
        description=_check.__doc__,
        epilog=_CHECK_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument
    add(
        "file",
        metavar="FILE",
        type=Path,
        help="a dump, a run's metrics.jsonl, or a Trainer's trainer_state.json",
    )
    add("checks", metavar="EXPR", nargs="+", help="a condition on `data`")

    add = actions.add_parser(
        "dump", help="merge TensorBoard event files into one JSON file", description=_dump.__doc__
    ).add_argument
    add(
        "log_dir",
        metavar="LOG_DIR",
        type=Path,
        help="searched recursively; or one event file, metrics.jsonl or trainer_state.json",
    )
    add(
        "--output_path",
        metavar="FILE",
        type=Path,
        help='write {"tag": {"step": value}} here; without it, print a summary of each tag',
    )
    add(
        "--tensorboard_dir",
        metavar="DIR",
        type=Path,
        help="write the merged curves as a new TensorBoard folder",
    )
    add(
        "--error-on-conflicts",
        action="store_true",
        help="exit with 1 and write nothing if a tag has different values for one step",
    )
    add(
        "--require-tag-prefix",
        metavar="PREFIX",
        help="exit with 1 and write nothing unless some tag, even an image's, starts with it",
    )
    return parser


def _attempts(args: argparse.Namespace) -> int:
    """Show a run's launches, and which snapshot made which steps."""
    records, rows = [], []
    for attempt in read_attempts(args.folder):
        steps = {"first": attempt.steps[0], "last": attempt.steps[-1]} if attempt.steps else None
        records.append(dataclasses.asdict(attempt) | {"steps": steps})
        rows.append(
            (
                str(attempt.number),
                attempt.time[:19].replace("T", " "),
                str(attempt.resume_step or "-"),
                f"{steps['first']}-{steps['last']}" if steps else "none",
                attempt.snapshot or "-",
                (attempt.commit or "-")[:12],
            )
        )
    if args.json:
        print(json.dumps(records, indent=2))
    else:
        titles = ("Attempt", "Started (UTC)", "Resumed at", "Steps", "Snapshot", "Commit")
        _print_table(titles, rows)
    return 0


def _check(args: argparse.Namespace) -> int:
    """Test expressions on a dump. Exits with 0 if all pass, 1 if one fails, and 2 for a mistake."""
    data = checks.read_data(args.file)
    results = [checks.run_check(expression, data) for expression in args.checks]
    rows = []
    for result in results:
        status = Text(result.status, style=_STYLES[result.status])
        # Nine digits tell any two fp32 values apart, so a near miss does not look like a tie.
        values = ", ".join(f"{value:.9g}" for value in result.values)
        rows.append((status, result.expression[: checks.MAX_LENGTH], values, result.reason))
    _print_table(("Status", "Check", "Value", "Reason"), rows)
    print(f"{sum(result.status == 'PASS' for result in results)} of {len(results)} passed.")
    return max(_EXIT_CODES[result.status] for result in results)


def _dump(args: argparse.Namespace) -> int:
    """Merge the TensorBoard event files under a folder into one value for each tag and step."""
    from scale_bema.metrics import dump  # The other actions need not wait for protobuf.

    _check_output_paths(args.log_dir, args.output_path, args.tensorboard_dir)
    merged = dump.merge_logs(args.log_dir)
    for warning in merged.warnings:
        _report(f"warning: {warning}")
    prefix = args.require_tag_prefix
    if prefix is not None and not any(tag.startswith(prefix) for tag in merged.tags):
        _report(f"error: no tag under {args.log_dir} starts with {prefix!r}; nothing was written.")
        return 1
    if merged.conflicts:
        level = "error" if args.error_on_conflicts else "warning"
        result = "nothing was written" if args.error_on_conflicts else "the later value is kept"
        _report(f"{level}: {merged.conflicts:,} conflict(s); {result}. Among them:")
        for example in merged.examples:
            _report(f"  {example}")
        if args.error_on_conflicts:
            return 1

    if args.output_path:
        dump.write_json(merged.curves, args.output_path)
    if args.tensorboard_dir:
        dump.write_tensorboard(merged.curves, args.tensorboard_dir)
    if not args.output_path:
        rows = []
        for tag, curve in list(merged.curves.items())[:_TAGS_SHOWN]:
            steps, values = curve["step"], curve["value"]
            numbers = (f"{value:.6g}" for value in (values.min(), values.max(), values[-1]))
            rows.append((tag, f"{len(steps):,}", f"{steps[0]}-{steps[-1]}", *numbers))
        _print_table(("Tag", "Points", "Steps", "Min", "Max", "Last"), rows)
        if len(merged.curves) > _TAGS_SHOWN:
            print(f"and {len(merged.curves) - _TAGS_SHOWN:,} more tags")
    points = sum(len(curve) for curve in merged.curves.values())
    _report(
        f"{points:,} point(s) of {len(merged.curves):,} tag(s) from {len(merged.files):,} file(s); "
        f"{merged.abandoned:,} abandoned at restarts; {merged.conflicts:,} conflict(s)."
    )
    return 0


def _check_output_paths(log_dir: Path, output: Path | None, folder: Path | None) -> None:
    is_log = output and ("tfevents" in output.name or output.name == TRAINER_STATE)
    if output and (is_log or output.resolve() == log_dir.resolve()):
        raise InputError(f"{output} names the logs. Write the JSON to another file.")
    # A dump could overwrite a run's metrics.jsonl, and `check` would read it line by line.
    if output and output.suffix.lower() == ".jsonl":
        raise InputError(f"{output} is a name for JSON Lines. A dump is JSON: end it in .json.")
    if folder and folder.resolve().is_relative_to(log_dir.resolve()):
        raise InputError(f"{folder} is inside {log_dir}, where the next dump would read it again.")
    if folder and any(folder.glob("*tfevents*")):
        raise InputError(f"{folder} already holds event files. Name a new folder.")


def _report(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    columns = (Column(title, overflow="fold") for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        # As plain strings, `data["x"]` and a tag like `[red]` would be read as markup.
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    # In a log file each row stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
