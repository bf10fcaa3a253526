"""When the report prints a run's verdict, and what it says in its place."""

import math
import os
import shlex

import pytest

from scale_bema.errors import InputError
from scale_bema.report.records import read_log
from scale_bema.report.summary import read_run
from tests.report.runs import (
    MIX,
    make_pretrain_run,
    make_run,
    said,
    shipped,
    ships,
    verdict,
    write_exports,
    write_trainer_state,
)

FINISHED, UNFINISHED = "Finished at step 30 of 30.", "Not finished: logged up to step 30 of 30."
SKIP = {7: {"train/skipped": 1}}
MERGED = shipped(folder="merged")


def backdate(folder):
    os.utime(folder / "bema/scale_bema.json", (0, 0))


def test_the_verdict_is_printed_whatever_the_curves_say(tmp_path):
    folder = make_run(tmp_path / "run", {30: {"live": 1, "bema": 2, "slow/bema": 0.5}})
    run = read_run(folder, "run")
    assert (run.status, run.verdict, run.lines) == (FINISHED, verdict(), verdict().lines(folder))


@pytest.mark.parametrize(
    ("exports", "how", "name"),
    [
        ({"model": 30, "bema": shipped(29)}, {"rows": SKIP}, "bema"),
        ({"model": 30, "bema": MERGED, "merged": {"step": 30, **MIX}}, {"lora": True}, "merged"),
        ({"model": 30}, {"bema": False, "rows": SKIP}, "model"),
        (
            {"model": 30, "merged": {"step": 30, "weights": "live"}},
            {"bema": False, "lora": True},
            "merged",
        ),
    ],
)
def test_finished_runs(exports, how, name, tmp_path):
    folder = make_run(tmp_path / "run", exports=exports, **how)
    assert said(folder)[:2] == [FINISHED, f"Ship RUN/{name}"]


@pytest.mark.parametrize(
    ("exports", "how", "left"),
    [
        ({}, {}, []),
        ({"model": 30}, {}, []),
        ({"model": 30, "bema": shipped(20)}, {}, ["bema"]),
        ({"model": 30, "bema": 20, "tuned": 20}, {}, ["bema", "tuned"]),
        ({"model": 20, "bema": shipped()}, {}, ["model"]),
        ({"model": 30, "bema": shipped()}, {"rows": SKIP}, []),
        ({"model": 30, "bema": MERGED}, {}, []),
        ({"model": 30, "bema": MERGED, "merged": {"step": 20, **MIX}}, {}, ["merged"]),
        # A second tuning of the same step was killed between the two folders.
        ({"model": 30, "bema": MERGED, "merged": {"step": 30, **MIX, "mix": {"live": 1}}}, {}, []),
        ({"model": 30, "merged": 20}, {"bema": False, "lora": True}, ["merged"]),
        ({"model": 30, "bema": {"step": "30"}}, {}, []),
    ],
)
def test_a_kill_during_the_end_leaves_nothing_to_ship(exports, how, left, tmp_path):
    folder = make_run(tmp_path / "run", exports=exports, **how)
    status, *lines = said(folder)
    assert (status, ships(folder)) == (UNFINISHED, None)
    assert lines[:-3] == [f"RUN/{name} is left from step 20." for name in left]
    assert "the same command resumes it" in lines[-2]


@pytest.mark.parametrize("steps", [15, 30, 45])
def test_an_extended_or_redone_run_does_not_ship_its_earlier_end(steps, tmp_path):
    folder = make_run(tmp_path / "run", steps=steps, planned=30 if steps < 30 else 50)
    assert ships(folder) is None
    (folder / "stopped").touch()
    assert ships(folder) is None and said(folder)[0].startswith(f"Stopped at step {steps} of")


def test_steps_may_have_been_skipped_before_the_log_began(tmp_path):
    folder = make_run(tmp_path / "run", start=10, exports={"model": 30, "bema": shipped(27)})
    assert said(folder)[0] == FINISHED
    backdate(folder)
    assert said(folder)[0] == UNFINISHED
    assert ships(write_exports(folder, bema=shipped(19))) is None


@pytest.mark.parametrize(
    ("how", "flags"),
    [({}, []), ({"bema": False}, ["--weights=live"]), ({"lora": True}, ["--merge_adapter"])],
)
def test_the_command_exports_the_newest_checkpoint(how, flags, tmp_path):
    folder = make_run(tmp_path / "it's $(x); a run", checkpoints=[10, 20], exports={}, **how)
    assert shlex.split(read_run(folder, "run").lines[-1].partition(": ")[2]) == [
        *("scale-bema", "export", str(folder / "checkpoints/step-00000020")),
        *(f"--output_dir={folder}/step-20", *flags),
    ]


