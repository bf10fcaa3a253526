"""The token cache: tokenised data on disk, so that a relaunch reads no row.

The cache is a folder of entries:

    train-KEY/, eval-KEY/   one role's tokens and catalog. KEY hashes all that the tokens depend on
    split-KEY/              the index of the training set and of the held-out set
    order-SIZE-SEED-EPOCH/  one epoch's shuffle
    stamp-KEY/              the hash of some files' bytes, valid while those files are untouched

An entry appears whole, by a rename, and never changes. There is no lock, so no job waits for
another and any file system will do. Two jobs that make the same entry write the same bytes, and
the first to finish wins.
"""

import hashlib
import json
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
from scale_bema.data.chat.template import prints_the_date
from scale_bema.data.child_process import Say, run_in_child
from scale_bema.data.config import KEY_SETTINGS, DataConfig
from scale_bema.data.loader import Data, Heartbeat, Loader
from scale_bema.data.order import Order, shuffle
from scale_bema.data.readers.files import stamp
from scale_bema.data.sources import ANSWER_ENTRY, Catalog, Places, build_catalog
from scale_bema.data.store import INDEX_ENTRY, Examples, byte_ranges, describe
from scale_bema.errors import CheckpointError, DamagedCheckpointError, InputError, ScaleBemaError
from scale_bema.provenance.manifest import global_rank

VERSION = 2
MANIFEST, TOKENS, PLACES = "entry.json", "tokens", "places.json"
# The libraries that read rows, render templates or tokenise. Their versions are part of the key.
LIBRARIES = (
    *("datasets", "pandas", "pyarrow", "jinja2", "transformers", "tokenizers"),
    *("sentencepiece", "tiktoken", "mistral-common", "sacremoses", "regex", "ftfy"),
)
MIN_STORED_ORDER = 2048
"""Fewer examples are shuffled in no time, and may be run for thousands of epochs."""

Metadata = dict[str, Any]
"""The small values of an entry, which its manifest holds as JSON."""


class CacheUnusable(ScaleBemaError):
    """The data can still be read without the cache."""


def cache_dir(config: DataConfig) -> str:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "scale_bema")
    return config.cache_dir or os.environ.get("SCALE_BEMA_CACHE_DIR") or str(default)


def load_cached(
    loader: Loader, heartbeat: Heartbeat = lambda: None, say: Say = lambda text: None
) -> Data:
    """The same as `loader.load_in_memory`, from the cache. Missing entries are made first."""

    def fill(say: Say) -> tuple[dict[str, Path], Path] | Exception:
        try:
            return _fill(loader, say)
        except InputError as error:
            return error
        except Exception as error:  # If the cache is not the cause, the fallback will meet it too.
            return _unusable(error)

    entries = run_in_child(fill, heartbeat, say)
    if isinstance(entries, Exception):
        raise entries
    try:
        return _open(*entries)
    except OSError as error:
        raise _unusable(error) from error


def _unusable(cause: Exception) -> CacheUnusable:
    return CacheUnusable(
        f"The token cache (data.cache_dir) is not used, so each rank tokenises all data: {cause}"
    )


