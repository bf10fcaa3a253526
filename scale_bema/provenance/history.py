"""A snapshot's git history: its commits, and the diffs from them to its files."""

import codecs
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from scale_bema.provenance import git
from scale_bema.provenance.listing import Listing
from scale_bema.provenance.manifest import RECORDS, GitState, Secret, changed_files, read_manifest
from scale_bema.provenance.rules import (
    MB,
    OVER_TOTAL_CAP,
    SnapshotConfig,
    is_private_env,
    syntax_of,
)
from scale_bema.provenance.secrets import REDACTED, find_secrets, redact, replace_secrets
from scale_bema.provenance.store import File

_HEAD_DIFF = f"{RECORDS}/head.diff"
_MERGE_BASE_DIFF = f"{RECORDS}/merge_base.diff"

# Spelled out so that the user's git settings cannot change the patch, or decrypt a file into it.
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--full-index")
_OLD_BLOB = re.compile(rb"(?m)^index (?!0+\.)([0-9a-f]+)\.\..*\n--- ")

logger = logging.getLogger(__name__)


def read_history(
    listing: Listing, files: Mapping[str, File], config: SnapshotConfig
) -> tuple[GitState | None, dict[str, File]]:
    """The git state, and the diffs from HEAD and the merge base, with submodules and new files."""
    if not listing.repositories:
        return None, {}
    state = None
    try:
        state = _git_state(listing)
        bases = {_HEAD_DIFF: state.commit, _MERGE_BASE_DIFF: state.merge_base}
        patches = {base: _patch(listing, files, base, config) for base in {*bases.values()} if base}
    except git.GitError as error:
        logger.warning("The snapshot has no diffs, because %s", error)
        return state, {}
    diffs = {}
    for name, base in bases.items():
        if not base:
            continue
        original, clean = patches[base]
        if len(clean) > config.max_total_mb * MB:
            listing.skipped[name] = OVER_TOTAL_CAP
            continue
        diffs[name] = File(clean)
        if original != clean:
            lines = enumerate(zip(original.split(b"\n"), clean.split(b"\n"), strict=True), 1)
            changed = (n for n, (old, new) in lines if old != new and REDACTED.encode() in new)
            listing.secrets += [Secret(name, line, "line of a changed file") for line in changed]
    return state, diffs


def inherit_history(
    parent: Path, entries: Mapping[str, object]
) -> tuple[GitState | None, dict[str, File]]:
    """For a snapshot of the snapshot `parent`, which has no repository: its commit and diffs."""
    manifest = read_manifest(parent)
    if state := manifest.git:
        changes = changed_files(manifest.files, entries).values()
        changed = set(state.changed_since_diffs).union(*changes)
        state = replace(state, changed_since_diffs=sorted(changed))
    present = (name for name in (_HEAD_DIFF, _MERGE_BASE_DIFF) if (parent / name).is_file())
    return state, {name: File((parent / name).read_bytes()) for name in present}


def _git_state(listing: Listing) -> GitState:
    root = listing.rules.root
    commit = git.commit_of(root, "HEAD")
    default_branch, base = git.merge_base(root) if commit else (None, None)
    return GitState(
        commit=commit,
        branch=git.value(root, "symbolic-ref", "--quiet", "--short", "HEAD"),
        remote=redact(git.value(root, "config", "remote.origin.url")),
        default_branch=default_branch,
        merge_base=base,
        submodules={p[:-1]: git.commit_of(root / p, "HEAD") for p in listing.repositories[1:]},
    )


