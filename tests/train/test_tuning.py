"""Tuning and extra averages in the trainer."""

import json

import pytest

from scale_bema.cli.main import main
from tests.train.runs import assert_same_weights, curve, flags, refusal, run

pytestmark = pytest.mark.slow

EXTRA = ["--bema.extra", "{slow: {update_freq: 3}, twice: {method: dema, decay: 0.5}}"]


def test_extra_averages_resume_and_are_tuned_after_the_run_is_over(inputs, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    losses = run(2, flags(inputs, whole, *EXTRA, "--bema.tune_examples", 3))
    assert set(losses) == {"live", "ema", "bema", "slow/ema", "slow/bema", "twice/dema", "tuned"}

    run(2, flags(inputs, parts, *EXTRA, "--exit_after_steps", 4))
    assert "extra was ['slow', 'twice']" in refusal(2, flags(inputs, parts, "--bema"))
    assert "tuned" not in run(2, flags(inputs, parts, *EXTRA))
    assert run(2, flags(inputs, parts, *EXTRA, "--bema.tune_examples", 3)) == losses
    assert curve(parts, "eval/live/loss") == {6: pytest.approx(losses["live"])}
    assert curve(parts, "eval/tuned/loss") == {6: losses["tuned"]}
    for name in ("bema", "tuned"):
        assert_same_weights(parts / name, whole / name)

    record = json.loads((whole / "tuning.json").read_text())
    best = record["best"]
    assert best["loss"] == min(trial["loss"] for trial in record["trials"])
    assert {trial["average"] for trial in record["trials"]} == {None, "slow", "twice"}
    choice = ["--weights", best["weights"]]
    choice += ["--average", best["average"]] if best["average"] else []
    choice += [f"--alpha={best['alpha']}"] if best["searched"] else []
    assert main(["export", str(whole), "--output_dir", str(tmp_path / "out"), *choice]) == 0
    assert_same_weights(tmp_path / "out", whole / "tuned")

    # Tuning leaves bema/ standard, and checks its choice on the first four examples alone.
    plain = run(2, flags(inputs, tmp_path / "plain", "--bema", "--data.max_eval_examples", 4))
    assert plain.items() <= record["unseen"].items()
    assert_same_weights(tmp_path / "plain/bema", whole / "bema")


def test_tuning_must_leave_examples_to_check_on(inputs, tmp_path):
    assert "takes 7 of the 7" in refusal(1, flags(inputs, tmp_path, "--bema.tune_examples", 7))
