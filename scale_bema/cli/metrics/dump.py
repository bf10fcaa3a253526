"""Merge the TensorBoard event files under a folder into one value for each tag and step."""

import sys
from pathlib import Path

from scale_bema.cli.flags import Parser
from scale_bema.cli.metrics.tables import print_table
from scale_bema.errors import InputError
from scale_bema.metrics.dump import MergedLogs, merge_logs, write_json, write_tensorboard
from scale_bema.metrics.log_history import TRAINER_STATE
from scale_bema.text import printable

_TAGS_SHOWN = 200


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    _check_output_paths(args.log_dir, args.output_path, args.tensorboard_dir)
    merged = merge_logs(args.log_dir)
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
        write_json(merged.curves, args.output_path)
    if args.tensorboard_dir:
        write_tensorboard(merged.curves, args.tensorboard_dir)
    if not args.output_path:
        _print_curves(merged)
    points = sum(len(curve) for curve in merged.curves.values())
    _report(
        f"{points:,} point(s) of {len(merged.curves):,} tag(s) from {len(merged.files):,} file(s); "
        f"{merged.abandoned:,} abandoned at restarts; {merged.conflicts:,} conflict(s)."
    )
    return 0


def _parser() -> Parser:
    parser = Parser(prog="scale-bema metrics dump", description=__doc__)
    parser.add_argument(
        "log_dir",
        metavar="LOG_DIR",
        type=Path,
        help="searched recursively; or one event file, or a Trainer's trainer_state.json",
    )
    parser.add_argument(
        "--output_path",
        metavar="FILE",
        type=Path,
        help='write {"tag": {"step": value}} here; without it, print a summary of each tag',
    )
    parser.add_argument(
        "--tensorboard_dir",
        metavar="DIR",
        type=Path,
        help="write the merged curves as a new TensorBoard folder",
    )
    parser.add_argument(
        "--error-on-conflicts",
        action="store_true",
        help="exit with 1 and write nothing if a tag has different values for one step",
    )
    parser.add_argument(
        "--require-tag-prefix",
        metavar="PREFIX",
        help="exit with 1 and write nothing unless a tag of any kind, such as an image's, has it",
    )
    return parser


def _check_output_paths(log_dir: Path, output: Path | None, folder: Path | None) -> None:
    is_log = output and ("tfevents" in output.name or output.name == TRAINER_STATE)
    if output and (is_log or output.resolve() == log_dir.resolve()):
        raise InputError(f"{output} names the logs. Write the JSON to another file.")
    # It could replace a run's metrics.jsonl, and `check` reads such a name line by line.
    if output and output.suffix.lower() == ".jsonl":
        raise InputError(f"{output} is a name for JSON Lines. A dump is JSON: end it in .json.")
    if folder and folder.resolve().is_relative_to(log_dir.resolve()):
        raise InputError(f"{folder} is inside {log_dir}, where the next dump would read it again.")
    if folder and any(folder.glob("*tfevents*")):
        raise InputError(f"{folder} already holds event files. Name a new folder.")


def _print_curves(merged: MergedLogs) -> None:
    rows = []
    for tag, curve in list(merged.curves.items())[:_TAGS_SHOWN]:
        steps, values = curve["step"], curve["value"]
        numbers = (f"{value:.6g}" for value in (values.min(), values.max(), values[-1]))
        rows.append((tag, f"{len(steps):,}", f"{steps[0]}-{steps[-1]}", *numbers))
    print_table(("Tag", "Points", "Steps", "Min", "Max", "Last"), rows)
    if len(merged.curves) > _TAGS_SHOWN:
        print(f"and {len(merged.curves) - _TAGS_SHOWN:,} more tags")


def _report(line: str) -> None:
    print(printable(line), file=sys.stderr)
