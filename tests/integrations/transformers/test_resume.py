"""The average goes wherever the Trainer's checkpoints go."""

import pytest
from transformers import TrainerCallback

from scale_bema.errors import CheckpointError, InputError
from tests import oracle
from tests.contract.suite import SETTINGS, assert_close, assert_same
from tests.integrations.transformers.trainers import (
    Killed,
    Recorder,
    assert_tuned,
    callback,
    kill,
    names_in,
    record_in,
    standard,
    trainer,
    weights_in,
)
from tests.parallel.other_job import is_locked, other_job

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    trainer(folder, [callback()]).train()
    return weights_in(folder / "bema")


def test_resume_equals_the_uninterrupted_run(uninterrupted, tmp_path):
    trainer(tmp_path / "a", [callback()], max_steps=4, **SAVING).train()
    assert names_in(tmp_path / "a") == ["bema", "checkpoint-4"]
    moved = (tmp_path / "a" / "checkpoint-4").rename(tmp_path / "moved")
    trainer(tmp_path / "b", [callback()]).train(str(moved))
    assert_same(weights_in(tmp_path / "b" / "bema"), uninterrupted)


@pytest.mark.parametrize(
    ("place", "left"),
    [
        ("scale_bema.checkpoint.integrity.write_json", [".bema-checkpoint", "checkpoint-2"]),
        ("transformers.trainer.rotate_checkpoints", ["checkpoint-2", "checkpoint-4"]),
    ],
    ids=["while the state is written", "once the Trainer has written"],
)
def test_a_kill_during_a_save_loses_nothing(place, left, uninterrupted, tmp_path, monkeypatch):
    trainer(tmp_path, [callback()], max_steps=2, **SAVING).train()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(place, kill)
        trainer(tmp_path, [callback()], **SAVING).train(resume_from_checkpoint=True)
    assert [name for name in names_in(tmp_path) if name != "bema"] == left
    trainer(tmp_path, [callback()], **SAVING).train(resume_from_checkpoint=True)
    assert_same(weights_in(tmp_path / "bema"), uninterrupted)
    assert names_in(tmp_path) == ["bema", "checkpoint-6"]


def test_a_checkpoint_without_state_restarts_the_average_at_its_step(tmp_path):
    before, after = Recorder(), Recorder()
    trainer(tmp_path, [before], max_steps=4, **SAVING).train()
    with pytest.warns(UserWarning, match="starts again at step 4"):
        trainer(tmp_path, [standard(), after], max_steps=9).train(resume_from_checkpoint=True)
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
    assert "bema_state" not in names_in(tmp_path / "checkpoint-4")


def test_a_second_run_sets_the_first_ones_weights_aside_at_its_start(uninterrupted, tmp_path):
    trainer(tmp_path, [callback()]).train()
    killer = TrainerCallback()
    killer.on_step_begin = kill
    with pytest.warns(UserWarning, match=r"another run.*bema\.old1"), pytest.raises(Killed):
        trainer(tmp_path, [callback(), killer]).train()
    assert names_in(tmp_path) == ["bema.old1"]

    record = Recorder()
    trainer(tmp_path, [callback(), record], max_steps=4).train()
    assert names_in(tmp_path) == ["bema", "bema.old1"]
    assert_tuned(tmp_path, record)
    assert_same(weights_in(tmp_path / "bema.old1"), uninterrupted)


def test_an_extended_run_replaces_its_own_weights(uninterrupted, tmp_path):
    trainer(tmp_path, [callback()], max_steps=4, **SAVING).train()
    trainer(tmp_path, [callback()], **SAVING).train(resume_from_checkpoint=True)
    assert names_in(tmp_path) == ["bema", "checkpoint-6"]
    assert record_in(tmp_path)["verdict"]["step"] == 6
    assert_same(weights_in(tmp_path / "bema"), uninterrupted)


def test_a_run_killed_while_tuning_is_finished_by_a_resume(tmp_path):
    """It ends with an epoch. In the middle of one, a resumed Trainer would make one more step."""
    record, settings = Recorder(), {"max_steps": 32, "save_strategy": "epoch"}
    killed = trainer(tmp_path, [callback(), record], **settings)
    killed.prediction_step = kill
    with pytest.raises(Killed):
        killed.train()
    assert names_in(tmp_path) == ["checkpoint-32"]
    for _ in range(2):  # and a finished run may be resumed again
        trainer(tmp_path, [callback()], **settings).train(resume_from_checkpoint=True)
        assert names_in(tmp_path) == ["bema", "checkpoint-32"]
        assert_tuned(tmp_path, record)


def test_the_folder_is_locked_while_the_trainer_trains(tmp_path):
    seen = []

    class Probe(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(is_locked(tmp_path))

    short = trainer(tmp_path, [callback(), Probe()], max_steps=1)
    with other_job(tmp_path), pytest.raises(InputError, match="Another job"):
        short.train()
    short.train()
    assert seen == [True] and not is_locked(tmp_path)
