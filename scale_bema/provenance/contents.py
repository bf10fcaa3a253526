"""Reads the listed files, once: the bytes that are hashed are the bytes that are written."""

import codecs
import os
import stat
from collections.abc import Collection
from pathlib import Path

from scale_bema.provenance.config import SnapshotConfig
from scale_bema.provenance.detection import PRIVATE_KEY, find_secrets
from scale_bema.provenance.listing import Listing
from scale_bema.provenance.manifest import Secret
from scale_bema.provenance.redaction import replace_secrets
from scale_bema.provenance.rules import SECRET, is_code, syntax_of
from scale_bema.provenance.store import File, read_file

MB = 1_000_000
OVER_FILE_CAP, OVER_TOTAL_CAP = CAPS = ("larger than max_file_mb", "over max_total_mb")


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
                data = read_file(f"{root}/{path}")
            except OSError:
                listing.skip(path, "unreadable")
                continue
            if (clean := _without_secrets(listing, path, data)) is None:
                listing.skip(path, SECRET)
                continue
            original = None if clean is data else data
            files[path] = File(clean, executable=bool(mode & stat.S_IXUSR), original=original)
            budget -= size
    return dict(sorted((files | _links(listing, links, files)).items()))


def _without_secrets(listing: Listing, path: str, data: bytes) -> bytes | None:
    """None where the file is useless without its secret, or a replacement would corrupt it."""
    if path in listing.allowed:
        return data
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace").encode() if is_wide else data
    if not (spans := find_secrets(text, syntax_of(path, data))):
        return data
    line, position = 1, 0
    for span in spans:
        line, position = line + text.count(b"\n", position, span.start), span.start
        listing.secrets.append(Secret(path, line, span.rule))
    if is_wide or b"\0" in data[:8000] or any(span.rule == PRIVATE_KEY for span in spans):
        return None
    return replace_secrets(data, spans)


def with_parent_folders(paths: Collection[str]) -> set[str]:
    folders = map(Path, {path.rpartition("/")[0] for path in paths})
    return {*paths, *(str(outer) for folder in folders for outer in (folder, *folder.parents))}


def _split_by_type(listing: Listing) -> tuple[dict[str, os.stat_result], list[str]]:
    regular, links = {}, []
    for path in listing.paths:
        try:
            status = os.lstat(f"{listing.rules.root}/{path}")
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
    """A link leads to its target's frozen copy. Without one, an allowed link keeps its target."""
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
