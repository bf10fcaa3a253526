"""Small projects to take snapshots of."""

import json
import os
import subprocess
from pathlib import Path

from scale_bema.provenance import SnapshotConfig, take_snapshot

RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)
# Put together here, so that this file holds nothing for a secret scanner, ours included.
HF_FAKE = "hf" + "_" + "aB3" * 12
HEX_FAKE = "0f1e2d3c4b" * 4
PEM_FAKE = "-----BEGIN {0}-----\n{1}\n{1}\n-----END {0}-----\n".format("PRIVATE KEY", "QUJD" * 16)


def isolate(monkeypatch):
    """No launcher, and none of the developer's own git settings."""
    for name in (*RANK_VARIABLES, "CODE_SNAPSHOT_DIRNAME", "GIT_DIR", "GIT_INDEX_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def git(folder, *args):
    options = ["user.name=test", "user.email=test@example.invalid", "protocol.file.allow=always"]
    command = ["git", *(word for option in options for word in ("-c", option)), *map(str, args)]
    done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def commit(folder, files=None):
    write(folder, files or {})
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "change")
    return git(folder, "rev-parse", "HEAD")


def make_repo(folder, files):
    folder.mkdir(parents=True)
    git(folder, "init", "--quiet", "--initial-branch=main", "--template=")
    commit(folder, files)
    return folder


def snap(source, into, config=None, **details):
    snapshot = take_snapshot(into, config or SnapshotConfig(), source=source, **details)
    assert snapshot is not None
    return snapshot


def tree(folder):
    """Each file's bytes and each link's target, without git's records or ours."""
    found = {}
    for path in Path(folder).rglob("*"):
        name = path.relative_to(folder)
        if not {".git", ".provenance"}.isdisjoint(name.parts):
            continue
        if path.is_symlink():
            found[str(name)] = path.readlink()
        elif path.is_file():
            found[str(name)] = path.read_bytes()
    return found


def manifest(snapshot):
    return json.loads((snapshot.path / ".provenance/manifest.json").read_text())


def all_bytes(folder):
    return b"\n".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())
