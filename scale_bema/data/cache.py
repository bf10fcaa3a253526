"""A run's data, memory-mapped from the cache."""

import hashlib
import json
import mmap
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.checkpoint import atomic, integrity
from scale_bema.data.chat import prints_the_date
from scale_bema.data.child_process import Say, in_a_child
from scale_bema.data.config import KEY_SETTINGS, DataConfig
from scale_bema.data.examples import Data, Heartbeat, Loader
from scale_bema.data.order import Order, shuffle
from scale_bema.data.readers.files import stamp
from scale_bema.data.sources import ARRAYS, Places, Summary, summarise
from scale_bema.data.store import ENTRY, Examples, describe
from scale_bema.errors import CheckpointError, DamagedCheckpointError, InputError, ScaleBemaError
from scale_bema.provenance.manifest import global_rank

# JOINED data.cache.entries:
# The folders that the cache consists of. Each appears whole, by a rename, and never changes.
#
# There is no lock, so no job waits for another and any file system will do. Two jobs that make the
# same entry at once write the same bytes, and the first to finish wins.

Facts = dict[str, Any]
MANIFEST = "entry.json"


def read(entry: Path) -> Facts | None:
    """What its writer returned, or None. An entry whose files were cut or purged is deleted."""
    if not entry.exists():
        return None
    with suppress(DamagedCheckpointError, FileNotFoundError):
        manifest, _ = integrity.read(entry / MANIFEST)
        if all((entry / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest["facts"]
    discard(entry)
    return None


def read_or_make(entry: Path, write: Callable[[Path], Facts]) -> Facts:
    """`write` fills a folder. It may keep work in that folder's parent, which outlasts a kill."""
    if (facts := read(entry)) is not None:
        return facts
    work = entry.with_name(f"{entry.name}.partial")
    staging = work / uuid.uuid4().hex
    try:
        staging.mkdir(parents=True)
        facts = write(staging)
        for file in staging.iterdir():
            atomic.fsync(file)
        sizes = {file.name: file.stat().st_size for file in staging.iterdir()}
        integrity.write(staging / MANIFEST, {"facts": facts, "sizes": sizes})
        staging.rename(entry)
    except Exception:
        # Another job may have finished first, and deleted the work.
        if (facts := read(entry)) is None:
            raise
    finally:
        discard(work)
    return facts


def mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r"))


def discard(folder: Path) -> None:
    """By a rename first, so that no other job finds half of it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f"deleted-{uuid.uuid4().hex}")))


# JOINED data.cache.keys:
# Hashes of everything that the tokens depend on. They name the cache's entries.

# Those that read rows, render templates or tokenise, if they are installed.
LIBRARIES = (
    *("datasets", "pandas", "pyarrow", "jinja2", "transformers", "tokenizers"),
    *("sentencepiece", "tiktoken", "mistral-common", "sacremoses", "regex", "ftfy"),
)


def key_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def software_key() -> str:
    """It takes in this package's own code for data, so that no change to that can be overlooked."""
    code = sorted(Path(__file__).parent.rglob("*.py"))
    versions = [next((d.version for d in metadata.distributions(name=n)), None) for n in LIBRARIES]
    return key_of(_hash_files(code), sys.version_info, versions)


def tokenizer_key(tokenizer: Any) -> str:
    """From what it saves: its vocabulary, added tokens, settings and chat templates."""
    tokenizer("a")  # A call without options resets the truncation and padding of the last one.
    with tempfile.TemporaryDirectory(prefix="scale_bema-") as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        saved = [path.name for path in files], _hash_files(files)
    return key_of(type(tokenizer).__name__, getattr(tokenizer, "split_special_tokens", None), saved)


def content_key(files: list[Path], root: Path) -> str:
    """A hash of the files' bytes, which is looked up in `root` while they remain untouched."""
    before = stamp(files)

    def write(_: Path) -> Facts:
        key = _hash_files(files)
        if stamp(files).digest != before.digest:
            raise OSError("the data changed while it was being read")
        return {"key": key}

    if before.settled:
        try:
            return read_or_make(root / f"stamp-{before.digest}", write)["key"]
        except OSError:
            pass  # A cache that is read-only may still hold these files' tokens.
    return _hash_files(files)


def _hash_files(files: Iterable[Path]) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return key_of(digests)


# JOINED data.cache.order:
# The data order, with each epoch's shuffle stored, so that a relaunch need not sort it again.

MIN_STORED = 2048
"""Fewer examples are sorted in no time, and may be run for thousands of epochs."""


@dataclass(frozen=True)
class StoredOrder(Order):
    """Each index is stored beside its complement, by which damage shows."""

    root: Path

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        indices, complements = super()._slice(epoch, positions).T
        if (indices == ~complements).all():
            return indices
        discard(self._entry(epoch))
        return shuffle(self.size, self.seed, epoch)[positions]

    def _shuffle(self, epoch: int) -> np.ndarray:
        def pairs() -> np.ndarray:
            indices = shuffle(self.size, self.seed, epoch).astype("<i8")
            return np.stack([indices, ~indices], axis=1)

        def write(folder: Path) -> Facts:
            pairs().tofile(folder / "order")
            return {}

        entry = self._entry(epoch)
        with suppress(OSError, CheckpointError):  # A cache that cannot take it costs only time.
            if self.size >= MIN_STORED and global_rank() == 0:
                read_or_make(entry, write)
            if read(entry) is not None:
                return mapped(entry / "order", "<i8").reshape(-1, 2)
        return pairs()

    def _entry(self, epoch: int) -> Path:
        return self.root / f"order-{self.size}-{self.seed}-{epoch}"


# JOINED data.cache.build:
# Fills the cache with an entry for the tokens of each role, and one for their split.

VERSION = 2
TOKENS, PLACES = "tokens.arrow", "places.json"


def cache_dir(config: DataConfig) -> str:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "scale_bema")
    return config.cache_dir or os.environ.get("SCALE_BEMA_CACHE_DIR") or str(default)


def build(loader: Loader, say: Callable[[str], None]) -> dict[str, Path]:
    """The entries "train", "split" and perhaps "eval". Only what is missing is made."""
    config, roles = loader.config, list(loader.readers)
    if prints_the_date(loader.tokenizer):
        raise ValueError("the chat template may print today's date")
    root = Path(cache_dir(config), f"tokens-v{VERSION}").expanduser().absolute()
    with suppress(OSError):  # A read-only cache can still be read.
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".gitignore").open("x") as file:
            file.write("*\n")

    method = _method_key(loader)
    tokens = {role: root / _tokens_name(loader, method, role, root) for role in roles}
    for role, entry in tokens.items():
        if read(entry) is None:
            say(f"Tokenising data.{role} into {root}.")
            read_or_make(entry, partial(_write_tokens, loader, method, role, entry))
    settings = config.max_length, config.max_eval_examples, loader.same_sources, loader.earlier
    split = root / f"split-{key_of([entry.name for entry in tokens.values()], settings)}"
    read_or_make(split, partial(_write_split, loader, tokens))
    return tokens | {"split": split}


