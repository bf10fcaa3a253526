"""Folders and settings that `scale-bema average` cannot use. It says why, and writes nothing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from scale_bema.errors import CheckpointError
from scale_bema.export.weights import open_weights
from tests.posthoc.folders import average, command, random_run, record, refusal, weights, write

SHARD, INDEX = "model-00001-of-00004.safetensors", "model.safetensors.index.json"


@pytest.fixture
def run(tmp_path):
    random_run(tmp_path / "run", [0, 5, 10, 15], sharded=True)
    return tmp_path / "run"


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def only(folder, name):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / name).touch()


DAMAGE = {
    f"{SHARD} cannot be read: No such file": lambda folder: (folder / SHARD).unlink(),
    f"has shards, but no {INDEX}": lambda folder: (folder / INDEX).unlink(),
    f"{SHARD} is incomplete": lambda folder: cut(folder / SHARD, -1),
    f"{SHARD} is incomplete or damaged": lambda folder: cut(folder / SHARD, 0),
    f"{INDEX} is not valid JSON": lambda folder: cut(folder / INDEX, 20),
    "has no weight_map": lambda folder: (folder / INDEX).write_text('{"weight_map": [1]}'),
    "lacks a, which its index lists": lambda f: save_file({"z": torch.ones(1)}, f / SHARD),
    "config.json does not hold": lambda folder: (folder / "config.json").write_text("[]"),
    "has no model.safetensors": lambda folder: only(folder, "config.txt"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_last_checkpoint_is_named_and_can_be_left_out(run, message, tmp_path):
    DAMAGE[message](run / "checkpoint-15")
    said = refusal(run)
    assert str(run / "checkpoint-15") in said and message in said and "--last_step 10" in said
    assert average(run, tmp_path / "out", last_step=10)


def test_every_damaged_checkpoint_is_named_at_once(tmp_path):
    random_run(tmp_path / "run", [0, 20])
    for step in range(1, 13):
        (tmp_path / f"run/checkpoint-{step}").mkdir()
    said = refusal(tmp_path / "run")
    assert all(f"checkpoint-{step} is incomplete" in said for step in range(1, 11))
    assert "either: 11, 12." in said and "--last_step" not in said


def test_a_last_checkpoint_that_the_trainer_did_not_finish(run, tmp_path):
    (run / "checkpoint-10/trainer_state.json").write_text("{}")
    status, said = command(run, tmp_path / "out")
    assert "checkpoint-15, which is not finished" in said
    assert status == 0 and record(tmp_path / "out")["step"] == 10
    wanted = "checkpoint-15 is incomplete: it has no trainer_state.json"
    assert wanted in refusal(run, "--last_step=15")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(3, 7)}, "its a has shape (3, 7), not (7, 3)"),
        ({"a": torch.ones(7, 3, dtype=torch.int8)}, "its a is quantised"),
        ({"b": None}, "it lacks b"),
        ({"c": torch.ones(1)}, "it also has c"),
    ],
)
def test_a_checkpoint_of_another_model(run, change, message):
    tensors = weights(run / "checkpoint-5") | change
    write(run / "checkpoint-7", {key: value for key, value in tensors.items() if value is not None})
    assert f"checkpoint-7 does not match checkpoint-15: {message}" in refusal(run)


@pytest.mark.parametrize(
    ("value", "method"), [(torch.nan, "bema"), (torch.inf, "power"), (torch.inf, "mean")]
)
def test_the_checkpoint_that_diverged_is_named(run, value, method):
    save_file({"a": torch.full((7, 3), value)}, run / "checkpoint-10" / SHARD)
    assert f"a holds NaN or infinity in {run / 'checkpoint-10'}" in refusal(run, "--method", method)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--update_after 6", "checkpoint-6, which is not there. The nearest is checkpoint-5"),
        ("--update_after 15", "no checkpoint after step 15"),
        ("--update_after -1", "cannot be negative"),
        ("--update_after 5 --initial base", "Give only one"),
        ("--update_freq 4", "at a multiple of 4 steps"),
        ("--update_freq 0", "at least 1"),
        ("--last_step 11", "The nearest is checkpoint-10"),
        ("--initial ./nowhere", "./nowhere is not a folder"),
        ("--method dema --alpha 1", 'Only method "bema"'),
        ("--gamma 3", "--gamma does not apply to --method bema"),
        ("--shrink 0.1", "--shrink does not apply to --method bema"),
        ("--last 2", 'Only method "mean" or "wsm"'),
        ("--method power --alpha 1", "--alpha does not apply"),
        ("--method power --decay 0.9", "--decay does not apply"),
        ("--method power --update_freq 5", "--update_freq does not apply"),
        ("--method power --initial base", "needs no --initial"),
        ("--method power --gamma -1", "gamma cannot be negative"),
        ("--method power --shrink nan", "shrink must be finite"),
        ("--method mean --initial base", "--initial does not apply"),
        ("--method wsm --update_after 5", "--update_after does not apply"),
        ("--method wsm --gamma 3", "--gamma does not apply"),
        ("--method mean --last 0", "--last is from 1 to 4"),
        ("--method mean --last 5", "--last is from 1 to 4"),
        ("--alpha nan", "finite"),
        ("--decay 1", "below 1"),
        ("--lag 0 --multiplier 0.1", "(t = 5)"),
    ],
)
def test_settings(run, flags, message):
    assert message in refusal(run, *flags.split())


def test_folders_that_are_no_run(run, tmp_path):
    assert "Name the folder above it" in refusal(run / "checkpoint-5")
    assert "No such file" in refusal(tmp_path / "missing")
    (tmp_path / "ours/checkpoints/step-00000005").mkdir(parents=True)
    assert "step-00000005 is incomplete" in refusal(tmp_path / "ours", "--method=mean")
    shutil.rmtree(run / "checkpoint-0")
    assert all(way in refusal(run) for way in ("--initial", "--update_after 5", "--method power"))
    (run / "checkpoint-15/config.json").write_text(json.dumps({"quantization_config": {}}))
    assert "quantised" in refusal(run)
    (run / "checkpoint-05").mkdir()
    assert "are the same step" in refusal(run)


def test_other_entries_are_ignored(run, tmp_path):
    for name in ("tmp-checkpoint-20", "checkpoint-best", "runs"):
        (run / name).mkdir()
    (run / "checkpoint-20.tar").touch()
    assert average(run, tmp_path / "out")


def test_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    first = average(run, tmp_path / "out")
    for target in (tmp_path / "out", run, run / "checkpoint-5", run / "checkpoint-20"):
        assert command(run, target, "--alpha", 1)[0] == 2
    torch.testing.assert_close(weights(tmp_path / "out"), first, rtol=0, atol=0)


def test_a_checkpoint_that_a_running_trainer_rotates_away(run):
    piece = open_weights(run / "checkpoint-5").tensors["b"]
    shutil.rmtree(run / "checkpoint-5")
    with pytest.raises(CheckpointError, match=r"checkpoint-5.* was deleted"):
        piece.read((slice(0, 5),))
