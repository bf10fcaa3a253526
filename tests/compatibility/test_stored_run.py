"""Runs' folders as earlier releases stored them. Both trained on the inputs in run-v1.

- run-v1: 2 ZeRO-3 ranks, stopped at step 4 of 6. Beside it is standard BEMA at steps 4 and 6.
- run-v2: finished at step 4 with that release's defaults, so with a power average beside method
  "bema", and with tuned/ and tuning.json.
"""

import shutil
from functools import partial

import pytest

from tests import SAMPLES, oracle
from tests.engines.deepspeed.launch import on_ranks
from tests.train import plain
from tests.train.runs import (
    assert_same_weights,
    assert_weights,
    curve,
    export,
    launch,
    record,
    refusal,
    run,
)

SAMPLE, TUNED = SAMPLES / "run-v1", SAMPLES / "run-v2"
COMMAND = [
    *("--bema", "--model", "model", "--data.train", "train.jsonl", "--data.eval", "test.jsonl"),
    *("--global_batch_size", 5, "--lr", 0.01, "--adam_eps", 1e-4, "--snapshot.enabled", "false"),
    *("--output_dir", "run"),
]


def plain_trajectory():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SAMPLE / "model")
    return plain.train(model, SAMPLE, [0.01] * 6, 5)[1]


@pytest.fixture(scope="module")
def trajectory():
    return on_ranks(1, plain_trajectory)[0]


def test_its_checkpoint_exports(tmp_path):
    assert_same_weights(export(SAMPLE / "run", tmp_path), SAMPLE / "bema-at-4", tolerance=1e-6)


@pytest.mark.slow
def test_by_its_command_it_gains_a_power_average_and_is_tuned(trajectory, tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    more = ["--bema.update_freq", 2, "--bema.extra", "{twice: {method: dema}}", "--steps", 6]
    config = copy / "run/config.yaml"
    config.write_text(config.read_text().replace("max_length: 1024", "max_length: 999"))
    run(1, [*COMMAND, *more], cwd=copy)
    assert "max_length: 999" in config.read_text()  # Its checkpoint does not have the length.
    assert list(curve(copy / "run", "train/loss")) == [1, 2, 3, 4, 5, 6]
    out = export(copy / "run", tmp_path / "out", "--weights=standard")
    assert_same_weights(out, SAMPLE / "bema-at-6", tolerance=1e-5)
    assert_weights(export(copy / "run", out, "--weights=power"), oracle.power(trajectory[4:], 17))
    assert record(copy / "run/bema")["verdict"]["trials"]
    assert_same_weights(export(copy / "run", out), copy / "run/bema")


@pytest.mark.slow
def test_it_goes_on_from_its_own_config_whose_resume_from_counts_as_the_same(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "copy")
    config = tmp_path / "copy/run/config.yaml"
    config.write_text(config.read_text().replace("resume_from: null", "resume_from: old/run"))
    argv = ["--config", config, "--output_dir", config.parent, "--model", tmp_path / "copy/model"]
    assert "--resume_from is other" in refusal(1, [*argv, "--resume_from", "other"])
    run(1, ["--config", config, "--exit_after_steps", "null"], cwd=tmp_path / "copy")
    assert_same_weights(tmp_path / "copy/run/bema", SAMPLE / "bema-at-6", tolerance=1e-5)
    assert list(curve(tmp_path / "copy/run", "train/loss")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_under_its_old_default_name_it_is_not_started_again(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    (copy / "runs").mkdir()
    (copy / "run").rename(copy / "runs/model-0f1ae4b4")
    errors = on_ranks(2, launch, COMMAND[:-2], copy)
    assert all("give --output_dir runs/model-0f1ae4b4." in str(error) for error in errors)
    assert [path.name for path in (copy / "runs").iterdir()] == ["model-0f1ae4b4"]


@pytest.mark.slow
def test_a_tuned_run_exports(trajectory, tmp_path):
    old = TUNED / "run"
    assert_weights(export(old, tmp_path), oracle.power(trajectory[:5], 17))
    assert_same_weights(export(old, tmp_path, "--weights=standard"), old / "bema", tolerance=1e-6)
    assert_same_weights(export(old, tmp_path, "--alpha=2"), old / "tuned", tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "steps"), [(COMMAND, 4), (["--config", "run/config.yaml"], 6)], ids=["command", "file"]
)
def test_a_tuned_run_goes_on_with_its_whole_state(argv, steps, trajectory, tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy", ignore=shutil.ignore_patterns("run"))
    folder, past = shutil.copytree(TUNED / "run", copy / "run"), trajectory[: steps + 1]
    run(1, [*argv, "--steps", steps], cwd=copy)
    assert list(curve(folder, "train/loss")) == [*range(1, steps + 1)]
    out = export(folder, tmp_path / "out", "--weights=power")
    assert_weights(out, oracle.power(past, 17))
    assert_weights(export(folder, out, "--weights=standard"), oracle.average(past, update_freq=1))

    mix = record(folder / "bema")["mix"]
    assert "power" in mix
    assert_weights(folder / "bema", oracle.mix(past, mix, update_freq=1))
    assert_same_weights(export(folder, out), folder / "bema")
    assert_same_weights(folder / "tuned.old1", TUNED / "run/tuned")
    assert not (folder / "tuned").exists() and not (folder / "tuning.json").exists()


@pytest.mark.slow
def test_its_default_folder_is_named_before_a_setting_without_effect_is_refused(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    (copy / "runs").mkdir()
    (copy / "run").rename(copy / "runs/model-0f1ae4b4")
    command = [*COMMAND[:-2], "--min_lr", 0]  # A new run at a constant rate would refuse it.
    assert "give --output_dir runs/model-0f1ae4b4" in refusal(1, command, partial(launch, cwd=copy))