def _method_key(loader: Loader) -> str:
    """Of all that the tokens depend on, besides the rows."""
    settings = [getattr(loader.config, name) for name in (*KEY_SETTINGS, "encoding")]
    tokenizer = tokenizer_key(loader.tokenizer)
    return key_of(software_key(), tokenizer, settings, vars(loader.limit))


def _tokens_name(loader: Loader, method: str, role: str, root: Path) -> str:
    sources = [(r.source, r.label, content_key(r.files, root)) for r in loader.readers[role]]
    return f"{role}-{key_of(method, sources)}"


def _write_tokens(loader: Loader, method: str, role: str, entry: Path, folder: Path) -> Facts:
    from scale_bema.data.mapping import Mapper  # `datasets` takes a second to import.

    mapper = Mapper(work=folder.parent)
    summary, places = summarise(role, loader.sources[role], mapper.encode, loader.limit.tokens)
    if _tokens_name(loader, method, role, entry.parent) != entry.name:
        raise OSError("the data changed while it was being read")
    mapper.join(folder / TOKENS)
    (folder / PLACES).write_text(json.dumps(places))
    for name in ARRAYS:
        getattr(summary, name).tofile(folder / name)
    return {"sizes": summary.sizes, "notes": summary.notes, "stop_tokens": summary.stop_tokens}


