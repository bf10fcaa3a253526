"""The places and ranks from which a snapshot is taken."""

import subprocess
import sys

import pytest

from scale_bema.provenance import SnapshotConfig, take_snapshot
from tests.provenance.repo import RANK_VARIABLES, git, manifest, snap, tree, write


def test_a_subfolder_a_file_and_a_worktree_give_the_same_snapshot(repo, out, tmp_path):
    git(repo, "worktree", "add", "--quiet", "--detach", tmp_path / "worktree")
    sources = (repo, repo / "pkg", repo / "pkg/model.py", tmp_path / "worktree")
    assert len({snap(source, out).path for source in sources}) == 1


def test_detached_head(repo, out):
    git(repo, "checkout", "--quiet", "--detach")
    facts = manifest(snap(repo, out))["git"]
    assert (facts["branch"], facts["commit"]) == (None, git(repo, "rev-parse", "HEAD"))


def test_a_repository_without_commits(tmp_path, out):
    repo = write(tmp_path / "new", {"staged.py": "", "new.py": ""})
    git(repo, "init", "--quiet")
    git(repo, "add", "staged.py")
    snapshot = snap(repo, out)
    assert tree(snapshot.path).keys() == {"staged.py", "new.py"}
    assert manifest(snapshot)["git"]["commit"] is None


def test_from_a_snapshot_inside_the_repository(repo, out):
    write(repo, {"train.py": "frozen\n"})
    frozen = snap(repo, repo / "code_snapshots")
    write(repo, {"train.py": "later\n"})
    write(frozen.path, {"result.json": "{}", "pkg/__pycache__/model.pyc": ""})

    again = snap(frozen.path / "train.py", frozen.path / "run/code")
    assert again.name == frozen.name
    assert (again.path / "train.py").read_text() == "frozen\n"
    assert "+frozen" in (again.path / ".provenance/head.diff").read_text()

    write(frozen.path, {"train.py": "patched\n"})
    patched = snap(frozen.path, out)
    assert patched.name != frozen.name
    assert manifest(patched)["git"]["commit"] == git(repo, "rev-parse", "HEAD")
    assert manifest(patched)["git"]["changed_since_diffs"] == ["train.py"]


def test_a_folder_without_git(tmp_path, out):
    kept = {"pyproject.toml": "", "launch/go.py": "", "src/a.py": "", ".gitignore": "local/\n"}
    others = {"local/b.py": "", ".venv/pyvenv.cfg": "", ".venv/c.py": "", ".env": "", "w.pt": ""}
    folder = write(tmp_path / "plain", kept | others)
    snapshot = snap(folder / "launch/go.py", out)
    assert tree(snapshot.path).keys() == kept.keys()
    assert manifest(snapshot)["git"] is None


def test_a_home_folder_in_git_is_not_the_project(repo, out, monkeypatch):
    monkeypatch.setenv("HOME", str(repo))
    write(repo, {"work/go.py": "", ".config/tool/hosts.yml": ""})
    assert tree(snap(repo / "work/go.py", out).path).keys() == {"go.py"}
    assert "pkg/model.py" in tree(snap(repo / "train.py", out).path)


def test_a_loose_package_keeps_its_name(tmp_path, out):
    write(tmp_path / "loose", {"pkg/__init__.py": "", "pkg/sub/__init__.py": "", "other.py": ""})
    snapshot = snap(tmp_path / "loose/pkg/sub", out)
    assert tree(snapshot.path).keys() == {"pkg/__init__.py", "pkg/sub/__init__.py"}


def test_an_installed_package_in_a_repositorys_venv(repo, out):
    site = repo / ".venv/lib/python3.11/site-packages"
    write(repo, {".venv/pyvenv.cfg": "", ".venv/.gitignore": "*"})
    write(
        site, {"tool/run.py": "", "tool/table.csv": "", "tool/__pycache__/a.pyc": "", "x/y.py": ""}
    )
    snapshot = snap(site / "tool/run.py", out)
    assert tree(snapshot.path).keys() == {"tool/run.py", "tool/table.csv"}
    assert manifest(snapshot)["git"] is None


def test_without_the_git_program(repo, out, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(out))
    assert "train.py" in tree(snap(repo, out).path)
    assert "git cannot be run" in caplog.text


def test_an_ignored_script_is_pointed_out(repo, out, caplog):
    snap(write(repo, {"ignored/try.py": ""}) / "ignored/try.py", out)
    assert "holds nothing of: ignored/try.py" in caplog.text


def test_the_defaults_are_the_main_script_and_its_command(repo, out, tmp_path):
    script = "import sys, scale_bema.provenance as p\nprint(p.take_snapshot(sys.argv[1]).path)\n"
    command = [sys.executable, str(write(repo, {"train.py": script}) / "train.py"), str(out)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    [path] = out.iterdir()
    assert done.stdout == f"{path}\n"
    assert (path / "train.py").read_text() == script
    assert str(out) in (path / ".provenance/manifest.json").read_text()


def test_the_folder_is_the_configs_then_the_variables(repo, tmp_path, monkeypatch):
    assert snap(repo, tmp_path / "a").path.parent == tmp_path / "a"
    monkeypatch.setenv("CODE_SNAPSHOT_DIRNAME", str(tmp_path / "b"))
    assert snap(repo, tmp_path / "a").path.parent == tmp_path / "b"
    config = SnapshotConfig(dir=str(tmp_path / "c"))
    assert snap(repo, tmp_path / "a", config).path.parent == tmp_path / "c"


@pytest.mark.parametrize(
    "environment",
    [
        *({name: "1"} for name in RANK_VARIABLES),
        {"RANK": "8", "LOCAL_RANK": "0"},
        {"RANK": "1", "SLURM_PROCID": "0"},
        {"OMPI_COMM_WORLD_RANK": "1", "SLURM_PROCID": "0"},
    ],
)
def test_other_ranks_do_nothing(tmp_path, out, monkeypatch, environment, caplog):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert take_snapshot(out, source=write(tmp_path / "plain", {"a.py": ""})) is None
    assert not out.exists() and not caplog.text


def test_rank_zero_on_slurms_second_node(repo, out, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert take_snapshot(out, source=repo) is not None


WITHOUT_A_LAUNCHER = """
import sys
import torch.distributed as dist
from scale_bema.metrics import MetricLogger
from scale_bema.provenance import take_snapshot

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
snapshot = take_snapshot(f"{folder}/rank{rank}/code")
with MetricLogger(f"{folder}/rank{rank}", snapshot=snapshot) as metrics:
    metrics.log(1, {"loss": 1})
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_that_only_their_process_group_tells_apart(repo, tmp_path):
    command = [sys.executable, "-c", WITHOUT_A_LAUNCHER]
    ranks = [subprocess.Popen([*command, rank, tmp_path], cwd=repo) for rank in "01"]
    try:
        assert [process.wait(timeout=120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    assert [path.name for path in tmp_path.glob("rank*")] == ["rank0"]
    assert list(tmp_path.glob("rank0/code/*/train.py"))


def test_disabled(repo, out):
    assert take_snapshot(out, SnapshotConfig(enabled=False), source=repo) is None
    assert not out.exists()


def test_a_failure_only_warns(repo, out, caplog):
    cycle = {}
    cycle["self"] = cycle
    assert take_snapshot(repo / "train.py/code", source=repo) is None
    assert take_snapshot(out, source=repo / "missing") is None
    assert take_snapshot(out, source=repo, run_config=cycle) is None
    assert caplog.text.count("No code snapshot was taken") == 3
