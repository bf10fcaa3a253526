"""Stopping, being killed, and going on."""

import errno
import json
import os
import resource
import signal
import sys

import pytest
import torch.distributed as dist

from scale_bema.checkpoint import claim
from scale_bema.cli.main import main as cli
from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train import runs
from tests.train.runs import BEMA, assert_same_run, cut_at, saved_steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "more",
    [
        pytest.param(["--lr_decay_style", "cosine"], id="zero3-fp32"),
        pytest.param(["--zero_stage", 2, "--precision", "bf16"], id="zero2-bf16"),
        pytest.param(["--zero_stage", 0, "--precision", "fp16", "--steps", 8], id="zero0-fp16"),
    ],
)
def test_stops_before_at_and_after_update_after_change_no_bit(more, inputs, tmp_path):
    more = [*BEMA, "--model", inputs / "dropout", "--eval_every", 3, *more]
    runs.run(2, runs.flags(inputs, tmp_path / "whole", *more))
    for _ in range(3):
        assert (
            runs.run(2, runs.flags(inputs, tmp_path / "cut", *more, "--exit_after_steps=1")) is None
        )
        assert (tmp_path / "cut/stopped").exists()
    runs.run(2, runs.flags(inputs, tmp_path / "cut", *more))
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert len(saved_steps(tmp_path / "cut")) == 2
    assert not (tmp_path / "cut/stopped").exists()


@pytest.mark.parametrize(("world_size", "stage"), [(3, 3), (1, 2)])
def test_goes_on_in_another_layout(world_size, stage, inputs, whole, tmp_path):
    folder = cut_at(4, whole, tmp_path / "run")
    argv = runs.flags(inputs, folder, "--bema.update_after", 2, "--zero_stage", stage)
    # Neither the global batch nor update_freq is given: both come from the checkpoint.
    at = argv.index("--global_batch_size")
    runs.run(world_size, argv[:at] + argv[at + 2 :])
    assert_same_run(folder, whole, tolerance=1e-5)


def launch_and_signal(argv, number, step):
    """The last rank alone gets a signal, during `step`."""
    from scale_bema.train import loop

    step_seed = loop.step_seed

    def signalling(seed, now):
        if now == step and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), number)
        return step_seed(seed, now)

    loop.step_seed = signalling
    return runs.launch(argv)


def test_a_signal_on_one_rank_saves_and_stops_all(inputs, whole, tmp_path):
    argv = runs.flags(inputs, tmp_path, *BEMA)
    assert on_ranks(2, launch_and_signal, argv, signal.SIGTERM, 2) == [None, None]
    assert on_ranks(2, launch_and_signal, argv, signal.SIGUSR1, 5) == [None, None]
    assert saved_steps(tmp_path) == ["step-00000002", "step-00000005"]
    runs.run(2, argv)
    assert_same_run(tmp_path, whole)


def launch_and_die(argv, victim, module, function):
    """Rank `victim` is killed on its first call of a function."""
    import scale_bema.train.trainer  # noqa: F401

    if dist.get_rank() == victim:
        owner = sys.modules[f"scale_bema.{module}"]
        setattr(owner, function, lambda *args: os.kill(os.getpid(), signal.SIGKILL))
    return runs.launch(argv)


@pytest.mark.parametrize(
    "moment",
    [
        (1, "checkpoint.store", "write"),
        (0, "checkpoint.atomic", "_replace"),
        (0, "train.trainer", "export"),
    ],
    ids=str,
)
def test_a_kill_during_a_save_or_an_export_loses_nothing(moment, inputs, whole, tmp_path):
    folder = cut_at(4, whole, tmp_path / "run")
    argv = runs.flags(inputs, folder, *BEMA, "--keep_checkpoints", 1, "--save_every", 1)
    with pytest.raises(RankFailed) as failure:
        on_ranks(2, launch_and_die, argv, *moment)
    assert "KeyError" not in str(failure.value)
    assert not (folder / "bema").exists()
    runs.run(2, argv)
    assert_same_run(folder, whole)
    assert saved_steps(folder) == ["step-00000006"]


def launch_on_a_full_disk(argv):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return runs.launch(argv)