def test_a_later_line_replaces_a_steps_loss(tmp_path):
    with (make_run(tmp_path / "run", steps=3) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "train/loss": 9}\n')
    log = read_log(tmp_path / "run")
    assert (list(log.steps), list(log.losses)) == ([1, 2, 3], [4, 9, 2])


def test_status_and_resumes(tmp_path):
    folder = make_run(tmp_path / "run", planned=50, resumes=[5, 20, 10, 10, 25, 30])
    assert read_run(folder, "").resumes == [5, 10, 25]
    assert said(folder)[0] == "Not finished: logged up to step 30 of 50."
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('\n{"step": 31,}\n{"step": 32, "train/lo')
    assert said(folder)[0].endswith(". 1 line(s) of metrics.jsonl could not be read.")
    diverged = make_run(tmp_path / "nan", rows={30: {"train/loss": math.nan}}, exports={})
    assert said(diverged)[0].startswith("The training loss is not finite at step 30 of 30")


def test_a_pretrain_run(tmp_path):
    folder = make_pretrain_run(tmp_path / "run", exports={"bema": shipped(29)}, rows=SKIP)
    assert said(folder)[:2] == [FINISHED, "Ship RUN/bema"]
    write_exports(folder, bema=shipped(20))
    assert said(folder)[:2] == [UNFINISHED, "RUN/bema is left from step 20."]
    assert not any("scale-bema export" in line for line in said(folder))


def test_a_pretrain_run_that_exited_early_has_a_verdict_until_it_goes_on(tmp_path):
    record = shipped(why_untuned="the run stopped before its end", trials=[], test=None)
    folder = make_pretrain_run(tmp_path / "run", planned=50, exports={"bema": record})
    assert (said(folder)[0], ships(folder)) == ("Not finished: logged up to step 30 of 50.", None)
    (folder / "stopped").touch()
    status, ship, _, why = said(folder)
    assert status.startswith("Stopped at step 30 of 50") and ship == "Ship RUN/bema"
    assert why == "Nothing was tuned: the run stopped before its end."
    assert ships(write_exports(folder, bema=shipped(20))) is None


def test_a_folder_with_no_log(tmp_path):
    run = read_run(write_exports(tmp_path, bema=shipped()), "run")
    assert (run.status, run.lines) == ("No losses are logged here.", verdict().lines(tmp_path))


def test_a_trainers_best_step_counts_until_training_goes_on(tmp_path):
    write_trainer_state(tmp_path / "checkpoint-30", 10)
    assert said(tmp_path) == [
        "Logged up to step 30.",
        "This folder has no verdict on the last step.",
    ]
    write_exports(tmp_path, bema=shipped(20))
    write_trainer_state(tmp_path, 30)  # `save_state`, after training
    assert ships(tmp_path) == "bema"
    backdate(tmp_path)
    assert ships(tmp_path) is None and "RUN/bema is left from step 20." in said(tmp_path)
    for step in (30, 35):  # the end need not have a checkpoint
        backdate(write_exports(tmp_path, bema=shipped(step)))
        assert ships(tmp_path) == "bema"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": "30"}, "At step: .* integer"),
        ({"step": 20}, "not of the step of those weights"),
        ({"weights": None}, "At weights"),
        ({"trials": [["live"]]}, "At trials.0"),
        ({"test": {"examples": 3}}, "At test.score"),
        ([], "At its top level"),
    ],
)
def test_an_edited_verdict(change, message, tmp_path):
    record = shipped()
    record["verdict"] = change and record["verdict"] | change
    with pytest.raises(InputError, match=f"bema/scale_bema.json .*{message}"):
        read_run(write_exports(tmp_path, bema=record), "run")


@pytest.mark.parametrize("name", ["elsewhere", "", "a\0b"])
def test_a_verdict_cannot_name_a_folder_without_those_weights(name, tmp_path):
    assert ships(write_exports(tmp_path, bema=shipped(folder=name))) is None


def test_a_withdrawn_verdict_ships_nothing(tmp_path):
    run = read_run(write_exports(tmp_path, bema=shipped() | {"verdict": None}), "run")
    assert run.verdict is None and not any(line.startswith("Ship") for line in run.lines)
