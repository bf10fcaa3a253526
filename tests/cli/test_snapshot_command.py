import subprocess
import sys
from pathlib import Path

import pytest

from scale_bema.cli.main import main
from tests.provenance.repo import isolate, make_repo, tree, write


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
        (["a", "--source", "nope"], "There is no code"),
    ],
)
def test_a_failure_prints_no_path(repo, capsys, arguments, message):
    assert main(["snapshot", *arguments]) == 2
    output = capsys.readouterr()
    assert output.out == "" and message in output.err
