"""Freeze a copy of the project's code, and print only its path, or run a command from it."""

import os
import signal
from pathlib import Path
from typing import NoReturn

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.provenance import SnapshotConfig
from scale_bema.provenance.listing import find_project
from scale_bema.provenance.manifest import describe_launch
from scale_bema.provenance.snapshot import FOLDER_VARIABLE, create_snapshot

DEFAULT_FOLDER = "code_snapshots"
_SIZE_CAPS = {"max_file_mb": "one file", "max_total_mb": "all files together"}


def main(argv: list[str]) -> int:
    end = argv.index("--") if "--" in argv else len(argv)
    args, command = _parser().parse_args(argv[:end]), argv[end + 1 :]
    caps = {name: getattr(args, name) for name in _SIZE_CAPS}
    config = SnapshotConfig(dir=args.dir, include=args.include, allow=args.allow, **caps)
    # Unlike in training, a failed snapshot is fatal: a job must not be queued on an empty path.
    try:
        project = find_project(args.source)
        default_dir = (Path.cwd() if project.kind == "package" else project.root) / DEFAULT_FOLDER
        if args.reuse and project.kind == "snapshot" and project.root.name == args.name:
            default_dir = project.root.parent  # A job that resubmits itself runs in its snapshot.
        launch = describe_launch(["scale-bema", "snapshot", *argv])
        snapshot = create_snapshot(
            args.source,
            default_dir,
            config,
            launch,
            label=args.name,
            reuse=args.reuse,
            unaltered=bool(command),
            exclude=args.exclude,
        )
    except OSError as error:
        raise InputError(f"No snapshot was taken: {error}") from None
    if command:
        _run(command, snapshot.path)
    print(snapshot.path)
    return 0


def _run(command: list[str], snapshot: Path) -> NoReturn:
    """Replace this process by the job, so that it gets a scheduler's signals directly."""
    # The snapshot must come before an editable install, which imports from the working tree.
    roots = [snapshot, *filter(Path.is_dir, [snapshot / "src"]), os.environ.get("PYTHONPATH")]
    imports = os.pathsep.join(str(root) for root in roots if root)
    os.chdir(snapshot)
    # Python ignores these two, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": imports, "PWD": str(snapshot)})
    except OSError as error:
        raise InputError(
            f"{command[0]!r} cannot be run from {snapshot}: {error.strerror}"
        ) from None


def _parser() -> Parser:
    parser = Parser(
        prog="scale-bema snapshot",
        usage="%(prog)s NAME [options] [-- COMMAND ...]",
        description=__doc__,
    )
    parser.add_argument("name", metavar="NAME", help="starts the folder's name; a hash ends it")
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="name the folder just NAME, and keep using it when the project changes",
    )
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
        "--allow",
        metavar="PATH",
        action="append",
        default=[],
        help="copy this as it is, relative to the project's root; may be repeated",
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
