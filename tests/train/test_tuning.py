"""Tuning and extra averages in the trainer."""

import contextlib
import io
import json
import re
import shutil

import pytest

from scale_bema.cli.main import main
from tests.engines.deepspeed.launch import on_ranks
from tests.train.runs import assert_same_weights, curve, flags, launch, refusal, run, write_sums

pytestmark = pytest.mark.slow

EXTRA = ["--bema.extra", "{slow: {update_freq: 3}, twice: {method: dema, decay: 0.5}}"]
UNTUNED = ["--bema", "--bema.tune", "false"]


def test_extra_averages_resume_and_are_tuned(inputs, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    losses = run(2, flags(inputs, whole, *EXTRA, "--bema.tune_examples", 3))
    assert set(losses) == {
        "live",
        "ema",
        "bema",
        "power",
        "slow/ema",
        "slow/bema",
        "twice/dema",
        "tuned",
    }

    run(2, flags(inputs, parts, *EXTRA, "--exit_after_steps", 4))
    assert "extra was ['slow', 'twice']" in refusal(2, flags(inputs, parts, "--bema"))
    assert "tuned" not in run(2, flags(inputs, parts, *EXTRA, "--bema.tune", "false"))
    shutil.rmtree(parts / "checkpoints/step-00000006")  # it has no power average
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
    searched = "alpha" if best["shrink"] is None else "shrink"
    choice += [f"--{searched}={best[searched]}"] if best["searched"] else []
    assert main(["export", str(whole), "--output_dir", str(tmp_path / "out"), *choice]) == 0
    assert_same_weights(tmp_path / "out", whole / "tuned")

    # Tuning leaves bema/ standard, and checks its choice on the first four examples alone.
    plain = run(2, flags(inputs, tmp_path / "plain", *UNTUNED, "--data.max_eval_examples", 4))
    assert set(plain) == {"live", "ema", "bema"} and not (tmp_path / "plain/tuned").exists()
    assert plain.items() <= record["unseen"].items()
    assert_same_weights(tmp_path / "plain/bema", whole / "bema")


def test_tuning_must_leave_examples_to_check_on(inputs, tmp_path):
    assert "takes 7 of the 7" in refusal(1, flags(inputs, tmp_path, "--bema.tune_examples", 7))


def _printing(argv):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert isinstance(launch(argv), dict)
    return printed.getvalue()


def printed_by(argv, ranks=1):
    return on_ranks(ranks, _printing, argv)[0]


def test_by_default_a_run_ends_by_saying_what_to_ship(inputs, tmp_path):
    write_sums(tmp_path / "test.jsonl", 40, start=100)
    folder = tmp_path / "run"
    more = ["--bema.update_freq=1", "--steps=40", "--lr=0.05"]
    more += ["--data.eval", tmp_path / "test.jsonl"]
    printed = printed_by(flags(inputs, folder, *more))
    record = json.loads((folder / "tuning.json").read_text())
    live, tuned = record["unseen"]["live"], record["unseen"]["tuned"]
    assert record["examples"] == 10 and len(record["trials"]) <= 12
    assert any(trial["shrink"] for trial in record["trials"])
    assert "12 bytes for each local weight" in printed

    # At this rate, rounding decides which weights win. tests/hook/test_shipping.py has each ending.
    *_, before, ship, gain = printed.splitlines()
    figures = [curve(folder, f"eval/{name}/loss")[40] for name in ("bema", "live")]
    warning = re.search("bema is worse .* {:.4f} against {:.4f}".format(*figures), before)
    assert bool(warning) == (figures[0] > figures[1])
    assert ship.startswith(f"Ship {folder}/{'tuned' if tuned <= live else 'model'},")
    assert gain.startswith("On the 30 held-out") and f"{tuned:.4f}" in gain
    assert gain.endswith(f"gain of {live - tuned:.4f}.") == (tuned < live)


def test_a_run_that_is_over_is_tuned_without_a_power_average(inputs, tmp_path):
    run(1, flags(inputs, tmp_path, *UNTUNED))
    losses = run(1, flags(inputs, tmp_path, "--bema"))
    assert set(losses) == {"live", "ema", "bema", "tuned"}
    assert curve(tmp_path, "eval/tuned/loss") == {6: losses["tuned"]}


def test_tuned_weights_of_an_earlier_end_are_named(inputs, tmp_path):
    run(1, flags(inputs, tmp_path, "--bema"))
    printed = printed_by(flags(inputs, tmp_path, *UNTUNED, "--steps", 8))
    assert f"{tmp_path}/tuned is left from step 6." in printed


@pytest.mark.parametrize("theirs", ["tuned/notes.txt", "tuned/scale_bema.json", "tuning.json"])
def test_the_users_own_files_are_left_alone(theirs, inputs, tmp_path):
    run(1, flags(inputs, tmp_path, *UNTUNED))
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("{}")
    printed = printed_by(flags(inputs, tmp_path, "--bema", "--steps", 8), ranks=2)
    assert f"Tuning was skipped: {tmp_path / theirs.split('/')[0]}" in printed
    assert (tmp_path / theirs).read_text() == "{}"
    assert not list(tmp_path.glob("tuned/*.safetensors"))


def test_with_one_held_out_example_the_power_average_is_shipped(inputs, tmp_path):
    folder, alone = tmp_path / "run", tmp_path / "alone"
    printed = printed_by(flags(inputs, folder, "--bema", "--data.max_eval_examples", 1))
    assert "Tuning was skipped: one held-out example" in printed
    assert printed.splitlines()[-1].startswith(f"Ship {folder}/power")
    assert set(run(1, flags(inputs, alone, "--bema.method", "power"))) == {"live", "power", "tuned"}
    assert_same_weights(folder / "power", alone / "bema")
    assert main(["export", str(folder), "--weights=power", f"--output_dir={tmp_path}/out"]) == 0
    assert_same_weights(tmp_path / "out", alone / "bema")
