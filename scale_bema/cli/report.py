"""`scale-bema report`: runs' losses as a PNG and an HTML page, their verdicts and differences."""

import os
from pathlib import Path

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.report.summary import read_run
from scale_bema.text import printable

MAX_RUNS = 32


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="scale-bema report",
        description="Write report.png and report.html, and print each run's verdict. Several runs "
        "share each plot, and their settings and code are compared.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's output folder")
    parser.add_argument(
        "--output_dir",
        metavar="DIR",
        type=Path,
        help="by default the run's folder, or the current one for several runs",
    )
    args = parser.parse_args(argv)
    folders = list({os.path.realpath(folder): folder for folder in args.runs}.values())
    if len(folders) > MAX_RUNS:
        raise InputError(f"A report holds at most {MAX_RUNS} runs, not {len(folders)}.")
    named = _by_name(folders)
    runs = [read_run(folder, name) for name, folder in named.items()]

    # Imported after reading, so that help and mistakes do not wait for matplotlib.
    from scale_bema.report.differences import compare
    from scale_bema.report.page import write_report

    target = args.output_dir or (folders[0] if len(folders) == 1 else Path())
    png, html = target / "report.png", target / "report.html"
    differences = compare(named) if len(runs) > 1 else None
    write_report(png, html, runs, differences)
    for run in runs:
        print(*map(printable, [f"{run.name}: {run.status}", *run.lines]), sep="\n")
    if differences:
        print(*map(printable, differences.lines()), sep="\n")
    print(printable(f"Wrote {png} and {html}"))
    return 0


def _by_name(folders: list[Path]) -> dict[str, Path]:
    """A run's name is the shortest end of its path that no other run's path has."""
    paths, named = [folder.resolve().parts for folder in folders], {}
    for folder, parts in zip(folders, paths, strict=True):
        length = 1
        while sum(other[-length:] == parts[-length:] for other in paths) > 1:
            length += 1
        named[str(Path(*parts[-length:]))] = folder
    return named
