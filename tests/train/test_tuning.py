"""The end of a run: tuning, extra averages, and the folders and lines that it leaves."""

import contextlib
import io
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from scale_bema.report.summary import read_run
from tests.engines.deepspeed.launch import on_ranks
from tests.ranks import RankFailed
from tests.train.runs import (
    BEMA,
    assert_same_run,
    assert_same_weights,
    curve,
    export,
    flags,
    launch,
    record,
    refusal,
    run,
    write_sums,
)

pytestmark = pytest.mark.slow

EXTRA = ["--bema.extra", "{slow: {update_freq: 3}, twice: {method: dema, decay: 0.5}}"]
UNTUNED = ["--bema.tune", "false"]


@pytest.fixture
def lora(tmp_path_factory):
    """Flags with enough held-out examples for a fit to win."""
    held_out = tmp_path_factory.mktemp("data") / "test.jsonl"
    write_sums(held_out, 120, start=100)
    return ["--lora", *BEMA, "--data.eval", held_out]


def folders(run):
    return {path.parent.name: record(path.parent) for path in run.glob("*/scale_bema.json")}


def test_extra_averages_resume_and_are_tuned(inputs, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    losses = run(2, flags(inputs, whole, *EXTRA, "--bema.tune_examples", 3))
    assert set(losses) == {"live", "bema", "slow/bema", "twice/bema"}

    run(2, flags(inputs, parts, *EXTRA, "--exit_after_steps", 4))
    assert "extra was ['slow', 'twice']" in refusal(2, flags(inputs, parts, "--bema"))
    assert run(2, flags(inputs, parts, *EXTRA, "--bema.tune_examples", 3)) == losses
    assert curve(parts, "eval/slow/bema/loss") == {6: losses["slow/bema"]}
    assert_same_run(parts, whole)

    verdict = record(whole / "bema")["verdict"]
    assert (verdict["selection_examples"], verdict["test"]["examples"]) == (3, 4)
    assert min(verdict["trials"], key=lambda trial: trial[1])[0] == verdict["weights"]
    for name in ("wide[slow]", "dema[twice]"):
        assert any(name in words for words, _ in verdict["trials"])
    assert_same_weights(export(whole, tmp_path / "out"), whole / "bema")


def test_tuning_must_leave_examples_to_test_on(inputs, tmp_path):
    assert "takes 7 of the 7" in refusal(1, flags(inputs, tmp_path, "--bema.tune_examples", 7))


def _observed(argv):
    """What a launch prints, the folders that it writes in turn, and the examples that it scores."""
    from scale_bema.checkpoint import atomic
    from scale_bema.train.evaluation import Evaluator

    written, scored = [], []
    replace, batch_scores = atomic._replace, Evaluator._batch_scores
    atomic._replace = lambda staging, target: (replace(staging, target), written.append(target))
    Evaluator._batch_scores = lambda self, rows: (
        scored.append(len(rows)) or batch_scores(self, rows)
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert isinstance(launch(argv), dict)
    return printed.getvalue(), [path.name for path in written], scored


def observed(argv):
    return on_ranks(1, _observed, argv)[0]


def test_by_default_a_run_ends_with_its_verdict(inputs, tmp_path):
    write_sums(tmp_path / "test.jsonl", 40, start=100)
    folder = tmp_path / "run"
    more = "--bema", "--eval_every", 3, "--data.eval", tmp_path / "test.jsonl"
    printed, written, scored = observed(flags(inputs, folder, *more))
    assert written == ["step-00000006", "model", "bema"]
    assert folders(folder).keys() == {"model", "bema"} and not (folder / "tuning.json").exists()
    assert "The averages take 12 bytes a trained weight." in printed

    verdict = record(folder / "bema")["verdict"]
    trials, test = len(verdict["trials"]), verdict["test"]
    assert scored[:4] == [40] * 4  # two passes for each of two evaluations
    assert trials <= 16 and scored[4 : 4 + trials] == [10] * trials
    assert sum(scored[4 + trials :]) == 3 * 30  # live, the power average and the fit
    ship, holds, gain = printed.splitlines()[-3:]
    assert (ship, holds) == (f"Ship {folder}/bema", f"It holds {verdict['weights']} at step 6.")
    assert gain.startswith("On 30 held-out") and f"{test['score']:.4f} against" in gain
    assert f"a gain of {test['gain']:.4f} ± {test['standard_error']:.4f}" in gain


@pytest.mark.parametrize(
    ("more", "order", "ship"),
    [
        ([], ["model"], "model"),
        (["--lora"], ["model", "merged"], "merged"),
        (["--lora", "--bema"], ["model", "merged", "bema"], "merged"),
    ],
)
def test_the_order_of_the_folders_and_the_one_to_ship(more, order, ship, inputs, tmp_path):
    printed, written, _ = observed(flags(inputs, tmp_path, *more))
    assert written[1:] == order
    assert printed.splitlines()[-3 if "--bema" in more else -1] == f"Ship {tmp_path / ship}"


def test_a_run_that_is_over_can_be_tuned_and_untuned(inputs, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    power = export(whole, tmp_path / "power", "--weights=power")
    assert (
        "Nothing was tuned: bema.tune is off."
        in observed(flags(inputs, folder, *BEMA, *UNTUNED))[0]
    )
    untuned = record(folder / "bema")
    assert (untuned["weights"], untuned["verdict"]["test"]) == ("power", None)
    assert "mix" not in untuned
    assert_same_weights(folder / "bema", power)
    assert_same_weights(export(folder, tmp_path / "out"), power)

    run(2, flags(inputs, folder, *BEMA))
    assert_same_run(folder, whole)
    assert folders(folder).keys() == {"model", "bema"}


def test_an_extension_replaces_every_folder(inputs, lora, tmp_path):
    whole, longer = tmp_path / "whole", tmp_path / "longer"
    run(1, flags(inputs, whole, *lora))
    run(1, flags(inputs, longer, *lora, "--steps", 4))
    run(1, flags(inputs, longer, *lora))
    assert folders(longer) == folders(whole) and record(whole / "bema")["weights"] == "mix"
    for name in ("model", "merged", "bema"):
        assert_same_weights(longer / name, whole / name)
    # The fit of step 4 has gone with its bema/.
    assert (
        record(export(longer / "checkpoints/step-00000004", tmp_path / "out"))["weights"] == "power"
    )


def _killed_at_bema(argv):
    def hook(event, details):
        if event == "os.mkdir" and Path(details[0]).match(".bema.*.partial"):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    return launch(argv)


def test_after_a_kill_the_old_verdict_does_not_pass_for_the_new_merged_models(
    inputs, lora, tmp_path
):
    argv = flags(inputs, tmp_path, *lora)
    run(1, flags(inputs, tmp_path, *lora, *UNTUNED))
    with pytest.raises(RankFailed):
        on_ranks(1, _killed_at_bema, argv)
    assert record(tmp_path / "merged")["weights"] == "mix"
    assert read_run(tmp_path, "run").verdict is None
    run(1, argv)
    assert read_run(tmp_path, "run").verdict.folder == "merged"
    assert record(tmp_path / "bema")["mix"] == record(tmp_path / "merged")["mix"]


def test_the_users_own_files_are_left_alone(inputs, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    theirs = [folder / name for name in ("tuned/notes.txt", "tuning.json", "bema/README.md")]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
    export(whole, folder / "power", "--weights=power")
    run(2, flags(inputs, folder, *BEMA, "--steps", 7))
    assert all(file.read_text() == "{}" for file in theirs)
    steps = {name: each["step"] for name, each in folders(folder).items()}
    assert steps == {"model": 7, "bema": 7, "power": 6}


def test_weights_converted_in_place_stop_an_extension_before_it_trains(inputs, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "model/pytorch_model.bin").write_bytes(b"\0")
    assert "holds pytorch_model.bin" in refusal(1, flags(inputs, folder, *BEMA, "--steps", 7))
    assert max(curve(folder, "train/loss")) == 6


def test_one_held_out_example_tests_the_untuned_average(inputs, tmp_path):
    printed, _, _ = observed(flags(inputs, tmp_path, "--bema", "--data.max_eval_examples", 1))
    assert "Nothing was tuned: the held-out data is too small to split." in printed
    # So early in training, an average lags.
    assert record(tmp_path / "bema")["verdict"]["rejected"] == "the power average"
    assert_same_weights(tmp_path / "bema", tmp_path / "model")
    assert_same_weights(export(tmp_path, tmp_path / "out"), tmp_path / "model")


def test_a_resume_says_when_the_power_average_ends_or_starts(inputs, tmp_path):
    argv = flags(inputs, tmp_path, *BEMA, "--bema.update_after", 0)
    run(1, [*argv, "--steps", 2])
    printed, _, _ = observed([*argv, "--steps", 4, "--bema.method", "bema"])
    assert "power average is dropped: method bema has none" in printed
    assert "are new, and start at step 4: power" in observed(argv)[0]
