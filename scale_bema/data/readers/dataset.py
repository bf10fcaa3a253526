"""Rows that come as Arrow tables: hub datasets, dataset folders and Parquet files."""

import codecs
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from scale_bema.data.readers.files import (
    ARROW_BATCH_ROWS,
    TEXT_FORMATS,
    check_expansion,
    format_of,
    open_text,
    stamp,
)
from scale_bema.data.rows import Row, date_text, show, show_keys
from scale_bema.errors import InputError
from scale_bema.provenance.manifest import global_rank

# Our name for each option, and `load_dataset`'s.
OPTIONS = {"subset": "name", "split": "split", "revision": "revision"}
DEFAULT_SPLITS = {"train": ("train",), "eval": ("validation", "test")}


class DatasetSplit:
    """One split of a dataset, read by `datasets`. An option looks like `split=test`."""

    def __init__(self, name: str, options: list[str], role: str, encoding: str | None) -> None:
        arguments = _parse_options(name, options)
        loaded = _load(name, arguments, encoding)
        split, self._notes = arguments.get("split"), []
        if isinstance(loaded, dict):
            if split is None:
                usual = [each for each in DEFAULT_SPLITS[role] if each in loaded]
                candidates = list(loaded) if len(loaded) == 1 else usual
                if not candidates:
                    raise InputError(
                        f"{name} has the splits {show_keys(loaded)}. Name one: {name},split=SPLIT."
                    )
                split = candidates[0]
                self._notes.append(f"{name}: no split was given, so {split!r} is read.")
            if split not in loaded:
                raise InputError(f"{name} has no split {show(split)}. It has: {show_keys(loaded)}.")
            loaded = loaded[split]
        self._dataset, self._name = loaded, f"{name}, split {split}" if split else name
        self.files = [Path(file["filename"]) for file in loaded.cache_files]
        """The Arrow files that hold the rows. Each revision of a hub dataset has its own."""
        self.label = [self._name, repr(loaded.features)]

    def rows(self, notes: list[str]) -> Iterator[Row]:
        notes += self._notes
        # Arrow batches, so that images and audio in other columns are not decoded.
        return _arrow_rows(self._dataset.with_format("arrow").iter(ARROW_BATCH_ROWS), self._name)


def _parse_options(name: str, options: list[str]) -> dict[str, str]:
    arguments = {}
    for option in options:
        key, _, value = option.partition("=")
        if key not in OPTIONS or not value.strip():
            raise InputError(
                f"{name}: cannot use the option {show(option)}. "
                "Write it as NAME,subset=SUBSET,split=SPLIT,revision=REVISION; each is optional."
            )
        arguments[OPTIONS[key]] = value.strip()
    return arguments


def _load(name: str, arguments: dict[str, str], encoding: str | None) -> Any:
    import datasets

    folder = Path(name)
    has_splits = (folder / "dataset_dict.json").is_file()
    is_saved = has_splits or (folder / "state.json").is_file()
    if is_saved and set(arguments) - ({"split"} if has_splits else set()):
        allowed = "only split=" if has_splits else "no option"
        raise InputError(f"{name} was written by save_to_disk, and takes {allowed}.")
    hide_bars = global_rank() != 0 and not datasets.are_progress_bars_disabled()
    if hide_bars:
        datasets.disable_progress_bars()
    try:
        if is_saved:
            return datasets.load_from_disk(name, keep_in_memory=False)
        if folder.is_dir():
            arguments = arguments | _folder_arguments(name, arguments.get("name"), encoding)
        return datasets.load_dataset(name, keep_in_memory=False, **arguments)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The library, the hub client and Arrow share no error class.
        what = "the dataset folder" if folder.is_dir() else "a file, a folder or a hub dataset"
        cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
        raise InputError(
            f"Cannot load {name} as {what}: {' '.join(cause.split())} "
            f"A subset and a split are given as {name},subset=SUBSET,split=SPLIT."
        ) from error
    finally:
        if hide_bars:
            datasets.enable_progress_bars()


def _folder_arguments(name: str, subset: str | None, encoding: str | None) -> dict[str, str]:
    """The `encoding` and `cache_dir` for `load_dataset` on a folder, whose files are checked first.

    The default cache of `datasets` is keyed by modification times alone, so it can give stale rows.
    """
    import datasets

    config = datasets.load_dataset_builder(name, subset).config
    paths = map(Path, chain.from_iterable(config.data_files.values()))
    files = [path for path in paths if path.is_file()]
    folder = Path(datasets.config.HF_DATASETS_CACHE, "scale_bema", stamp(files).digest)
    encoding = codecs.lookup(encoding or "utf-8").name
    is_text = hasattr(config, "encoding")
    if not (folder / encoding).exists():  # If it exists, these same files were checked before.
        for file in files:
            if is_text and format_of(file) in TEXT_FORMATS:
                # Decoded here once, because the library's own error names no line.
                with open_text(file, encoding) as text:
                    while text.read(1 << 20):
                        pass
            else:
                check_expansion(file)
    arguments = {"cache_dir": str(folder / encoding)}
    if is_text and encoding != "utf-8":
        arguments["encoding"] = encoding
    elif hasattr(config, "sample_by"):  # The plain-text reader would keep a byte order mark.
        arguments["encoding"] = "utf-8-sig"
    return arguments


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        check_expansion(path)
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(ARROW_BATCH_ROWS, use_threads=False)
            yield from _arrow_rows(batches, str(path))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _arrow_rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        encoded = {field.name: field.type for field in batch.schema if _is_encoded(field.type)}
        for stored in batch.to_pylist():
            number += 1
            decoded = {key: _decode(stored[key], kind) for key, kind in encoded.items()}
            yield Row(f"{name}, row {number}", stored | decoded)


def _is_encoded(kind: Any) -> bool:
    return any(name in str(kind) for name in ("arrow.json", "timestamp[s]", "timestamp[ms]"))


def _decode(value: Any, kind: Any) -> Any:
    """Undo two conversions of `datasets`: uneven objects to JSON text, and text to timestamps."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {field.name: _decode(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode(item, kind.value_type) for item in value]
    if str(kind) == "extension<arrow.json>":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # `datasets` checks only a column's first cells.
            return value
    return date_text(value) if str(kind).startswith("timestamp") else value
