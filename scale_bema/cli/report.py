"""`scale-bema report`: runs' losses as a PNG and an HTML page, and their verdicts."""

import os
from pathlib import Path

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.report.run import read_run
from scale_bema.text import printable

MAX_RUNS = 32


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="scale-bema report",
        description="Write report.png and report.html, and print each run's verdict.",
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
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = [read_run(path, path.resolve().name if distinct else str(path)) for path in folders]

    # After reading, so that help and mistakes do not wait for matplotlib.
    from scale_bema.report import page, picture

    target = args.output_dir or (folders[0] if len(folders) == 1 else Path())
    png, html = target / "report.png", target / "report.html"
    sections = [picture.section(run) for run in runs]
    contents = {png: picture.png(picture.sheet(sections)), html: page.page(sections).encode()}
    _write(contents, picture.MAKER.encode())
    for run in runs:
        print(*map(printable, [f"{run.name}: {run.status}", *run.lines]), sep="\n")
    print(printable(f"Wrote {png} and {html}"))
    return 0


def _write(contents: dict[Path, bytes], mark: bytes) -> None:
    try:
        for path in filter(Path.exists, contents):
            with path.open("rb") as file:
                if mark not in file.read(256):
                    raise InputError(f"{path} is not an earlier report. Choose an --output_dir.")
        for path, content in contents.items():
            with atomic_write(path) as partial:
                partial.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another --output_dir."
        ) from None