def _patch(
    listing: Listing, files: Mapping[str, File], base: str, config: SnapshotConfig
) -> tuple[bytes, bytes]:
    """The diff from `base`, twice: as git gives it, and redacted."""
    root = listing.rules.root
    # Each inner repository is compared with the commit that the outer base pins, or else its HEAD.
    bases: dict[str, str | None] = {"": base}
    for prefix in listing.repositories[1:]:
        outer = max((other for other in bases if prefix.startswith(other)), key=len)
        start = bases[outer]
        pinned = start and git.pinned_commit(root / outer, start, prefix[len(outer) : -1])
        bases[prefix] = pinned or git.commit_of(root / prefix, "HEAD")
    parts = []
    for prefix, start in bases.items():
        if start:
            parts += _tracked_changes(listing, files, prefix, start, config)
    untracked = (path for path in files if not listing.paths[path])
    added = b"".join(_new_file(path, files[path]) for path in untracked)  # Redacted already.
    original = b"".join(original for original, _ in parts)
    clean = b"".join(clean for _, clean in parts)
    return original + added, clean + added


def _tracked_changes(
    listing: Listing, files: Mapping[str, File], prefix: str, base: str, config: SnapshotConfig
) -> list[tuple[bytes, bytes]]:
    """Each changed file's part of one repository's diff, as a pair: original and redacted."""
    rules = listing.rules
    folder = rules.root / prefix

    def belongs_in_diff(path: str) -> bool:
        if path in files:
            return True
        deleted = not os.path.lexists(rules.root / path)
        return deleted and rules.includes(path) and not rules.skip_reason(path, tracked=True)

    # Past the threshold git calls a file binary, which keeps a deleted data set out of the patch.
    threshold = int(min(config.max_file_mb * MB, 2**31))
    options = ("-c", f"core.bigFileThreshold={threshold}", *_DIFF, "-U3", "--ignore-submodules")
    sides = (f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}")
    output = git.run(folder, *options, *sides, base, "--")
    parts = [(_path_of(part), part) for part in re.split(rb"(?m)^(?=diff --git )", output)[1:]]
    parts = [(path, part) for path, part in parts if belongs_in_diff(path)]
    blobs = [found[1] if (found := _OLD_BLOB.search(part)) else None for _, part in parts]
    old_files = git.read_blobs(folder, [blob for blob in blobs if blob])
    changes = []
    for (path, part), blob in zip(parts, blobs, strict=True):
        old = old_files[blob] if blob else b""
        # A .env that held a secret stays out of the diff, as it would stay out of the snapshot.
        if not (is_private_env(path) and find_secrets(old, "settings")):
            changes.append((part, _without_secrets(part, path, old, files.get(path))))
    return changes


def _path_of(part: bytes) -> str:
    """The PATH in `diff --git a/PATH b/PATH`. git writes an unusual one as a C string."""
    names = part[len(b"diff --git ") : part.index(b"\n")]
    name = names[: len(names) // 2]
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    return os.fsdecode(name.removeprefix(b"a/"))


def _without_secrets(part: bytes, path: str, old: bytes, new: File | None) -> bytes:
    """Redact one file's diff. The whole file is scanned, as a hunk may lack a secret's name."""
    versions = [(old, replace_secrets(old, find_secrets(old, syntax_of(path, old))))]
    if new and new.original:
        versions.append((new.original, new.data))
    # Each line with a secret, and its redacted form. They are stripped, because git's filters may
    # change a line's ending or its indentation.
    hidden = {
        line.strip(): clean.strip()
        for original, redacted in versions
        if original != redacted
        for line, clean in zip(original.split(b"\n"), redacted.split(b"\n"), strict=True)
        if line != clean
    }
    for line in new.data.split(b"\n") if new and hidden else ():
        hidden.pop(line.strip(), None)  # The snapshot has this line, so it is harmless or allowed.
    if not hidden:
        return part
    # A hunk's header quotes a line from above it, which may hold a secret.
    lines = re.sub(rb"(?m)^(@@ .*? @@).*", rb"\1", part).split(b"\n")
    return b"\n".join(
        line[:1] + line[1:].replace(text, hidden[text])
        if (text := line[1:].strip()) in hidden
        else line
        for line in lines
    )


def _new_file(path: str, file: File) -> bytes:
    """The diff that adds an untracked file. To get it from git would change the user's index."""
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