def _read_summary(entry: Path) -> Summary:
    arrays = {name: np.fromfile(entry / name, dtype) for name, dtype in ARRAYS.items()}
    fields: Facts = {**arrays, **(read(entry) or {})}
    return Summary(**fields)


def _write_split(loader: Loader, tokens: dict[str, Path], folder: Path) -> Facts:
    split, facts = loader.split({role: _read_summary(entry) for role, entry in tokens.items()})
    split.train.tofile(folder / "train")
    split.eval.tofile(folder / "eval")
    return facts


# JOINED data.cache.load:
# A run's data, memory-mapped from the cache.


class CacheUnusable(ScaleBemaError):
    """The data can still be read without the cache."""


def load_cached(
    loader: Loader, heartbeat: Heartbeat = lambda: None, say: Say = lambda text: None
) -> Data:
    """What `loader.load_in_memory` gives. The cache is filled first, if need be."""
    built = in_a_child(partial(_build_or_fail, loader), heartbeat, say)
    if isinstance(built, Exception):
        raise built
    try:
        return _open(built.pop("split"), built)
    except OSError as error:
        raise _unusable(error) from error


def _build_or_fail(loader: Loader, say: Say) -> dict[str, Path] | Exception:
    try:
        return build(loader, say)
    except InputError as error:
        return error
    except Exception as error:  # If it is not the cache's doing, it will come up again.
        return _unusable(error)


def _unusable(cause: Exception) -> CacheUnusable:
    return CacheUnusable(
        f"The token cache (data.cache_dir) is not used, so each rank tokenises all data: {cause}"
    )


def _open(split: Path, tokens: dict[str, Path]) -> Data:
    if (facts := read(split)) is None:
        raise OSError(f"{split} was deleted")
    files = {role: TokenFile(entry, split) for role, entry in tokens.items()}
    train, held_out = (
        Examples(mapped(split / role, ENTRY), files.get(role, files["train"]).read)
        for role in ("train", "eval")
    )
    order = partial(StoredOrder, root=split.parent)
    return Data(
        train, held_out, places=partial(_places, tokens.values()), make_order=order, **facts
    )


def _places(tokens: Iterable[Path]) -> Places:
    stored = (json.loads((entry / PLACES).read_text()) for entry in tokens)
    return {note: rows for places in stored for note, rows in places.items()}


class TokenFile:
    """The Arrow file of one role's examples. Each is checked against the index when it is read."""

    def __init__(self, entry: Path, split: Path) -> None:
        import pyarrow.ipc  # `datasets` would add 60 MB to every rank.

        self._entries = entry, split
        self._descriptor = os.open(entry / TOKENS, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._buffer = pyarrow.py_buffer(self._map)
        try:
            self._column = pyarrow.ipc.open_stream(self._buffer).read_all()["packed"]
        except (pyarrow.ArrowException, OSError, KeyError):
            raise self._damaged() from None

    def read(self, index: np.ndarray) -> list[bytes]:
        spans = [self._span(number) for number in index["number"].tolist()]
        for start, end in spans:  # The kernel then fetches all at once.
            page = start - start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_WILLNEED, page, end - page)
        # Read through the map, each example could add 2 MB of its neighbours to this process.
        examples = [os.pread(self._descriptor, end - start, start) for start, end in spans]
        if list(map(describe, examples)) != index[["length", "loss_tokens", "digest"]].tolist():
            raise self._damaged()
        return examples

    def _span(self, number: int) -> tuple[int, int]:
        """Where in the file an example starts and ends."""
        if 0 <= number < len(self._column):
            cell = self._column.slice(number, 1).chunk(0)
            _, offsets, values = cell.buffers()
            start, end = np.frombuffer(offsets, np.int64, 2, 8 * cell.offset).tolist()
            if 0 <= start < end <= values.size:
                position = values.address - self._buffer.address
                return position + start, position + end
        raise self._damaged()

    def _damaged(self) -> InputError:
        for entry in self._entries:
            discard(entry)
        return InputError(
            f"The token cache's {self._entries[0]} is damaged. The next launch makes it again."
        )
