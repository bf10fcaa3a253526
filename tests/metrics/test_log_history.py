"""The commands read a Transformers Trainer's `trainer_state.json`."""

import json
import shutil

import pytest

from scale_bema.cli.main import main
from scale_bema.report.records import LIVE, Weights
from scale_bema.report.summary import read_run
from tests import SAMPLES
from tests.metrics.logs import dump

HISTORY = [
    {"loss": 2.0, "grad_norm": None, "step": 10},
    {"loss": 1.5, "sample": "text", "step": 20},
    {"eval_loss": 1.75, "eval_bema_loss": 1.25, "step": 20},
]


def write_state(folder, history):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder / "trainer_state.json"


def test_the_state_with_the_most_steps_is_dumped_checked_and_reported(tmp_path):
    run = tmp_path / "run"
    write_state(run, HISTORY[:1])
    write_state(run / "checkpoint-9", [])
    newest = write_state(run / "checkpoint-20", HISTORY)
    expected = {
        "train/loss": {"10": 2, "20": 1.5},
        "eval/loss": {"20": 1.75},
        "eval/bema_loss": {"20": 1.25},
    }
    assert dump(run) == dump(newest.parent) == dump(newest) == expected
    assert main(["metrics", "check", str(newest), 'mean(data["train/loss"]) == 1.75']) == 0
    report = read_run(run, "run")
    assert list(report.losses) == [2, 1.5]
    assert report.held_out == {20: {LIVE: 1.75, Weights("bema"): 1.25}}

    write_state(run, [*HISTORY, {"train_loss": 1.0, "step": 20}])
    assert dump(run) == expected | {"train/train_loss": {"20": 1}}


def test_a_state_that_the_trainer_wrote_before_it_logged_anything(tmp_path, capsys):
    state = shutil.copy(SAMPLES / "callback-v1/checkpoint-5/trainer_state.json", tmp_path)
    assert main(["metrics", "dump", state]) == 0
    assert "hold no scalar" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["{", "[]", '{"log_history": [1]}', '{"log_history": [{}]}'])
def test_a_bad_state_is_named(text, tmp_path, capsys):
    (state := tmp_path / "trainer_state.json").write_text(text)
    assert main(["metrics", "dump", str(state)]) == 2
    assert str(state) in capsys.readouterr().err


def test_the_dump_never_replaces_the_state(tmp_path):
    state = write_state(tmp_path, HISTORY)
    assert main(["metrics", "dump", str(tmp_path), "--output_path", str(state)]) == 2
    assert "log_history" in state.read_text()
