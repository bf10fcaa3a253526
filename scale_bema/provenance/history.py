"""Where the snapshot's files stand in git's history: commits, and patches that lead from them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from scale_bema.provenance.config import SnapshotConfig
from scale_bema.provenance.contents import MB, OVER_TOTAL_CAP, without_secrets
from scale_bema.provenance.git import (
    commit_of,
    git,
    git_paths,
    git_value,
    merge_base,
    recorded_commit,
)
from scale_bema.provenance.listing import Listing
from scale_bema.provenance.redaction import redact
from scale_bema.provenance.store import RECORDS, File

HEAD_DIFF = f"{RECORDS}/head.diff"
MERGE_BASE_DIFF = f"{RECORDS}/merge_base.diff"

# Spelled out so that the user's git settings cannot change the patch, or decrypt a file into it.
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--full-index")
_PATHS_PER_CALL = 200


def describe_repository(listing: Listing) -> dict[str, Any]:
    root = listing.rules.root
    commit = commit_of(root, "HEAD")
    default_branch, base = merge_base(root) if commit else (None, None)
    return {
        "commit": commit,
        "branch": git_value(root, "symbolic-ref", "--quiet", "--short", "HEAD"),
        "remote": redact(git_value(root, "config", "remote.origin.url")),
        "default_branch": default_branch,
        "merge_base": base,
        "submodules": {
            prefix[:-1]: commit_of(root / prefix, "HEAD") for prefix in listing.repositories[1:]
        },
    }


def make_diffs(
    listing: Listing, files: Mapping[str, File], facts: Mapping[str, Any], config: SnapshotConfig
) -> dict[str, File]:
    """One patch from HEAD and one from the merge base, each over submodules and new files too."""
    diffs = {}
    patches: dict[str, bytes] = {}
    for name, base in ((HEAD_DIFF, facts["commit"]), (MERGE_BASE_DIFF, facts["merge_base"])):
        if base is None:
            continue
        if base not in patches:
            patches[base] = _patch(listing, files, base, config)
        if len(patches[base]) > config.max_total_mb * MB:
            listing.skipped[name] = OVER_TOTAL_CAP
        else:
            diffs[name] = File(patches[base])
    return diffs


def _patch(listing: Listing, files: Mapping[str, File], base: str, config: SnapshotConfig) -> bytes:
    root = listing.rules.root
    bases: dict[str, str | None] = {"": base}
    for prefix in listing.repositories[1:]:
        outer = max((other for other in bases if prefix.startswith(other)), key=len)
        start = bases[outer]
        pinned = start and recorded_commit(root / outer, start, prefix[len(outer) : -1])
        bases[prefix] = pinned or commit_of(root / prefix, "HEAD")
    parts = [
        part
        for prefix, start in bases.items()
        if start
        for part in _tracked_changes(listing, files, prefix, start, config)
    ]
    parts += [_new_file(path, file) for path, file in files.items() if not listing.paths[path]]
    return b"".join(parts)


def _tracked_changes(
    listing: Listing, files: Mapping[str, File], prefix: str, base: str, config: SnapshotConfig
) -> list[bytes]:
    rules = listing.rules
    folder = rules.root / prefix

    def may_show(path: str) -> bool:
        if path in files:
            return True
        deleted = not os.path.lexists(rules.root / path)
        return deleted and rules.wanted(path) and not rules.against(path, tracked=True)

    changed = git_paths(folder, *_DIFF, "--ignore-submodules", "--name-only", "-z", base, "--")
    paths = [path for path in changed if may_show(prefix + path)]
    # Past the threshold git calls a file binary, which keeps a deleted data set out of the patch.
    threshold = int(min(config.max_file_mb * MB, 2**31))
    options = ("--literal-pathspecs", "-c", f"core.bigFileThreshold={threshold}", *_DIFF, "-U3")
    sides = (f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}")
    parts = []
    for start in range(0, len(paths), _PATHS_PER_CALL):
        batch = paths[start : start + _PATHS_PER_CALL]
        output = git(folder, *options, *sides, "--ignore-submodules", base, "--", *batch)
        for part in re.split(rb"(?m)^(?=diff --git )", output):
            # The header ends with the file's name, which tells settings from code.
            name = os.fsdecode(part.partition(b"\n")[0]).rstrip('"')
            parts.append(without_secrets(name, part) or b"")
    return parts


def _new_file(path: str, file: File) -> bytes:
    """Git would show an untracked file only after a change to the user's index."""
    if b"\0" in file.data:
        return b""
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    mode = 0o120000 if file.link else 0o100755 if file.executable else 0o100644
    header = b"diff --git %s %s\nnew file mode %o\n" % (old, new, mode)
    if not file.data:
        return header
    lines = file.data.removesuffix(b"\n").split(b"\n")
    hunk = b"--- /dev/null\n+++ %s\n@@ -0,0 +1,%d @@\n" % (new, len(lines))
    ending = b"" if file.data.endswith(b"\n") else b"\\ No newline at end of file\n"
    return header + hunk + b"".join(b"+%s\n" % line for line in lines) + ending


def _quoted(path: str) -> bytes:
    plain = os.fsencode(path)
    escaped = re.sub(rb'[^!-~]|["\\]', lambda match: b"\\%03o" % match[0][0], plain)
    return plain if escaped == plain else b'"%s"' % escaped