def _fill(loader: Loader, say: Say) -> tuple[dict[str, Path], Path]:
    """Make the entries that are missing. Returns each role's entry, and the split's."""
    config, roles = loader.config, list(loader.readers)
    if prints_the_date(loader.tokenizer):
        raise ValueError("the chat template may print today's date")
    root = Path(cache_dir(config), f"tokens-v{VERSION}").expanduser().absolute()
    with suppress(OSError):  # A read-only cache can still be read.
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".gitignore").open("x") as file:
            file.write("*\n")
    settings = [getattr(config, name) for name in (*KEY_SETTINGS, "encoding")]
    recipe = _key(_software_key(), _tokenizer_key(loader.tokenizer), settings, vars(loader.limit))

    def entry_of(role: str) -> Path:
        sources = [(r.source, r.label, _content_key(r.files, root)) for r in loader.readers[role]]
        return root / f"{role}-{_key(recipe, sources)}"

    def write_tokens(role: str, folder: Path) -> Metadata:
        from scale_bema.data.mapping import Mapper  # `datasets` takes a second to import.

        mapper = Mapper(work=folder.parent)
        catalog = build_catalog(role, loader.encoders[role], mapper.encode)
        if entry_of(role) != entries[role]:
            raise OSError("the data changed while it was being read")
        mapper.write_tokens(folder / TOKENS)
        catalog.index.tofile(folder / "index")
        catalog.answers.tofile(folder / "answers")
        (folder / PLACES).write_text(json.dumps(catalog.places))
        return {"sizes": catalog.sizes, "notes": catalog.notes, "stop_tokens": catalog.stop_tokens}

    def write_split(folder: Path) -> Metadata:
        catalogs = {
            role: Catalog(
                np.fromfile(entry / "index", INDEX_ENTRY),
                np.fromfile(entry / "answers", ANSWER_ENTRY),
                **(_read_entry(entry) or {}),
            )
            for role, entry in entries.items()
        }
        split, fields = loader.split(catalogs)
        split.train.tofile(folder / "train")
        split.eval.tofile(folder / "eval")
        return fields

    entries = {role: entry_of(role) for role in roles}
    for role, entry in entries.items():
        if _read_entry(entry) is None:
            say(f"Tokenising data.{role} into {root}.")
            _read_or_make_entry(entry, partial(write_tokens, role))
    options = config.max_length, config.max_eval_examples, loader.same_sources, loader.earlier
    split = root / f"split-{_key([entry.name for entry in entries.values()], options)}"
    _read_or_make_entry(split, write_split)
    return entries, split


def _open(entries: dict[str, Path], split: Path) -> Data:
    if (fields := _read_entry(split)) is None:
        raise OSError(f"{split} was deleted")
    files = {role: _TokenFile(entry, split) for role, entry in entries.items()}
    train, held_out = (
        Examples(_memory_map(split / role, INDEX_ENTRY), files.get(role, files["train"]).read)
        for role in ("train", "eval")
    )

    def places() -> Places:
        stored = (json.loads((entry / PLACES).read_text()) for entry in entries.values())
        return {note: rows for each in stored for note, rows in each.items()}

    make_order = partial(_StoredOrder, root=split.parent)
    return Data(train, held_out, places=places, make_order=make_order, **fields)