@pytest.mark.parametrize("background", [True, False])
def test_a_failed_write_on_one_rank_is_named_on_all(background, inputs, whole, tmp_path):
    folder = cut_at(1, whole, tmp_path / "run")
    argv = runs.flags(inputs, folder, *BEMA, "--keep_checkpoints", 1)
    argv += ["--save_every", 2, "--async_save", background]
    message = runs.refusal(2, argv, launch_on_a_full_disk)
    assert "rank 1" in message and os.strerror(errno.EFBIG) in message
    assert saved_steps(folder) == ["step-00000001"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([*BEMA, "--lr", 0.5], "lr was 0.01 and is now 0.5"),
        ([*BEMA, "--bema.lag", 4], "bema.lag was 10.0 and is now 4.0"),
        ([*BEMA, "--data.max_length", 20], "training data differs"),
        ([*BEMA, "--steps", 3], "past the end"),
        ([], "it had --bema"),
    ],
)
def test_another_run_never_overwrites_a_folder(more, message, inputs, whole):
    before = {path: path.read_bytes() for path in whole.rglob("*") if path.is_file()}
    assert message in runs.refusal(1, runs.flags(inputs, whole, *more))
    assert {path: path.read_bytes() for path in whole.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["model", "bema", "merged"])
def test_a_folder_with_other_results_is_refused(name, inputs, whole, tmp_path):
    runs.export(whole, tmp_path / name)
    assert "not a run of this trainer" in runs.refusal(2, runs.flags(inputs, tmp_path, "--lora"))
    runs.assert_same_weights(tmp_path / name, whole / "bema")


def test_a_second_job_is_refused_on_all_ranks(inputs, tmp_path):
    with claim.locked(tmp_path):
        assert "Another job" in runs.refusal(2, runs.flags(inputs, tmp_path))
    assert not [*tmp_path.iterdir()]


def test_averaging_can_start_on_resume(inputs, whole, tmp_path, capsys):
    runs.run(2, runs.flags(inputs, tmp_path, "--exit_after_steps", 2))
    runs.run(2, runs.flags(inputs, tmp_path, "--bema.update_freq", 2))
    assert "no BEMA state, so the average starts at step 2" in capsys.readouterr().out
    runs.assert_same_weights(tmp_path / "bema", whole / "bema")


def test_a_new_run_can_branch_from_a_checkpoint(inputs, whole, tmp_path):
    source = whole / "checkpoints/step-00000004"
    runs.run(2, runs.flags(inputs, tmp_path, *BEMA, "--resume_from", source, "--lr", 0))
    assert list(runs.curve(tmp_path, "train/loss")) == [5, 6]
    assert cli(["export", str(source), "--weights=live", f"--output_dir={tmp_path / 'then'}"]) == 0
    runs.assert_same_weights(tmp_path / "model", tmp_path / "then")


@pytest.mark.parametrize(("kind", "name"), [("bema", "bema"), ("live", "model")])
def test_the_export_command_equals_the_trainers_export(kind, name, whole, tmp_path):
    argv = [f"--weights={kind}", f"--output_dir={tmp_path}", "--max_file_bytes=9000"]
    assert cli(["export", str(whole), *argv]) == 0
    runs.assert_same_weights(tmp_path, whole / name)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for file in ("config.json", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / file).read_bytes() == (whole / name / file).read_bytes()


@pytest.mark.parametrize(("weights", "first"), [("bema", 3), ("standard", 4)])
def test_the_export_command_warns_before_the_first_update(weights, first, whole, tmp_path):
    early = str(whole / f"checkpoints/step-{first - 1:08d}")
    with pytest.warns(UserWarning, match=f"first comes at step {first}"):
        runs.export(early, tmp_path / "early", "--weights", weights)
    assert cli(["export", early, "--weights=live", f"--output_dir={tmp_path / 'live'}"]) == 0
    runs.assert_same_weights(tmp_path / "early", tmp_path / "live")


def test_another_optimizer_in_the_deepspeed_json_is_refused(inputs, tmp_path):
    def command(folder, optimizer, *more):
        (tmp_path / "ds.json").write_text(json.dumps({"optimizer": optimizer}))
        return runs.flags(
            inputs, tmp_path / folder, "--deepspeed_config", tmp_path / "ds.json", *more, adam=False
        )

    sgd = {"type": "SGD", "params": {"momentum": 0.9}}
    runs.run(1, command("run", sgd, "--exit_after_steps", 1))
    other = {"type": "SGD", "params": {"momentum": 0.5}}
    assert "momentum was 0.9 and is now 0.5" in runs.refusal(1, command("run", other))
    adam = command("new", {"type": "AdamW"}, "--resume_from", tmp_path / "run")
    assert "optimizer.type was sgd and is now adamw" in runs.refusal(1, adam)
