"""Which checkpoint a launch goes on from: damaged ones, and `--resume_from`."""

import json
import shutil
from pathlib import Path

import pytest

from scale_bema.cli.main import main
from tests import SAMPLES
from tests.train import runs
from tests.train.runs import BEMA, assert_same_run, cut_at, saved_steps

pytestmark = pytest.mark.slow


def step(folder, number):
    return folder / f"checkpoints/step-{number:08d}"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_damaged_checkpoints_are_set_aside_and_change_no_bit(inputs, whole, tmp_path, capsys):
    folder = cut_at(6, whole, tmp_path / "run")
    (step(folder, 6) / "state/manifest.json").write_bytes(b"")
    flip(step(folder, 5) / "bema/rank-00001.safetensors")  # found after the weights are loaded
    flip(step(folder, 4) / "state/rank-00001.safetensors")
    shutil.rmtree(step(folder, 3) / "bema")
    (step(folder, 2) / "state/rank-00000.safetensors").unlink()
    (folder / "checkpoints/damaged/step-00000006").mkdir(parents=True)  # from an earlier requeue
    damaged = {number: contents(step(folder, number)) for number in range(2, 7)}
    capsys.readouterr()
    runs.run(2, runs.flags(inputs, folder, *BEMA))
    assert_same_run(folder, whole)
    output = capsys.readouterr().out
    assert "Resuming after step 1," in output and "step-00000004/state/rank-00001" in output
    for number, before in damaged.items():
        aside = folder / f"checkpoints/damaged/step-{number:08d}{'.2' * (number == 6)}"
        assert contents(aside) == before and f"set aside in {aside}." in output


def test_parts_that_are_whole_but_misplaced_are_damage(inputs, whole, tmp_path, capsys):
    folder = cut_at(5, whole, tmp_path / "run")
    shutil.copytree(step(folder, 4) / "bema", step(folder, 5) / "bema", dirs_exist_ok=True)
    mixed = f"{step(folder, 5) / 'bema'} belongs to another checkpoint."
    assert main(["export", str(step(folder, 5)), "--output_dir", str(tmp_path / "out")]) == 2
    assert mixed in capsys.readouterr().err
    shutil.copytree(step(folder, 1), step(folder, 100))
    runs.run(2, runs.flags(inputs, folder, *BEMA))
    assert_same_run(folder, whole)
    output = capsys.readouterr().out
    assert mixed in output and "Resuming after step 4," in output
    assert f"{step(folder, 100)} is misnamed: it holds step 1." in output


def cut(path):
    path.write_bytes(path.read_bytes()[:50])


@pytest.mark.parametrize("command", [["export"], ["average", "--method=mean"]])
@pytest.mark.parametrize(
    ("first_release", "name", "harm"),
    [
        (False, "config.json", flip),
        (False, "tokenizer.json", Path.unlink),
        (True, "config.json", cut),
        (True, "tokenizer.json", cut),
    ],
)
def test_a_damaged_config_or_tokenizer_is_not_exported(
    whole, command, first_release, name, harm, tmp_path, capsys
):
    source = SAMPLES / "chat-run-v1/run" if first_release else whole
    newest = max(source.glob("checkpoints/step-*"))
    file = shutil.copytree(newest, tmp_path / "run" / newest.name) / "model_files" / name
    harm(file)
    assert main([*command, str(tmp_path / "run"), "--output_dir", str(tmp_path / "out")]) == 2
    assert f"{file} is " in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_last_good_checkpoint_may_be_from_before_any_step_or_average(inputs, tmp_path):
    """Under fp16 the first steps are skipped, so that checkpoint has no optimizer state."""
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 20}, "zero_optimization": {"stage": 2}}
    (tmp_path / "ds.json").write_text(json.dumps(fp16))
    more = ["--deepspeed_config", tmp_path / "ds.json", "--steps", 9]
    runs.run(1, runs.flags(inputs, tmp_path / "cut", *more, "--exit_after_steps", 1))
    shutil.copytree(tmp_path / "cut", tmp_path / "whole")
    runs.run(1, runs.flags(inputs, tmp_path / "whole", *more, "--bema"))
    skipped = runs.curve(tmp_path / "whole", "train/skipped")
    assert 1 in skipped and 8 not in skipped
    argv = runs.flags(inputs, tmp_path / "cut", *more, "--bema")
    runs.run(1, [*argv, "--exit_after_steps", 7])
    flip(step(tmp_path / "cut", 8) / "bema/rank-00000.safetensors")
    runs.run(1, argv)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_without_a_good_checkpoint_nothing_is_changed(inputs, whole, tmp_path):
    folder = cut_at(2, whole, tmp_path / "run")
    shards = [step(folder, number) / "state/rank-00001.safetensors" for number in (1, 2)]
    for shard in shards:
        flip(shard)
    before = contents(folder)
    message = runs.refusal(2, runs.flags(inputs, folder, *BEMA))
    assert all(f"{shard} is damaged" in message for shard in shards)
    assert "no good checkpoint" in message
    # Another run's checkpoints are not this one's to move.
    branch = runs.flags(inputs, tmp_path / "branch", *BEMA, "--resume_from", folder)
    assert f"{shards[1]} is damaged" in runs.refusal(2, branch)
    assert contents(folder) == before


def test_the_same_resume_from_goes_on_from_the_runs_own_newest(inputs, whole, tmp_path, capsys):
    source = shutil.copytree(step(whole, 2), tmp_path / "source")
    argv = runs.flags(inputs, tmp_path / "run", *BEMA, "--exit_after_steps", 1)
    runs.run(2, [*argv, "--resume_from", source])
    shutil.rmtree(source)
    runs.run(2, argv)
    for value in (step(whole, 2), step(tmp_path / "run", 3), tmp_path / "typo"):
        assert f"--resume_from is {value}" in runs.refusal(1, [*argv, "--resume_from", value])
    runs.run(2, [*argv, "--resume_from", step(tmp_path / "run", 4)])  # obeyed, as it is the newest
    capsys.readouterr()
    runs.run(2, [*argv, "--resume_from", "source/"], cwd=tmp_path)
    assert "takes the place of --resume_from source/" in capsys.readouterr().out
    assert runs.run(2, [*argv, "--resume_from", step(tmp_path / "run", 4)])
    runs.assert_same_weights(tmp_path / "run/bema", whole / "bema")
    assert saved_steps(tmp_path / "run") == ["step-00000005", "step-00000006"]
