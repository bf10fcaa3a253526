"""The oracle is git: a commit with its diff applied must equal the snapshot."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.provenance.repo import (
    HEX_FAKE,
    all_bytes,
    commit,
    git,
    make_repo,
    manifest,
    snap,
    tree,
    write,
)


def rebuilt(repo, base, diff, into):
    git(repo, "clone", "--quiet", "--template=", repo, into)
    git(into, "checkout", "--quiet", base)
    git(into, "apply", "--allow-empty", diff)
    return tree(into)


def test_both_diffs_lead_to_the_snapshot(repo, out, tmp_path):
    fork = git(repo, "rev-parse", "HEAD")
    commit(repo, {"only_on_main.py": ""})
    git(repo, "checkout", "--quiet", "-b", "feature", fork)
    head = commit(repo, {"pkg/model.py": "width = 2\n", "feature.py": "x = 1\n"})
    write(repo, {"staged.py": "s = 1\n", "new.py": "no newline", "train.py": "edited\n"})
    git(repo, "add", "staged.py")
    git(repo, "mv", "configs/a.yaml", "configs/b.yaml")
    git(repo, "rm", "--quiet", "--cached", "pkg/model.py")
    (repo / "link.py").symlink_to("new.py")
    # Settings of the user's that would make an ordinary diff unusable.
    for setting in (("diff.noprefix", "true"), ("color.ui", "always"), ("diff.external", "false")):
        git(repo, "config", *setting)
    snapshot = snap(repo, out)

    facts = manifest(snapshot)["git"]
    assert (facts["commit"], facts["merge_base"], facts["branch"]) == (head, fork, "feature")
    for base, name in ((head, "head"), (fork, "merge_base")):
        diff = snapshot.path / f".provenance/{name}.diff"
        assert rebuilt(repo, base, diff, tmp_path / name) == tree(snapshot.path)


def test_an_env_file_that_held_a_secret_is_in_no_diff(repo, out):
    commit(repo, dict.fromkeys([".env", ".env.local"], f"JUDGE={HEX_FAKE}\nDB=swordfish\n"))
    git(repo, "rm", "--quiet", ".env")
    snapshot = snap(write(repo, {".env.local": "A=1\n"}), out)
    assert b"swordfish" not in all_bytes(snapshot.path) and ".env.local" in tree(snapshot.path)


def test_the_default_branch_is_the_remotes(repo, out, tmp_path):
    git(repo, "branch", "--move", "trunk")
    git(tmp_path, "clone", "--quiet", repo, "clone")
    commit(tmp_path / "clone", {"unpushed.py": ""})
    snapshot = snap(tmp_path / "clone", out)
    assert manifest(snapshot)["git"]["merge_base"] == git(repo, "rev-parse", "HEAD")
    assert "unpushed.py" in (snapshot.path / ".provenance/merge_base.diff").read_text()


def test_the_repository_is_not_written_to(repo, out):
    write(repo, {"new.py": "", "train.py": "edited\n", "pkg/model.py": "width = 1\n"})

    def state():
        return {path: path.stat().st_mtime_ns for path in repo.rglob("*")}

    before = state()
    snapshot = snap(repo, out)
    assert state() == before
    assert "model.py" not in (snapshot.path / ".provenance/head.diff").read_text()


def test_a_merge_conflict_and_repositories_that_head_does_not_know(repo, out, caplog):
    git(repo, "checkout", "--quiet", "-b", "feature")
    commit(repo, {"train.py": "theirs\n"})
    git(repo, "checkout", "--quiet", "main")
    commit(repo, {"train.py": "ours\n"})
    with pytest.raises(AssertionError):
        git(repo, "merge", "feature")
    write(make_repo(repo / "cloned", {"a.py": ""}), {"a.py": "edited\n"})
    git(write(repo / "unborn", {"b.py": "new\n"}), "init", "--quiet")
    diff = (snap(repo, out).path / ".provenance/head.diff").read_text()
    assert all(part in diff for part in ("+theirs", "+++ b/cloned/a.py", "+++ b/unborn/b.py"))
    assert not caplog.text


NAMES = ["a.py", "sp ace.py", "d/é ü.yaml", 'q"uote.py', "-x.py", "[a]*.py", "t\tab.sh", ":(x).py"]
TEXTS = st.lists(st.sampled_from([b"a\n", b"\r\n", b"\xff", b"diff --git a b\n", b"-- "]))
TREES = st.dictionaries(st.sampled_from(NAMES), TEXTS.map(b"".join))


@pytest.mark.slow
@settings(max_examples=15)
@given(before=TREES, after=TREES)
def test_any_change_round_trips(before, after):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        repo = make_repo(folder / "repo", before | {"main.py": ""})
        for gone in before.keys() - after.keys():
            (repo / gone).unlink()
        snapshot = snap(write(repo, after), folder / "out")
        assert tree(snapshot.path) == after | {"main.py": b""}
        diff = snapshot.path / ".provenance/head.diff"
        assert rebuilt(repo, "main", diff, folder / "clone") == tree(snapshot.path)
