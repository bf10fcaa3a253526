"""The sentence on which weights to use."""

import json
import math
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from scale_bema.errors import InputError
from scale_bema.report.advice import advise
from scale_bema.report.run import LIVE, TUNED, Run, Weights, read_run
from scale_bema.run_folder.tuning_record import TuningRecord, read_record
from tests.report.runs import make_run, trial, tuning

NAN = math.nan
ALL = {"model": 30, "bema": 30, "tuned": 30}
EXPORT = "scale-bema export RUN/checkpoints/step-000000"


def sentence(tmp_path, held_out, **how):
    folder = make_run(tmp_path / "run", held_out, **how)
    return advise(read_run(folder, "run")).sentence.replace(str(folder), "RUN")


@pytest.mark.parametrize(
    ("losses", "start", "end"),
    [
        (
            {"ema": 3, "bema": 1},
            "the BEMA weights",
            "2.0000 for the live weights; they are in RUN/bema",
        ),
        (
            {"ema": 3, "bema": 4, "tuned": 3},
            "the live",
            "3.0000 for the best average; they are in RUN/model",
        ),
        ({"ema": 2, "bema": 2, "tuned": 2}, "the live", "RUN/model"),
        ({}, "the live", "(no average was evaluated); they are in RUN/model"),
        ({"bema": NAN, "ema": -math.inf}, "the live", "has a finite one); they are in RUN/model"),
        ({"live": NAN, "bema": 5}, "the BEMA", "is not finite); they are in RUN/bema"),
        (
            {"bema": 1.999999},
            "the BEMA",
            "1.999999 against 2.000000 for the live weights; they are in RUN/bema",
        ),
        (
            {"ema": 1, "bema": 3},
            "the EMA",
            f"{EXPORT}30 --weights=ema --output_dir=RUN/step-30-ema",
        ),
        ({"ema": 1}, "the EMA", "RUN/bema"),
        ({"dema": 1}, "the DEMA", "RUN/bema"),
        ({"ema": 1, "bema": 3, "tuned": 1}, "the tuned weights (BEMA at α = -0.25)", "RUN/tuned"),
        (
            {"bema": 1.5, "-x/bema": 1},
            "the BEMA weights of the average -x",
            "--weights=bema --average=-x --output_dir=RUN/step-30--x-bema",
        ),
    ],
)
def test_a_finished_run(losses, start, end, tmp_path):
    said = sentence(tmp_path, {30: {"live": 2} | losses}, exports=ALL, tuning=tuning(30))
    assert said.startswith(f"Use {start}") and said.endswith(end), said


GOOD = {"live": 2, "ema": 3, "bema": 1}


@pytest.mark.parametrize(
    ("unseen", "start", "end"),
    [
        ({"bema": 6, "tuned": 7}, "the live", "RUN/model"),
        ({"bema": 6, "tuned": 4}, "the tuned", "RUN/tuned"),
        ({"bema": 6, "tuned": NAN, "slow/ema": 4}, "the EMA weights of the average slow", "ema"),
    ],
)
def test_the_examples_that_chose_have_no_say(unseen, start, end, tmp_path):
    record = tuning(30) | {"unseen": {"live": 5} | unseen}
    said = sentence(tmp_path, {30: GOOD | {"tuned": 0.5}}, exports=ALL, tuning=record)
    assert said.startswith(f"Use {start}") and said.endswith(end), said
    assert "5.0000" in said and "took no part in tuning" in said


def test_a_run_that_was_extended_has_stale_folders_and_tuning(tmp_path):
    held_out = {30: GOOD | {"tuned": 0.5}, 40: GOOD}
    how = {"exports": ALL, "tuning": tuning(30), "steps": 45, "checkpoints": [30, 40]}
    said = sentence(tmp_path, held_out, **how)
    assert said.endswith(f"{EXPORT}40 --weights=bema --output_dir=RUN/step-40-bema")


def test_a_kill_between_two_exports_leaves_an_old_average(tmp_path):
    assert f"{EXPORT}30" in sentence(tmp_path, {30: GOOD}, exports={"model": 30, "bema": 20})


def test_an_average_does_not_count_skipped_steps(tmp_path):
    how = {"exports": {"model": 30, "bema": 29}, "rows": {4: {"train/skipped": 1}}}
    assert sentence(tmp_path, {30: GOOD}, **how).endswith("RUN/bema")


