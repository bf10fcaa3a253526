"""Reads the listed files and redacts their secrets.

Each file is read once, so the bytes that are scanned and hashed are the bytes that are written.
"""

import codecs
import os
import stat
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from scale_bema.provenance.listing import Listing
from scale_bema.provenance.manifest import SECRET, Secret
from scale_bema.provenance.rules import (
    MB,
    OVER_FILE_CAP,
    OVER_TOTAL_CAP,
    SnapshotConfig,
    is_code,
    is_private_env,
    syntax_of,
)
from scale_bema.provenance.secrets import PRIVATE_KEY, find_secrets_in_all, replace_secrets
from scale_bema.provenance.store import File, read_file


def read_files(listing: Listing, config: SnapshotConfig) -> dict[str, File]:
    """The files that are within the size caps. The others are added to `listing.skipped`."""
    root = listing.rules.root
    regular, links = _split_by_type(listing)
    files: dict[str, File] = {}
    budget = config.max_total_mb * MB
    # Code first, then the rest from small to large.
    for path in sorted(regular, key=lambda path: (not is_code(path), regular[path].st_size, path)):
        size, mode = regular[path].st_size, regular[path].st_mode
        if size > config.max_file_mb * MB:
            listing.skip(path, OVER_FILE_CAP)
        elif size > budget:
            listing.skip(path, OVER_TOTAL_CAP)
        else:
            try:
                data = read_file(f"{root}/{path}")
            except OSError:
                listing.skip(path, "unreadable")
                continue
            files[path] = File(data, executable=bool(mode & stat.S_IXUSR))
            budget -= size
    _redact_files(listing, files)
    return dict(sorted((files | _links(listing, links, files)).items()))


def with_parent_folders(paths: Collection[str]) -> set[str]:
    folders = map(Path, {path.rpartition("/")[0] for path in paths})
    return {*paths, *(str(outer) for folder in folders for outer in (folder, *folder.parents))}


def _split_by_type(listing: Listing) -> tuple[dict[str, os.stat_result], list[str]]:
    regular, links = {}, []
    for path in listing.paths:
        try:
            status = os.lstat(f"{listing.rules.root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            continue  # A tracked file that was deleted. The diff records that.
        except OSError:
            listing.skip(path, "unreadable")
            continue
        if stat.S_ISREG(status.st_mode):
            regular[path] = status
        elif stat.S_ISLNK(status.st_mode):
            links.append(path)
        elif not stat.S_ISDIR(status.st_mode):
            listing.skip(path, "not a regular file")
    return regular, links


def _redact_files(listing: Listing, files: dict[str, File]) -> None:
    """Redact each file, or leave it out if it exists to hold secrets or is not plain text."""
    texts = {
        path: _as_utf8(file.data) for path, file in files.items() if path not in listing.allowed
    }
    found = find_secrets_in_all([(text, syntax_of(path, text)) for path, text in texts.items()])
    for (path, text), spans in zip(texts.items(), found, strict=True):
        if not spans:
            continue
        line, position = 1, 0
        for span in spans:
            line, position = line + text.count(b"\n", position, span.start), span.start
            listing.secrets.append(Secret(path, line, span.rule))
        is_binary = text != files[path].data or b"\0" in text[:8000]
        if is_binary or is_private_env(path) or any(span.rule == PRIVATE_KEY for span in spans):
            listing.skip(path, SECRET)
            del files[path]
        else:
            files[path] = replace(files[path], data=replace_secrets(text, spans), original=text)


def _as_utf8(data: bytes) -> bytes:
    """PowerShell writes UTF-16, in which no rule would match."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16", "replace").encode() if is_wide else data


def _links(listing: Listing, links: list[str], files: dict[str, File]) -> dict[str, File]:
    """Point each link at its target's copy. Without a copy, only an allowed link is kept."""
    root = listing.rules.root
    present = with_parent_folders(files)
    kept = {}
    for path in links:
        target = Path(os.path.realpath(root / path))
        inside = target.is_relative_to(root)
        if inside and target.relative_to(root).as_posix() in present:
            relative = os.path.relpath(target, (root / path).parent)
            kept[path] = File(os.fsencode(relative), link=True)
        elif path in listing.allowed:
            kept[path] = File(os.fsencode(target), link=True)
        else:
            listing.skip(
                path, "link to something left out" if inside else "link that leaves the tree"
            )
    return kept
