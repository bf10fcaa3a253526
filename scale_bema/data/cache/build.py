"""Fills the cache. Every rank runs the same steps, and file locks share out the work.

Each process tokenises the parts that no other has taken. Then one joins them in order. So it is
always the first bad row that is reported, and a part that a killed process left is made again.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import cache, cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.data.cache import keys
from scale_bema.data.cache.checked_file import CheckedFile, Writer
from scale_bema.data.cache.once import make, read_if_intact, read_or_make, try_lock
from scale_bema.data.cache.processes import cores_of_this_rank, forked
from scale_bema.data.chat import prints_the_date
from scale_bema.data.config import KEY_SETTINGS, DataConfig
from scale_bema.data.examples import Data
from scale_bema.data.loader import PART_ROWS, Loader, Part, Summary, length_limit
from scale_bema.data.sources import open_reader
from scale_bema.data.store import ENTRY, ExampleStore, join
from scale_bema.errors import InputError

VERSION = 1
MAX_WORKERS = 32
"""Among all ranks. Each reads past the others' rows, which soon takes longer than its own share."""
BYTES_PER_WORKER = 1 << 18
"""Less data than this is not worth another process."""


def cache_dir(config: DataConfig) -> str:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "scale_bema")
    return config.cache_dir or os.environ.get("SCALE_BEMA_CACHE_DIR") or str(default)


class Builder:
    def __init__(
        self, kind: type[Loader], config: DataConfig, tokenizer: Any, max_positions: int | None
    ) -> None:
        self._root = root = Path(cache_dir(config), f"tokens-v{VERSION}").expanduser().absolute()
        reader = cache(open_reader)  # The rows must come from the very files that were hashed.
        self._open_loader = partial(kind, config, tokenizer, max_positions, reader=reader)
        try:
            self._readers = {
                role: [reader(role, str(name)) for name in names]
                for role, names in config.sources().items()
            }
        except InputError:
            self._open_loader()  # An earlier source may have an error of its own.
            raise
        if prints_the_date(tokenizer):
            raise ValueError("the chat template may print today's date")
        with suppress(OSError):  # A read-only cache can still be read.
            root.mkdir(parents=True, exist_ok=True)
            with (root / ".gitignore").open("x") as file:
                file.write("*\n")

        limit = length_limit(config, max_positions, notes=[])
        settings = [kind.__name__, limit, *(getattr(config, name) for name in KEY_SETTINGS)]
        method = keys.key_of(keys.software_key(), keys.tokenizer_key(tokenizer), settings)
        self._contents, self._tokens = {}, {}
        for role, readers in self._readers.items():
            self._contents[role] = [keys.content_key(r.files, root) for r in readers]
            key = keys.key_of(method, self._contents[role], [(r.source, r.label) for r in readers])
            self._tokens[role] = root / f"{role}-{key}"
        names = [path.name for path in self._tokens.values()]
        key = keys.key_of(names, config.max_length, config.max_eval_examples)
        self._split = root / f"split-{key}"

    def build(self, say: Callable[[str], None]) -> list[Path]:
        """The file of the split, and then those of the tokens. Only what is missing is made."""
        try:
            if roles := [r for r, path in self._tokens.items() if not read_if_intact(path, bool)]:
                say(f"Tokenising {' and '.join(f'data.{r}' for r in roles)} into {self._root}.")
                self._tokenise(roles)
            read_or_make(self._split, self._write_split, lambda file: file.json("data"))
        except OSError:  # The checkpoints may need the room.
            self._remove_parts()
            raise
        self._remove_parts()
        return [self._split, *self._tokens.values()]

    @cached_property
    def _loader(self) -> Loader:
        return self._open_loader()

    def _tokenise(self, roles: list[str]) -> None:
        size = sum(f.stat().st_size for role in roles for r in self._readers[role] for f in r.files)
        workers = min(cores_of_this_rank(), MAX_WORKERS, size // BYTES_PER_WORKER)
        with ExitStack() as children:
            for _ in range(workers - 1):  # Before a source is opened: they would share its offset.
                children.enter_context(forked(self._work))
            self._work()
            for role in roles:
                read_or_make(self._tokens[role], partial(self._write_tokens, role), bool)

    def _work(self) -> None:
        """Make parts until none is left to take. Errors come up again when the parts are joined."""
        with suppress(InputError, OSError):
            for slot in range(MAX_WORKERS):
                with try_lock(self._parts_folder("train") / f"worker-{slot}") as mine:
                    if mine:
                        for role, readers in self._readers.items():
                            for source in range(len(readers)):
                                self._make_parts(role, source)
                        return

    def _make_parts(self, role: str, source: int) -> None:
        for number in count():
            if self._tokens[role].exists():
                return
            path = self._parts_folder(role) / f"{source}-{number}"
            if make(path, partial(self._write_part, role, source, number)):
                part = read_if_intact(path, lambda file: file.json("part"))
                if part and part["rows"] < PART_ROWS:
                    return

    def _parts_folder(self, role: str) -> Path:
        folder = self._tokens[role].with_suffix(".parts")
        folder.mkdir(exist_ok=True)
        return folder

    def _write_part(self, role: str, source: int, number: int, writer: Writer) -> None:
        part = self._loader.encode(role, source, number)._asdict()
        files = self._readers[role][source].files
        if keys.content_key(files, self._root) != self._contents[role][source]:
            raise OSError("the data changed while it was being read")
        _write_examples(writer, [part.pop("examples")])
        writer.add_json("part", part)

    def _part(self, role: str, source: int, number: int) -> Part:
        write = partial(self._write_part, role, source, number)
        return read_or_make(self._parts_folder(role) / f"{source}-{number}", write, _read_part)

    def _write_tokens(self, role: str, writer: Writer) -> None:
        summary = Summary()
        _write_examples(writer, self._loader.examples(role, self._part, summary))
        writer.add_json("summary", vars(summary))

    def _write_split(self, writer: Writer) -> None:
        files = map(CheckedFile, self._tokens.values())
        data = self._loader.split(
            [(stored_examples(f), Summary(**f.json("summary"))) for f in files]
        )
        values = {field.name: getattr(data, field.name) for field in fields(Data)}
        del values["make_order"]
        for role in ("train", "eval"):
            writer.add(role, values.pop(role).entries[:].tobytes())
        writer.add_json("places", values.pop("places"))
        writer.add_json("data", values)

    def _remove_parts(self) -> None:
        for path in self._tokens.values():
            shutil.rmtree(path.with_suffix(".parts"), ignore_errors=True)


def stored_examples(file: CheckedFile) -> ExampleStore:
    return ExampleStore(file.array("packed", np.uint8), file.array("entries", ENTRY))


def _write_examples(writer: Writer, stores: Iterable[ExampleStore]) -> None:
    entries = join(stores, writer.write)
    writer.add("packed")
    writer.add("entries", entries.tobytes())


def _read_part(file: CheckedFile) -> Part:
    stored = stored_examples(file)
    return Part(ExampleStore(stored.packed[:], stored.entries[:]), **file.json("part"))