class _TokenFile:
    """One role's tokens. Each example is checked against its hash in the index when it is read."""

    def __init__(self, entry: Path, split: Path) -> None:
        self._entry, self._split = entry, split
        # Not memory-mapped: each example could then add 2 MB of its neighbours to this process.
        self._descriptor = os.open(entry / TOKENS, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size

    def __reduce__(self) -> tuple[type, tuple[Path, Path]]:
        """A copy, such as a spawned data loader's, opens the file for itself."""
        return _TokenFile, (self._entry, self._split)

    def read(self, entries: np.ndarray) -> list[bytes]:
        ranges = byte_ranges(entries)
        if all(0 <= start < start + size <= self._size for start, size in ranges):
            for start, size in ranges:  # The kernel then fetches the whole batch at once.
                os.posix_fadvise(self._descriptor, start, size, os.POSIX_FADV_WILLNEED)
            examples = [os.pread(self._descriptor, size, start) for start, size in ranges]
            expected = entries[["length", "loss_tokens", "digest"]].tolist()
            if all(examples) and list(map(describe, examples)) == expected:
                return examples
        # The damage may be in the tokens or in the index.
        _discard(self._entry)
        _discard(self._split)
        raise InputError(
            f"The token cache's {self._entry} is damaged. The next launch makes it again."
        )


@dataclass(frozen=True)
class _StoredOrder(Order):
    """An order whose shuffles rank 0 stores, so that a relaunch need not sort all examples again.

    Each index is stored beside its bitwise complement, so damage shows in the part that is read.
    """

    root: Path

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        indices, complements = super()._slice(epoch, positions).T
        if (indices == ~complements).all():
            return indices
        _discard(self._entry(epoch))
        return shuffle(self.size, self.seed, epoch)[positions]

    def _shuffle(self, epoch: int) -> np.ndarray:
        def pairs() -> np.ndarray:
            indices = shuffle(self.size, self.seed, epoch).astype("<i8")
            return np.stack([indices, ~indices], axis=1)

        def write(folder: Path) -> Metadata:
            pairs().tofile(folder / "order")
            return {}

        entry = self._entry(epoch)
        with suppress(OSError, CheckpointError):  # A full or read-only cache costs only time.
            if self.size >= MIN_STORED_ORDER and global_rank() == 0:
                _read_or_make_entry(entry, write)
            if _read_entry(entry) is not None:
                return _memory_map(entry / "order", "<i8").reshape(-1, 2)
        return pairs()

    def _entry(self, epoch: int) -> Path:
        return self.root / f"order-{self.size}-{self.seed}-{epoch}"


def _key(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _software_key() -> str:
    """Includes this package's own source, so that no change to it can leave stale tokens in use."""
    code = sorted(Path(__file__).parent.rglob("*.py"))
    versions = [next((d.version for d in metadata.distributions(name=n)), None) for n in LIBRARIES]
    return _key(_hash_files(code), sys.version_info, versions)


def _tokenizer_key(tokenizer: Any) -> str:
    """A hash of what the tokenizer saves: vocabulary, added tokens, settings and chat templates."""
    tokenizer("a")  # A call without options resets the truncation and padding of the last one.
    with tempfile.TemporaryDirectory(prefix="scale_bema-") as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        saved = [path.name for path in files], _hash_files(files)
    return _key(type(tokenizer).__name__, getattr(tokenizer, "split_special_tokens", None), saved)


def _content_key(files: list[Path], root: Path) -> str:
    """A hash of the files' bytes. While they remain untouched, it is looked up in `root`."""
    before = stamp(files)

    def write(_: Path) -> Metadata:
        key = _hash_files(files)
        if stamp(files).digest != before.digest:
            raise OSError("the data changed while it was being read")
        return {"key": key}

    if before.settled:
        with suppress(OSError):  # A read-only cache may still hold these files' tokens.
            return _read_or_make_entry(root / f"stamp-{before.digest}", write)["key"]
    return _hash_files(files)


def _hash_files(files: Iterable[Path]) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _key(digests)


def _read_entry(entry: Path) -> Metadata | None:
    """The entry's metadata, or None. An entry whose files were cut short or purged is deleted."""
    if not entry.exists():
        return None
    with suppress(DamagedCheckpointError, FileNotFoundError):
        manifest, _ = integrity.read_json(entry / MANIFEST)
        if all((entry / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest["facts"]
    _discard(entry)
    return None


def _read_or_make_entry(entry: Path, write: Callable[[Path], Metadata]) -> Metadata:
    """`write` fills a folder. It may keep work in that folder's parent, which outlasts a kill."""
    if (found := _read_entry(entry)) is not None:
        return found
    work = entry.with_name(f"{entry.name}.partial")
    staging = work / uuid.uuid4().hex
    try:
        staging.mkdir(parents=True)
        found = write(staging)
        for file in staging.iterdir():
            atomic.fsync(file)
        sizes = {file.name: file.stat().st_size for file in staging.iterdir()}
        integrity.write_json(staging / MANIFEST, {"facts": found, "sizes": sizes})
        staging.rename(entry)
    except Exception:
        # Another job may have finished first, and deleted the work folder.
        if (found := _read_entry(entry)) is None:
            raise
    finally:
        _discard(work)
    return found


def _discard(folder: Path) -> None:
    """Rename the folder before deleting it, so that no other job finds half of it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f"deleted-{uuid.uuid4().hex}")))


def _memory_map(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r"))
