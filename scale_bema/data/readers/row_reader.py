"""Reads the rows of one source: what the user gave for `data.train` or `data.eval`."""

import difflib
import glob
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scale_bema.data.readers.dataset import DatasetSplit, read_parquet
from scale_bema.data.readers.files import (
    CSV,
    ENCODING_ADVICE,
    JSON_LINES,
    TEXT,
    TEXT_FORMATS,
    format_of,
    numbered_lines,
    open_text,
)
from scale_bema.data.readers.json_rows import read_json
from scale_bema.data.readers.tables import HeaderTest, read_csv
from scale_bema.data.rows import Row
from scale_bema.errors import InputError

FORMATS = (*TEXT_FORMATS, ".parquet")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
DATASET_OPTION = re.compile(r",\s*(?=\w+=)")


class RowReader:
    """A file, a glob, a dataset folder or a hub dataset, whose rows can be read more than once.

    `role` is "train" or "eval". It picks a dataset's split if `source` names none.
    """

    def __init__(self, source: str, role: str, encoding: str | None) -> None:
        self.source, self._split, self._encoding = source, None, encoding or "utf-8"
        with explain_memory_error(source), self._explain_read_error():
            self.files = _find_files(source)
            if not self.files:
                name, *options = DATASET_OPTION.split(source)
                self._split = DatasetSplit(_dataset_name(name), options, role, encoding)
                self.files = self._split.files
        self.label = self._split.label if self._split else list(map(str, self.files))
        """For the cache's key: all that the rows depend on, besides the bytes of `files`."""

    def rows(self, is_header: HeaderTest, notes: list[str]) -> Iterator[Row]:
        """Read the rows from the start. Any guess, as of a split or header, is added to `notes`."""
        with self._explain_read_error():
            if self._split:
                yield from self._split.rows(notes)
            else:
                for path in self.files:
                    yield from _read_file(path, self._encoding, is_header, notes)

    @contextmanager
    def _explain_read_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"Cannot read {self.source}: {error}") from error


@contextmanager
def explain_memory_error(source: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{source} does not fit in the memory that this process may use. JSON Lines with short "
            "rows take the least."
        ) from None


def _find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    # Sorted, because each rank must read them in the same order.
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    return [Path(match) for match in matches if Path(match).is_file()]


def _dataset_name(name: str) -> str:
    """`name` as a folder or a hub name. A mistyped file name raises before the hub is asked."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if path.is_file():
        raise InputError(f"{name} is a file. Only a dataset has a subset, split or revision.")
    if path.exists():
        raise InputError(f"{name} is not a regular file. Every rank must be able to read it.")
    if HUB_NAME.fullmatch(name) and format_of(path) not in FORMATS:
        return name
    nearby = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
    close = difflib.get_close_matches(path.name, nearby, n=1)
    hint = f" Did you mean {path.with_name(close[0])}?" if close else ""
    raise InputError(f"There is no file or folder {name} (seen from {Path.cwd()}).{hint}")


def _read_file(path: Path, encoding: str, is_header: HeaderTest, notes: list[str]) -> Iterator[Row]:
    if (suffix := format_of(path)) not in FORMATS:
        raise InputError(
            f"{path}: the name must end in one of {', '.join(FORMATS)}, which tells its format. "
            "Save a spreadsheet as CSV."
        )
    if suffix == ".parquet":
        yield from read_parquet(path)
        return
    with open_text(path, encoding) as file:
        head = file.read(1024)
        file.seek(0)
        if head.startswith("version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if head.count("\0") > len(head) // 10:  # NULs are valid UTF-8, so decoding passes.
            raise InputError(f"{path}, line 1: this is binary, or UTF-16. {ENCODING_ADVICE}")
        if suffix in CSV:
            yield from read_csv(file, str(path), is_header, notes)
        elif suffix in TEXT:
            for number, line in numbered_lines(file, str(path)):
                if line.strip():
                    yield Row(f"{path}, line {number}", {"text": line.rstrip()})
        else:
            yield from read_json(file, str(path), by_line=suffix in JSON_LINES)
