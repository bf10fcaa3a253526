"""The run says which snapshot made which steps."""

import json
import shutil

import pytest

from scale_bema.cli.main import main
from scale_bema.errors import InputError
from scale_bema.metrics import MetricLogger, MetricsConfig, read_attempts
from tests.provenance.repo import make_repo, snap, write


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", {"train.py": "", "old.py": ""})


def launch(repo, run, resume_step, last_step, ranks=1):
    """Gives the snapshot and the notices."""
    snapshot = snap(repo, run / "code", command=["go", str(ranks)], layout={"world_size": ranks})
    lines = []
    config = MetricsConfig(console_every=0, tensorboard=False)
    details = {"resume_step": resume_step, "snapshot": snapshot, "echo": lines.append}
    with MetricLogger(run, config, **details) as metrics:
        for step in range(resume_step + 1, last_step + 1):
            metrics.log(step, {"loss": 1})
    return snapshot, lines


def test_changed_code_gets_a_notice_and_its_own_steps(repo, tmp_path, capsys):
    first, notice = launch(repo, tmp_path / "run", 0, 6)
    assert notice == []
    assert launch(repo, tmp_path / "run", 4, 5, ranks=2) == (first, [])

    run = (tmp_path / "run").rename(tmp_path / "moved")
    write(repo, {"train.py": "fixed", "new.py": ""})
    (repo / "old.py").unlink()
    second, notice = launch(repo, run, 4, 9, ranks=4)
    assert notice == [
        f"The code changed since attempt 2: snapshot {first.name} -> {second.name}",
        "  edited: train.py",
        "  added: new.py",
        "  removed: old.py",
    ]
    assert [(a.snapshot, a.steps, a.command, a.layout) for a in read_attempts(run)] == [
        (first.name, range(1, 5), ["go", "1"], {"world_size": 1}),
        (first.name, range(0), ["go", "2"], {"world_size": 2}),
        (second.name, range(5, 10), ["go", "4"], {"world_size": 4}),
    ]

    assert main(["metrics", "attempts", str(run)]) == 0
    rows = [line.split()[3:6] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["-", "1-4", first.name], ["4", "none", first.name], ["4", "5-9", second.name]]
    assert main(["metrics", "attempts", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[2]["steps"] == {"first": 5, "last": 9}


def test_the_notice_when_the_earlier_snapshot_was_deleted(repo, tmp_path):
    first, _ = launch(repo, tmp_path / "run", 0, 1)
    shutil.rmtree(first.path)
    _, notice = launch(write(repo, {"train.py": "fixed"}), tmp_path / "run", 1, 2)
    assert "The code changed" in notice[0] and "is gone" in notice[1]


def test_an_undone_rollback_warns_and_credits_no_attempt_with_the_gap(repo, tmp_path, caplog):
    """Attempt 2 goes back to step 2 and dies; attempt 3 takes attempt 1's checkpoint of step 6."""
    run = tmp_path / "run"
    launch(repo, run, 0, 7)
    launch(repo, run, 2, 3)
    assert not caplog.text
    launch(repo, run, 6, 8)
    assert "lack steps 4 to 6" in caplog.text
    assert [list(a.steps) for a in read_attempts(run)] == [[1, 2], [3], [7, 8]]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "records no attempt"), ('{"version": 3}', "format 3"), ("[1]", "Line 1")],
)
def test_what_is_not_a_run(tmp_path, content, message):
    (tmp_path / "attempts.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_attempts(tmp_path)
