import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scale_bema.cli.main import main
from tests.provenance.repo import HEX_FAKE, commit, isolate, make_repo, tree, write

COMMAND = [sys.executable, "-m", "scale_bema.cli.main", "snapshot"]


@pytest.fixture
def repo(tmp_path, monkeypatch):
    isolate(monkeypatch)
    repo = make_repo(tmp_path / "repo", {"job.py": "import pkg.a", "pkg/a.py": "print('frozen')"})
    monkeypatch.chdir(repo / "pkg")
    return repo


def test_a_job_runs_from_the_printed_path(repo, capsys):
    assert main(["snapshot", "sweep"]) == main(["snapshot", "sweep"]) == 0
    first, second = map(Path, capsys.readouterr().out.splitlines())
    assert first == second and first.parent == repo / "code_snapshots"
    assert first.name.startswith("sweep-")

    write(repo, {"pkg/a.py": "print('edited')"})
    assert subprocess.check_output([sys.executable, first / "job.py"], text=True) == "frozen\n"
    assert main(["snapshot", "sweep"]) == 0
    assert Path(capsys.readouterr().out.strip()) != first


def test_a_snapshot_by_name_is_taken_once(repo, capsys, caplog, monkeypatch):
    write(repo, {"job.sh": "export DB_PASS=" + "winter" + "24"})
    frozen = repo / "code_snapshots/sweep"
    assert main(["snapshot", "sweep", "--reuse"]) == 0
    first = tree(frozen)
    write(repo, {"pkg/a.py": "print('edited')", "job.sh": ""})
    write(frozen, {"job.py": "patched", "result.json": "{}"})
    caplog.clear()
    assert main(["snapshot", "sweep", "--reuse"]) == 0

    assert tree(frozen) == first | {"job.py": b"patched", "result.json": b"{}"}
    assert "later changes: edited: job.sh, pkg/a.py" in caplog.text
    assert "after it was taken: job.py" in caplog.text and "REDACTED in job.sh:1" in caplog.text
    monkeypatch.chdir(frozen)
    assert main(["snapshot", "sweep", "--reuse"]) == 0
    assert capsys.readouterr().out == f"{frozen}\n" * 3
    assert len(list((frozen / ".provenance/launches").iterdir())) == 3


@pytest.mark.slow
def test_jobs_of_different_code_that_start_together_run_from_one_snapshot(
    repo, tmp_path, monkeypatch
):
    job = "import json, os, sys, lib\n"
    job += "print(json.dumps([os.getcwd(), lib.N, sys.argv[1:]]))\nexit(3)"
    sources = [
        write(tmp_path / f"v{n}", {"pyproject.toml": "", "go.py": job, "src/lib.py": f"N = {n}"})
        for n in range(3)
    ]
    monkeypatch.setenv("CODE_SNAPSHOT_DIRNAME", str(tmp_path / "shared"))
    command = [*COMMAND, "sweep", "--reuse", "--", sys.executable, "go.py", "--reuse", "--", "a b"]
    jobs = [subprocess.Popen(command, cwd=source, stdout=subprocess.PIPE) for source in sources]
    outputs = [json.loads(process.communicate()[0]) for process in jobs]

    [frozen] = (tmp_path / "shared").iterdir()
    version = int((frozen / "src/lib.py").read_text()[-1])
    assert outputs == [[str(frozen), version, ["--reuse", "--", "a b"]]] * 3
    assert [process.returncode for process in jobs] == [3, 3, 3]
    assert len(list((frozen / ".provenance/launches").iterdir())) == 3


def test_a_command_runs_only_from_an_unaltered_copy(repo, capsys, monkeypatch):
    """The command does not exist, so the error says whether it was tried."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def error(*arguments, folder=repo):
        monkeypatch.chdir(folder)
        assert main(["snapshot", *arguments, "--", "./nope"]) == 2
        return capsys.readouterr().err

    tried = "'./nope' cannot be run from"
    write(repo, {"split.json": f'{{"key": "{HEX_FAKE}"}}', ".env": "A=1"})
    assert "secret in .env, split.json:1. " in error("a", "--reuse")
    assert not (repo / "code_snapshots").exists()
    assert tried in error("a", "--reuse", "--allow", "split.json", "--exclude", ".env")
    assert tree(repo / "code_snapshots/a")["split.json"] == tree(repo)["split.json"]
    assert tried in error("a", "--reuse")

    monkeypatch.chdir(repo)
    assert main(["snapshot", "b", "--reuse"]) == 0
    assert ".env, split.json:1. Take it again" in error("b", "--reuse", "--allow", "split.json")
    assert ".env, split.json:1. Take it again" in error("c", folder=repo / "code_snapshots/b")

    # A secret that is only in a diff changes nothing for the job.
    shutil.rmtree(repo / "code_snapshots")
    commit(repo)
    write(repo, {"split.json": "{}"})
    assert tried in error("d")


def test_options_on_any_rank(repo, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("CODE_SNAPSHOT_DIRNAME", str(tmp_path / "shared"))
    assert main(["snapshot", "a", "--include", "pkg"]) == 0
    path = Path(capsys.readouterr().out.strip())
    assert path.parent == tmp_path / "shared" and tree(path).keys() == {"pkg/a.py"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["../up"], "cannot name a snapshot"),
        ([""], "cannot name a snapshot"),
        (["a", "--dir", "a.py/x"], "No snapshot was taken"),
        (["a", "--include", "nope"], "no source or config file under nope"),
        (["a", "--allow", "/etc"], "cannot allow '/etc'"),
        (["pkg", "--reuse", "--dir", ".."], "exists and has no .provenance/manifest.json"),
        (["a", "--source", "nope"], "There is no code"),
    ],
)
def test_a_failure_prints_no_path(repo, capsys, arguments, message):
    assert main(["snapshot", *arguments]) == 2
    output = capsys.readouterr()
    assert output.out == "" and message in output.err
