"""What a snapshot holds, and what it leaves out."""

import hashlib
import os
from pathlib import Path

import pytest

from scale_bema.errors import InputError
from scale_bema.provenance import SnapshotConfig, listing, take_snapshot
from tests.provenance.repo import commit, git, make_repo, manifest, snap, tree, write

TRACKED = {".gitignore", "train.py", "pkg/__init__.py", "pkg/model.py", "configs/a.yaml"}


def test_holds_edits_and_new_source_with_their_hashes(repo, out):
    new = {"pkg/model.py": "width = 2\n", "new.py": "", "job.sbatch": "srun\n", "b.yaml": "a: 1\n"}
    write(repo, new | {"x.log": "", "ignored/y.py": "", "weights.bin": "0"})
    (repo / "configs/a.yaml").unlink()
    (repo / "job.sbatch").chmod(0o755)
    snapshot = snap(repo, out)

    files = tree(snapshot.path)
    assert files == {
        name: (repo / name).read_bytes() for name in TRACKED - {"configs/a.yaml"} | new.keys()
    }
    assert os.access(snapshot.path / "job.sbatch", os.X_OK)
    record = manifest(snapshot)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert {name: entry["sha256"] for name, entry in record["files"].items()} == hashes
    assert record["git"]["commit"] == git(repo, "rev-parse", "HEAD")
    assert record["launch"]["packages"]["pytest"] == pytest.__version__
    assert record["skipped"] == {
        "ignored/": "ignored",
        "weights.bin": "not source or config",
        "x.log": "ignored",
    }


def test_leaves_out_environments_outputs_and_snapshots_that_git_does_not_ignore(repo):
    write(
        repo,
        {
            "myenv/pyvenv.cfg": "",
            "myenv/lib/module.py": "",
            "conda/conda-meta/a.json": "",
            "conda/lib/module.py": "",
            "this_run/config.yaml": "",
            "other_run/attempts.jsonl": "",
            "other_run/config.yaml": "",
            "export/model.safetensors": "",
            "export/config.json": "",
            "outputs/2025/config.yaml": "",
            "wandb/run-1/files/code/train.py": "",
            "pkg/__pycache__/a.py": "",
        },
    )
    snap(repo, repo / "elsewhere", exclude=[repo / "this_run"])
    snapshot = snap(repo, repo / "this_run/code", exclude=[repo / "this_run"])
    assert tree(snapshot.path).keys() == TRACKED
    skipped = manifest(snapshot)["skipped"]
    assert skipped["myenv/"] == skipped["conda/"] == "virtual environment"
    assert skipped["this_run/"] == skipped["other_run/"] == skipped["export/"] == "output"
    assert "earlier snapshot" in skipped.values()


def test_source_in_folders_named_like_outputs_stays(repo, out):
    new = {
        "pkg/logs/format.py": "",
        "env/maze.py": "",
        "configs/runs/big.yaml": "",
        "secrets.py": "",
    }
    assert tree(snap(write(repo, new), out).path).keys() == TRACKED | new.keys()


def test_an_output_folder_around_the_project_excludes_nothing(repo):
    first = snap(repo, repo / "code", exclude=[repo])
    assert tree(first.path).keys() == TRACKED
    assert snap(repo, repo / "code", exclude=[repo]) == first


def test_links_stay_only_if_they_lead_into_the_copy(repo, out, tmp_path):
    write(tmp_path, {"private/data.py": "outside"})
    write(repo, {"x.log": ""})
    links = {
        "relative.py": "pkg/model.py",
        "pkg/absolute": repo / "configs",
        "outside.py": tmp_path / "private/data.py",
        "outside_folder": "../private",
        "to_ignored.py": "x.log",
        "loop.py": "loop.py",
    }
    for name, target in links.items():
        (repo / name).symlink_to(target)
    snapshot = snap(repo, out)
    kept = {name: target for name, target in tree(snapshot.path).items() if name in links}
    assert kept == {"relative.py": Path("pkg/model.py"), "pkg/absolute": Path("../configs")}
    skipped = manifest(snapshot)["skipped"]
    assert skipped["outside.py"] == skipped["outside_folder"] == "link that leaves the tree"
    assert snap(repo, out) == snap(snapshot.path, out) == snapshot


