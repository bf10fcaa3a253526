"""The folder that Megatron's `pretrain` leaves under `--save`."""

import json

import pytest

from scale_bema.report.advice import advise
from scale_bema.report.run import read_run
from tests.report.runs import make_run

BETTER = {"live": 2, "bema": 3, "power": 1}


def pretrain_run(tmp_path, held_out, *, tracker="30", planned=30, **how):
    folder = make_run(tmp_path / "run", held_out, checkpoints=(), **how)
    (folder / "config.yaml").unlink()
    (folder / "bema_run.json").write_text(json.dumps({"version": 1, "steps": planned}))
    (folder / "latest_checkpointed_iteration.txt").write_text(tracker)
    for name in ("iter_0000020", "iter_0000030", "iter_0000030.copy"):
        (folder / name).mkdir()
    return read_run(folder, "run")


@pytest.mark.parametrize(
    ("losses", "exports", "end"),
    [
        (BETTER, {"bema": 30, "power": 30}, "for the live weights; they are in RUN/power"),
        ({"live": 2, "power": 1}, {"bema": 30}, "for the live weights; they are in RUN/bema"),
        ({"live": 2, "power": 3}, {"bema": 30}, "best average; they are in RUN/iter_0000030"),
        (BETTER, {"bema": 30, "power": 20}, "is not exported; they are in RUN/iter_0000030"),
    ],
)
def test_it_names_a_folder_that_holds_the_weights(losses, exports, end, tmp_path):
    run = pretrain_run(tmp_path, {30: losses}, exports=exports)
    assert advise(run).sentence.replace(str(run.folder), "RUN").endswith(end)
    assert run.status == "Finished at step 30 of 30."


@pytest.mark.parametrize(("exported_at", "folder"), [(30, "power"), (20, "iter_0000030")])
def test_without_a_last_validation_it_names_what_the_run_shipped(exported_at, folder, tmp_path):
    run = pretrain_run(tmp_path, {20: BETTER}, exports={"bema": 30, "power": exported_at})
    assert advise(run).location.text == str(run.folder / folder)


@pytest.mark.parametrize("tracker", ["20", "20\r\n"])
def test_a_checkpoint_beyond_the_tracker_does_not_count(tracker, tmp_path):
    run = pretrain_run(tmp_path, {20: BETTER, 30: BETTER}, tracker=tracker, exports={})
    assert advise(run).location.text == str(run.folder / "iter_0000020")
    assert run.status == "Not finished: logged up to step 30 of 30."


def test_skipped_iterations_do_not_age_an_export(tmp_path):
    run = pretrain_run(tmp_path, {}, exports={"bema": 29}, rows={7: {"train/skipped": 1}})
    assert run.status == "Finished at step 30 of 30."


def test_a_run_that_exited_early_is_not_finished(tmp_path):
    run = pretrain_run(tmp_path, {}, planned=50, exports={"bema": 30})
    assert run.status == "Not finished: logged up to step 30 of 50."
