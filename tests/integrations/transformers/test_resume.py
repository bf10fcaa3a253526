"""The average goes wherever the Trainer's checkpoints go."""

import pytest

from scale_bema.errors import CheckpointError
from tests import oracle
from tests.contract.suite import SETTINGS, assert_close, assert_same
from tests.integrations.transformers.trainers import (
    Killed,
    Recorder,
    callback,
    kill,
    trainer,
    weights_in,
)

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    trainer(folder, [callback()]).train()
    return weights_in(folder / "bema")


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.stem not in ("tuned", "tuning"))


def test_resume_equals_the_uninterrupted_run(uninterrupted, tmp_path):
    trainer(tmp_path / "a", [callback()], max_steps=4, **SAVING).train()
    assert names(tmp_path / "a") == ["bema", "checkpoint-4"]
    moved = (tmp_path / "a" / "checkpoint-4").rename(tmp_path / "moved")
    trainer(tmp_path / "b", [callback()]).train(str(moved))
    assert_same(weights_in(tmp_path / "b" / "bema"), uninterrupted)


@pytest.mark.parametrize(
    ("place", "left"),
    [
        ("scale_bema.checkpoint.checksummed_json.write", [".bema-checkpoint", "checkpoint-2"]),
        ("transformers.trainer.rotate_checkpoints", ["checkpoint-2", "checkpoint-4"]),
    ],
    ids=["while the state is written", "once the Trainer has written"],
)
def test_a_kill_during_a_save_loses_nothing(place, left, uninterrupted, tmp_path, monkeypatch):
    trainer(tmp_path, [callback()], max_steps=2, **SAVING).train()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(place, kill)
        trainer(tmp_path, [callback()], **SAVING).train(resume_from_checkpoint=True)
    assert [name for name in names(tmp_path) if name != "bema"] == left
    trainer(tmp_path, [callback()], **SAVING).train(resume_from_checkpoint=True)
    assert_same(weights_in(tmp_path / "bema"), uninterrupted)
    assert names(tmp_path) == ["bema", "checkpoint-6"]


def test_a_checkpoint_without_state_restarts_the_average_at_its_step(tmp_path):
    before, after = Recorder(), Recorder()
    trainer(tmp_path, [before], max_steps=4, **SAVING).train()
    with pytest.warns(UserWarning, match="starts again at step 4"):
        trainer(tmp_path, [callback(), after], max_steps=9).train(resume_from_checkpoint=True)
    trajectory = before.trajectory + after.trajectory[1:]
    expected = oracle.average(trajectory, **SETTINGS | {"update_after": 4})
    assert_close(weights_in(tmp_path / "bema"), expected)


def test_other_settings_and_damage_stop_a_resume(tmp_path):
    trainer(tmp_path, [callback()], max_steps=4, **SAVING).train()
    with pytest.raises(CheckpointError, match="lag was 3"):
        trainer(tmp_path, [callback(lag=4)]).train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-4" / "bema_state" / "rank-00000.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match="truncated"):
        trainer(tmp_path, [callback()]).train(resume_from_checkpoint=True)


def test_a_checkpoint_is_replaced_by_a_later_run_to_the_same_step(uninterrupted, tmp_path):
    trainer(tmp_path, [callback()], max_steps=4, learning_rate=0.5, **SAVING).train()
    trainer(tmp_path, [callback()], max_steps=4, **SAVING | {"save_steps": 4}).train()
    trainer(tmp_path, [callback()]).train(resume_from_checkpoint=True)
    assert_same(weights_in(tmp_path / "bema"), uninterrupted)


def test_save_only_model_leaves_the_state_out(tmp_path):
    trainer(tmp_path, [callback()], max_steps=4, save_only_model=True, **SAVING).train()
    assert "bema_state" not in names(tmp_path / "checkpoint-4")
