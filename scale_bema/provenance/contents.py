"""Reads the listed files, once: the bytes that are hashed are the bytes that are written."""

import os
import stat
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from scale_bema.provenance.config import SnapshotConfig
from scale_bema.provenance.listing import Listing
from scale_bema.provenance.redaction import holds_private_key, redact_text
from scale_bema.provenance.rules import is_code, is_settings
from scale_bema.provenance.store import File

MB = 1_000_000
OVER_FILE_CAP = "larger than max_file_mb"
OVER_TOTAL_CAP = "over max_total_mb"


def read_files(listing: Listing, config: SnapshotConfig) -> dict[str, File]:
    """The files that fit. The others are added to `listing.skipped`."""
    root = listing.rules.root
    regular, links = _split_by_type(listing)
    files: dict[str, File] = {}
    budget = config.max_total_mb * MB
    for path in sorted(regular, key=lambda path: (not is_code(path), regular[path].st_size, path)):
        size, mode = regular[path].st_size, regular[path].st_mode
        if size > config.max_file_mb * MB:
            listing.skip(path, OVER_FILE_CAP)
        elif size > budget:
            listing.skip(path, OVER_TOTAL_CAP)
        else:
            try:
                data = (root / path).read_bytes()
            except OSError:
                listing.skip(path, "unreadable")
                continue
            if (clean := without_secrets(path, data)) is None:
                listing.skip(path, "secret")
                continue
            files[path] = File(clean, executable=bool(mode & stat.S_IXUSR), redacted=clean != data)
            budget -= size
    return dict(sorted((files | _links(listing, links, files)).items()))


def without_secrets(path: str, data: bytes) -> bytes | None:
    """None where the whole file is a secret."""
    if b"\0" in data[:8000]:
        return data
    text = data.decode(errors="surrogateescape")
    if holds_private_key(text):
        return None
    return redact_text(text, settings=is_settings(path)).encode(errors="surrogateescape")


def with_parent_folders(paths: Collection[str]) -> set[str]:
    return {*paths, *(str(folder) for path in paths for folder in PurePosixPath(path).parents)}


def _split_by_type(listing: Listing) -> tuple[dict[str, os.stat_result], list[str]]:
    regular, links = {}, []
    for path in listing.paths:
        try:
            status = (listing.rules.root / path).lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue  # Tracked, and deleted since: the diff says so.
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


def _links(listing: Listing, links: list[str], files: dict[str, File]) -> dict[str, File]:
    """Links whose target is in the snapshot, made relative so that they lead to the frozen copy."""
    root = listing.rules.root
    present = with_parent_folders(files)
    kept = {}
    for path in links:
        target = Path(os.path.realpath(root / path))
        if not target.is_relative_to(root):
            listing.skip(path, "link that leaves the tree")
        elif target.relative_to(root).as_posix() not in present:
            listing.skip(path, "link to something left out")
        else:
            relative = os.path.relpath(target, (root / path).parent)
            kept[path] = File(os.fsencode(relative), link=True)
    return kept