def test_a_preempted_run_has_not_evaluated_its_checkpoint(tmp_path):
    said = sentence(tmp_path, {10: GOOD}, steps=15, checkpoints=[10, 15], exports={})
    assert said.startswith("Use the live weights of step 15, since no average was compared")
    assert said.endswith(f"{EXPORT}15 --weights=live --output_dir=RUN/step-15-live")


def test_a_diverged_run_goes_back(tmp_path):
    held_out = {20: GOOD, 30: dict.fromkeys(GOOD, NAN)}
    assert f"{EXPORT}20 --weights=bema" in sentence(tmp_path, held_out, checkpoints=[20, 30])


def test_deleted_weights(tmp_path):
    losses = {"live": 2, "ema": 1, "bema": 3, "tuned": 0.5}
    said = sentence(tmp_path / "a", {30: losses}, tuning=tuning(30, "slow"))
    assert "--weights=bema --average=slow --alpha=-0.25 " in said
    said = sentence(tmp_path / "b", {30: losses}, checkpoints=[])
    assert said.endswith("which is no longer saved; they are in RUN/model")
    said = sentence(tmp_path / "c", {30: losses}, checkpoints=[], exports={"bema": 30})
    assert said.startswith("This folder holds no weights to recommend")


@given(
    losses=st.dictionaries(
        st.sampled_from([TUNED, *map(Weights, ["ema", "bema"]), Weights("dema", "slow")]),
        st.sampled_from([1.0, 2.0, 3.0, NAN]),
    ),
    exports=st.dictionaries(st.sampled_from([*ALL]), st.sampled_from([20, 30])),
    has_checkpoint=st.booleans(),
)
def test_an_average_is_recommended_only_if_it_beat_the_live_weights(
    losses, exports, has_checkpoint
):
    run = Run("run", Path("run"), held_out={30: {LIVE: 2.0} | losses}, last_step=30)
    run.exports, run.tuning = exports, TypeAdapter(TuningRecord).validate_python(tuning(30))
    run.checkpoints = {30: Path("checkpoint")} if has_checkpoint else {}
    advice = advise(run)
    assert advice.weights in (None, LIVE) or (advice.step, losses[advice.weights]) == (30, 1.0)
    if has_checkpoint:
        assert (advice.weights == LIVE) == (1.0 not in losses.values())


def test_a_folders_name_stays_one_word_in_the_command(tmp_path):
    folder = make_run(tmp_path / "it's $(x); a run", {30: GOOD}, exports={})
    assert shlex.split(advise(read_run(folder, "run")).location.text)[2:] == [
        str(folder / "checkpoints/step-00000030"),
        "--weights=bema",
        f"--output_dir={folder}/step-30-bema",
    ]


def test_status_and_resumes(tmp_path):
    folder = make_run(tmp_path / "run", {}, planned=50, resumes=[5, 20, 10, 10, 25])
    assert read_run(folder, "").resumes == [5, 10, 25]
    assert read_run(folder, "").status == "Not finished: logged up to step 30 of 50."
    (folder / "stopped").touch()
    assert read_run(folder, "").status.startswith("Stopped at step 30 of 50")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('\n{"step": 31,}\n{"step": 32, "train/lo')
    assert read_run(folder, "").status.endswith(". 1 line(s) of metrics.jsonl could not be read.")


def test_tuned_weights_that_are_the_live_ones_do_not_count_as_an_average(tmp_path):
    folder = make_run(tmp_path / "run", {30: {"live": 1.0, "power": 1.25, "tuned": 1.0}})
    assert "1.0000 against 1.2500 for the best average" in advise(read_run(folder, "")).sentence


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has format 3"),
        ({"step": "30"}, "At step: .* integer"),
        ({"best": trial("live", 0.1)}, "`best`"),
        ({"unseen": [1.0]}, "At unseen"),
        ({"trials": [trial("bema", 1, searched=True)]}, "At trials.0"),
        ({"trials": [trial("live", 1), trial("live", 10**400)]}, "At trials.1.loss"),
        ({"trials": [trial("best", 1)]}, "At trials.0"),
    ],
)
def test_a_wrong_tuning_record(change, message, tmp_path):
    (tmp_path / "tuning.json").write_text(json.dumps(tuning(30) | change))
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)