def test_a_tracked_folder_that_became_a_link_is_not_followed(repo, out, tmp_path):
    (repo / "configs").rename(tmp_path / "moved")
    (repo / "configs").symlink_to(tmp_path / "moved")
    assert tree(snap(repo, out).path).keys() == TRACKED - {"configs/a.yaml"}


def test_a_pipe_is_not_opened(tmp_path, out):
    folder = write(tmp_path / "plain", {"train.py": ""})
    os.mkfifo(folder / "pipe.py")
    assert manifest(snap(folder, out))["skipped"] == {"pipe.py": "not a regular file"}


def test_include_limits_files_and_diffs(repo, out, caplog):
    write(repo, {"train.py": "outside = 1\n", "pkg/model.py": "inside = 1\n", "prompt.tmpl": ""})
    snapshot = snap(repo, out, SnapshotConfig(include=["./pkg/", "prompt.tmpl", "pgk"]))
    assert tree(snapshot.path).keys() == {"pkg/__init__.py", "pkg/model.py", "prompt.tmpl"}
    diff = (snapshot.path / ".provenance/head.diff").read_text()
    assert "inside" in diff and "outside" not in diff
    assert "holds nothing of: pgk" in caplog.text


def test_size_caps_favour_code_and_list_the_rest(repo, out, caplog):
    commit(repo, {"huge.txt": "h" * 5000, "gone.txt": "g\n" * 5000})
    write(repo, {"huge.txt": "i" * 5000, "data.json": "d" * 2000, "big.py": "#" * 3000})
    (repo / "gone.txt").unlink()
    snapshot = snap(repo, out, SnapshotConfig(max_file_mb=0.004, max_total_mb=0.004))
    assert tree(snapshot.path).keys() == TRACKED | {"big.py"}
    assert manifest(snapshot)["skipped"] == {
        "data.json": "over max_total_mb",
        "huge.txt": "larger than max_file_mb",
    }
    diff = (snapshot.path / ".provenance/head.diff").read_text()
    assert "gone.txt" in diff and "-g\n" not in diff and "huge" not in diff
    assert "huge.txt" in caplog.text and "data.json" in caplog.text


@pytest.mark.slow
def test_submodules_with_their_edits(repo, out, tmp_path):
    library = make_repo(tmp_path / "library", {"lib.py": "a = 1\n", ".gitignore": "junk.py\n"})
    git(repo, "submodule", "add", library, "vendor/lib")
    git(repo, "submodule", "add", library, "vendor/unused")
    commit(repo)
    git(repo, "submodule", "deinit", "vendor/unused")
    moved_to = commit(repo / "vendor/lib", {"lib.py": "a = 2\n"})
    write(repo / "vendor/lib", {"lib.py": "a = 3\n", "new.py": "", "junk.py": ""})
    snapshot = snap(repo, out)

    assert tree(snapshot.path / "vendor").keys() == {"lib/lib.py", "lib/new.py", "lib/.gitignore"}
    assert manifest(snapshot)["git"]["submodules"] == {"vendor/lib": moved_to}
    assert manifest(snapshot)["skipped"]["vendor/unused/"] == "submodule not checked out"
    assert snap(repo / "vendor/lib/lib.py", out) == snapshot

    git(tmp_path, "clone", "--quiet", repo, "clone")
    git(tmp_path / "clone", "submodule", "update", "--init", "vendor/lib")
    git(tmp_path / "clone", "apply", snapshot.path / ".provenance/head.diff")
    assert tree(tmp_path / "clone") == tree(snapshot.path)


def test_too_many_files_is_refused_by_name(repo, out, monkeypatch, caplog):
    monkeypatch.setattr(listing, "MAX_FILES", 3)
    assert take_snapshot(out, source=repo) is None
    assert "more than 3 files" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        {"include": ["../x"]},
        {"include": ["/x"]},
        {"include": "pkg"},
        {"allow": ["../x"]},
        {"max_file_mb": 0},
    ],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(InputError):
        SnapshotConfig(**setting)
