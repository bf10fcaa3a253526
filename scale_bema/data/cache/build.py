"""Fills the cache with an entry for the tokens of each role, and one for their split."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from scale_bema.data.cache import entries, keys
from scale_bema.data.chat import prints_the_date
from scale_bema.data.config import KEY_SETTINGS, DataConfig
from scale_bema.data.loader import Loader
from scale_bema.data.summary import ARRAYS, Summary, summarise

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
        if entries.read(entry) is None:
            say(f"Tokenising data.{role} into {root}.")
            entries.read_or_make(entry, partial(_write_tokens, loader, method, role, entry))
    settings = config.max_length, config.max_eval_examples, loader.same_sources, loader.earlier
    split = root / f"split-{keys.key_of([entry.name for entry in tokens.values()], settings)}"
    entries.read_or_make(split, partial(_write_split, loader, tokens))
    return tokens | {"split": split}


def _method_key(loader: Loader) -> str:
    """Of all that the tokens depend on, besides the rows."""
    settings = [getattr(loader.config, name) for name in (*KEY_SETTINGS, "encoding")]
    tokenizer = keys.tokenizer_key(loader.tokenizer)
    return keys.key_of(keys.software_key(), tokenizer, settings, vars(loader.limit))


def _tokens_name(loader: Loader, method: str, role: str, root: Path) -> str:
    sources = [(r.source, r.label, keys.content_key(r.files, root)) for r in loader.readers[role]]
    return f"{role}-{keys.key_of(method, sources)}"


def _write_tokens(
    loader: Loader, method: str, role: str, entry: Path, folder: Path
) -> entries.Facts:
    from scale_bema.data.cache.mapping import Mapper  # `datasets` takes a second to import.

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
    fields: entries.Facts = {**arrays, **(entries.read(entry) or {})}
    return Summary(**fields)


def _write_split(loader: Loader, tokens: dict[str, Path], folder: Path) -> entries.Facts:
    split, facts = loader.split({role: _read_summary(entry) for role, entry in tokens.items()})
    split.train.tofile(folder / "train")
    split.eval.tofile(folder / "eval")
    return facts
