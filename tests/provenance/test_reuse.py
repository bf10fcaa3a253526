"""Snapshots are named by content, and only an intact one is reused."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.provenance.repo import commit, git, manifest, snap, tree, write


def test_the_name_follows_the_content(repo, out):
    first = snap(repo, out)
    os.utime(repo / "train.py", (1, 1))
    git(repo, "checkout", "--quiet", "-b", "renamed")
    assert snap(repo, out) == first

    # The same size and time: only the bytes tell.
    before = (repo / "pkg/model.py").stat()
    write(repo, {"pkg/model.py": "width = 2\n"})
    os.utime(repo / "pkg/model.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = snap(repo, out)
    head = commit(repo)
    committed = snap(repo, out)
    assert len({first.name, edited.name, committed.name}) == 3
    assert manifest(committed)["git"]["commit"] == head
    assert (first.path / "pkg/model.py").read_text() == "width = 1\n"


def test_each_launch_of_the_same_code_has_its_own_record(repo, out):
    first, second = (
        snap(repo, out, command=f"train --tp {n}", run_config={"tp": n}, layout={"tensor": n})
        for n in (1, 2)
    )
    assert first.path == second.path
    latest = manifest(second)["launch"]
    assert latest["command"] == ["train", "--tp", "2"]
    assert (latest["config"], latest["layout"]) == ({"tp": 2}, {"tensor": 2})
    assert first.manifest["launch"]["layout"] == {"tensor": 1}
    records = sorted((first.path / ".provenance/launches").iterdir())
    assert [json.loads(path.read_text())["config"] for path in records] == [{"tp": 1}, {"tp": 2}]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "train.py").unlink(),
        lambda path: (path / "pkg/model.py").write_text("width = 9\n"),
        lambda path: (path / "pkg/extra.py").write_text(""),
        lambda path: (path / ".provenance/manifest.json").unlink(),
        lambda path: (path / ".provenance/manifest.json").write_text("{"),
    ],
)
def test_a_damaged_snapshot_is_neither_reused_nor_deleted(repo, out, damage, caplog):
    first = snap(repo, out)
    damage(first.path)
    damaged = tree(first.path)
    second = snap(repo, out)
    assert second.path != first.path and "is not reused" in caplog.text
    assert tree(second.path) == tree(repo)
    assert tree(first.path) == damaged
    assert snap(repo, out) == second


def test_the_records_have_the_fields_of_format_2(repo, out):
    snapshot = snap(repo, out)
    stored = manifest(snapshot)
    assert snapshot.manifest == stored and stored["version"] == 2
    assert " ".join(stored) == (
        "version digest source git launch files diffs redacted skipped skipped_count"
        " secrets allowed"
    )
    assert " ".join(stored["git"]) == "commit branch remote default_branch merge_base submodules"
    assert " ".join(stored["launch"]) == "time host cwd command config layout packages"
    assert stored["launch"]["packages"]["pytest"] == pytest.__version__
    [launch] = (snapshot.path / ".provenance/launches").iterdir()
    assert json.loads(launch.read_text()) == {"version": 1, **stored["launch"]}


KILLED_WHILE_COPYING = """
import os, signal, sys
from scale_bema.provenance import take_snapshot

def kill(event, args):
    if event == "open" and str(args[0]).startswith(sys.argv[1]) and "train.py" in str(args[0]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
take_snapshot(sys.argv[1], source=sys.argv[2])
"""


def test_a_kill_leaves_no_half_snapshot_under_a_real_name(repo):
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_COPYING, repo / "killed", repo])
    assert done.returncode == -signal.SIGKILL
    [leftover] = (repo / "killed").iterdir()
    assert leftover.name.startswith(".unfinished") and tree(leftover)
    assert tree(snap(repo, repo / "other").path).keys() == set(git(repo, "ls-files").split())


def test_jobs_that_start_together_share_one_snapshot(repo, out):
    with ThreadPoolExecutor(6) as pool:
        paths = set(pool.map(lambda _: snap(repo, out).path, range(6)))
    assert paths == set(out.iterdir()) and len(paths) == 1
    assert len(list((paths.pop() / ".provenance/launches").iterdir())) == 6
