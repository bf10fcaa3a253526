"""Freeze a copy of the project's code, and print only its path."""

from pathlib import Path

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.provenance import SnapshotConfig
from scale_bema.provenance.launch import describe_launch
from scale_bema.provenance.project import find_project
from scale_bema.provenance.snapshot import FOLDER_VARIABLE, create_snapshot

DEFAULT_FOLDER = "code_snapshots"
_SIZE_CAPS = {"max_file_mb": "one file", "max_total_mb": "all files together"}


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    caps = {name: getattr(args, name) for name in _SIZE_CAPS}
    config = SnapshotConfig(dir=args.dir, include=args.include, **caps)
    # Unlike a launch, this stops at a failure: a job must not be queued on an empty path.
    try:
        project = find_project(args.source)
        default_dir = (Path.cwd() if project.kind == "package" else project.root) / DEFAULT_FOLDER
        launch = describe_launch(["scale-bema", "snapshot", *argv])
        snapshot = create_snapshot(
            args.source, default_dir, config, launch, label=args.name, exclude=args.exclude
        )
    except OSError as error:
        raise InputError(f"No snapshot was taken: {error}") from None
    print(snapshot.path)
    return 0


def _parser() -> Parser:
    parser = Parser(prog="scale-bema snapshot", description=__doc__)
    parser.add_argument("name", metavar="NAME", help="starts the folder's name; a hash ends it")
    parser.add_argument(
        "--source",
        metavar="PATH",
        type=Path,
        default=Path(),
        help="any file or folder of the project (default: the current folder)",
    )
    parser.add_argument(
        "--dir",
        help=f"where it goes (default: ${FOLDER_VARIABLE}, or the project's {DEFAULT_FOLDER}/)",
    )
    parser.add_argument(
        "--include",
        metavar="PATH",
        action="append",
        default=[],
        help="copy only this, relative to the project's root; may be repeated",
    )
    parser.add_argument(
        "--exclude",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help="leave this out, relative to the current folder; may be repeated",
    )
    for name, what in _SIZE_CAPS.items():
        parser.add_argument(
            f"--{name}",
            metavar="MB",
            type=float,
            default=getattr(SnapshotConfig, name),
            help=f"size cap for {what} (default: %(default)g)",
        )
    return parser
