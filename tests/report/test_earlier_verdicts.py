"""Runs of the releases that wrote `tuned/`, `tuning.json` and `power/`."""

import json
import math

import pytest

from scale_bema.errors import InputError
from scale_bema.report.summary import read_run
from tests.report.runs import (
    make_pretrain_run,
    make_run,
    said,
    ships,
    write_exports,
    write_trainer_state,
)

NAN = math.nan
LIVE = {"weights": "live", "average": None, "alpha": None, "searched": False, "loss": 1.2}
ALPHA = {"weights": "bema", "average": "slow", "alpha": -0.25, "searched": True, "loss": 1.0}
SHRINK = LIVE | {"weights": "power", "searched": True, "loss": 1.0, "shrink": -0.325}
V1 = {"version": 1, "step": 30, "examples": 8, "best": ALPHA, "trials": [LIVE, ALPHA]}
V2 = V1 | {"version": 2, "metric": "loss", "maximize": False, "best": SHRINK}
V2 |= {"trials": [LIVE | {"shrink": None, "loss": NAN}, SHRINK], "unseen": {"live": 5, "tuned": 4}}


def with_tuning(folder, tuning, step=30):
    (folder / "tuning.json").write_text(json.dumps(tuning))
    return write_exports(folder, tuned=step)


def old_run(tmp_path, losses, **exports):
    return make_run(tmp_path / "run", {30: losses}, exports={"model": 30, "bema": 30} | exports)


@pytest.mark.parametrize(
    ("tuning", "words", "figures"),
    [
        (V1, "BEMA at α = -0.25 of the average slow", "1.0000 against 2.0000"),
        (V2, "the power average with a shrink of -0.325 towards θ₀", "4.0000 against 5.0000"),
    ],
)
def test_both_versions_of_the_tuning_record(tuning, words, figures, tmp_path):
    folder = with_tuning(old_run(tmp_path, {"live": 2, "bema": 3, "tuned": 1}), tuning)
    *lines, evidence = said(folder)
    assert lines == [
        "Finished at step 30 of 30.",
        "Ship RUN/tuned",
        f"It holds {words} at step 30.",
    ]
    assert evidence.endswith(f"the loss of tuned/ is {figures} for the live weights.")
    assert read_run(folder, "run").verdict.trials[1] == (words, 1.0)


@pytest.mark.parametrize(
    ("tuning", "tuned", "maximize", "name"),
    [
        (V1, 6, False, "model"),
        (V2, 6, False, "model"),
        (V2, 5, False, "tuned"),
        (V2, NAN, False, "model"),
        (V2, None, False, "model"),
        (V2, 6, True, "tuned"),
        (V2, 4, True, "model"),
    ],
)
def test_the_test_split_decided(tuning, tuned, maximize, name, tmp_path):
    record = (
        tuning | {"unseen": {"live": 5, "tuned": tuned}} | ({"maximize": True} if maximize else {})
    )
    assert ships(with_tuning(old_run(tmp_path, {"live": 2, "tuned": 1}), record)) == name


@pytest.mark.parametrize(
    ("losses", "exports", "name"),
    [
        ({"ema": 3, "bema": 1}, {}, "bema"),
        ({"ema": 1, "bema": 3}, {}, "model"),
        ({"bema": NAN}, {}, "model"),
        ({"live": NAN, "bema": 5}, {}, "bema"),
        ({}, {}, "model"),
        ({"ema": 1}, {"bema": {"step": 30, "weights": "ema"}}, "bema"),
        ({"bema": 3, "power": 1}, {"power": 30}, "power"),
        ({"bema": 1, "power": 3}, {"power": 30}, "model"),
        ({"bema": 3, "power": 1}, {"power": 20}, "model"),
        ({"bema": 3, "power": 1}, {"power": {"step": 30, "checkpoints": [20, 30]}}, "model"),
    ],
)
def test_without_tuning(losses, exports, name, tmp_path):
    assert ships(old_run(tmp_path, {"live": 2} | losses, **exports)) == name


@pytest.mark.parametrize(("recorded", "exported"), [(20, 20), (30, 20), (20, 30)])
def test_the_tuning_of_an_earlier_end_does_not_count(recorded, exported, tmp_path):
    folder = old_run(tmp_path, {"live": 2, "bema": 1})
    assert ships(with_tuning(folder, V2 | {"step": recorded}, exported)) == "bema"


def test_the_record_counted_skipped_steps_and_the_folder_did_not(tmp_path):
    how = {"exports": {"model": 30, "bema": 29}, "rows": {4: {"train/skipped": 1}}}
    assert ships(with_tuning(make_run(tmp_path / "run", **how), V2, 29)) == "tuned"


@pytest.mark.parametrize(
    ("losses", "tracker", "name"),
    [
        ({}, "30", "power"),
        ({"live": 2, "power": 3}, "30\r\n", "iter_0000030"),
        ({"live": 2, "power": 3}, "20", None),
    ],
)
def test_a_pretrain_run(losses, tracker, name, tmp_path):
    how = {"tracker": tracker, "exports": {"bema": 30, "power": 30}}
    assert ships(make_pretrain_run(tmp_path / "run", {30: losses}, **how)) == name


def test_a_callbacks_folder(tmp_path):
    write_exports(tmp_path, bema={"step": 30, "weights": "ema"})
    assert said(tmp_path)[1:] == [
        "Ship RUN/bema",
        "It holds the EMA at step 30.",
        "No figure compares bema/ with the live weights.",
    ]
    write_trainer_state(tmp_path, 30, eval_loss=2, eval_bema_loss=3)
    assert said(tmp_path)[1].startswith("Use the live weights")
    write_trainer_state(tmp_path / "checkpoint-30", 30)
    assert ships(tmp_path) == "checkpoint-30"

    with_tuning(write_exports(tmp_path, bema_best=20), V2 | {"step": 20}, 20)
    assert ships(tmp_path) == "tuned" and said(tmp_path)[2].endswith("at step 20.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "At version: .* 1 or 2"),
        ({"step": "30"}, "At step: .* integer"),
        ({"unseen": [1.0]}, "At unseen"),
        ({"trials": [LIVE | {"loss": "low"}]}, "At trials.0.loss"),
        (None, "At its top level"),
    ],
)
def test_a_wrong_tuning_record(change, message, tmp_path):
    folder = with_tuning(old_run(tmp_path, {}), change and V2 | change)
    with pytest.raises(InputError, match=f"tuning.json is damaged. {message}"):
        read_run(folder, "run")
