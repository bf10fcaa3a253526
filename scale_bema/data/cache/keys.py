"""Hashes of everything that the tokens depend on. They name the cache's entries."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from scale_bema.data.cache import entries
from scale_bema.data.readers.stamp import stamp

# Those that read rows, render templates or tokenise, if they are installed.
LIBRARIES = (
    *("datasets", "pandas", "pyarrow", "jinja2", "transformers", "tokenizers"),
    *("sentencepiece", "tiktoken", "mistral-common", "sacremoses", "regex", "ftfy"),
)


def key_of(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def software_key() -> str:
    """It takes in this package's own code for data, so that no change to that can be overlooked."""
    code = sorted(Path(__file__).parents[1].rglob("*.py"))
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

    def write(_: Path) -> entries.Facts:
        key = _hash_files(files)
        if stamp(files).digest != before.digest:
            raise OSError("the data changed while it was being read")
        return {"key": key}

    if before.settled:
        try:
            return entries.read_or_make(root / f"stamp-{before.digest}", write)["key"]
        except OSError:
            pass  # A cache that is read-only may still hold these files' tokens.
    return _hash_files(files)


def _hash_files(files: Iterable[Path]) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return key_of(digests)
