"""How a `pretrain_gpt` run ends, and what it does about the weights of earlier ones."""

import errno
import os
import shutil

import pytest

from scale_bema.report.summary import read_run
from tests import SAMPLES
from tests.contract.suite import assert_same
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import BEMA, STEPS, assert_ships, pretrain, record, weights
from tests.ranks import RankFailed

pytestmark = [pytest.mark.slow, runs.needs_entry]

CONSTANT = "--lr-decay-style constant --override-opt-param-scheduler"
RECORDS = {"attempts.jsonl", "metrics.jsonl", "abandoned", "bema_run.json"}
SHIPPED = {"bema", "megatron/bema"}
SET_ASIDE = {"bema.old1", "megatron/bema.old1"}


def outputs(folder):
    """All that is neither Megatron's own nor a record of the launches."""
    names = {
        str(path.relative_to(folder)) for path in [*folder.iterdir(), *folder.glob("megatron/*")]
    }
    return {
        name
        for name in names - RECORDS - {"megatron", ".lock"}
        if not name.startswith(("iter_", "latest_"))
    }


def last_lines(log):
    """From the one line that names the folder to ship."""
    _, ending = log.split("\nShip ")
    return f"Ship {ending}".splitlines()


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("finished"), f"{data} {BEMA} {CONSTANT}"
    pretrain(folder, flags, 1)
    return folder, flags


@pytest.mark.parametrize("split", ["80,15,5", "80,20,0"])
def test_the_default_method_ships_a_mix_in_two_forms_and_says_so_last(
    split, data, tmp_path, capsys
):
    pretrain(tmp_path, f"{data} {BEMA} --split {split} --eval-iters 8", 1)
    log = capsys.readouterr().out
    assert ("on test set" in log) == (split == "80,15,5")
    assert outputs(tmp_path) == SHIPPED
    stated = record(tmp_path / "bema")
    assert stated["mix"].keys() == {"power", "wide", "live", "initial"}
    assert stated["mix"] == record(tmp_path / "megatron/bema")["mix"]
    assert_ships(tmp_path, runs.expected(tmp_path))

    verdict, test = stated["verdict"], stated["verdict"]["test"]
    assert (verdict["selection_examples"], test["examples"]) == (8, 24)
    assert len(verdict["trials"]) <= 16
    ship, holds, gain = last_lines(log)
    assert (ship, holds) == (
        f"Ship {tmp_path / 'bema'}",
        f"It holds {verdict['weights']} at step 8.",
    )
    assert f"a gain of {test['gain']:.4f} ± {test['standard_error']:.4f}" in gain
    assert f"--pretrained-checkpoint {tmp_path / 'megatron/bema'}, with" in log

    # The two splits are the batches of Megatron's own last validation.
    losses = dict(runs.megatrons_numbers(log)[1])
    live = (8 * dict(verdict["trials"])["the live weights"] + 24 * test["live"]) / 32
    assert live == pytest.approx(float(losses["iteration 8 on validation set"]), rel=1e-6)


def test_megatrons_test_split_can_see_the_shipped_weights(finished, tmp_path, capsys):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    pretrain(tmp_path, f"{finished[1]} --bema-evaluate bema", 1)
    alone = f"--pretrained-checkpoint {tmp_path}/megatron/bema --skip-train"
    pretrain(tmp_path / "unused", f"{finished[1].replace(BEMA, '')} {alone}", 1)
    _, losses = runs.megatrons_numbers(capsys.readouterr().out)
    first, second = (loss for where, loss in losses if where.endswith("test set"))
    assert first == second and record(tmp_path / "bema")["weights"] == "mix"


def test_without_validation_it_ends_after_megatrons_last_checkpoint(data, tmp_path, capsys):
    pretrain(tmp_path, f"{data} {BEMA} --eval-iters 0 --save-interval 5", 1)
    assert last_lines(capsys.readouterr().out)[1:] == [
        "It holds the power average at step 8.",
        "Nothing was tuned: Megatron did not validate the last iteration.",
    ]
    assert read_run(tmp_path, "run").status == f"Finished at step {STEPS} of {STEPS}."


def test_an_early_exit_ships_the_untuned_average(data, tmp_path, capsys):
    pretrain(tmp_path, f"{data} {BEMA} --bema-gamma 2 --exit-interval 4", 1)  # just validated
    assert last_lines(capsys.readouterr().out) == [
        f"Ship {tmp_path / 'bema'}",
        "It holds the power average at step 4.",
        "Nothing was tuned: the run stopped before its end.",
    ]
    assert_ships(tmp_path, runs.expected(tmp_path, gamma=2))
    assert read_run(tmp_path, "run").status.startswith(f"Stopped at step 4 of {STEPS}")


@pytest.mark.parametrize(("interval", "selection"), [(4, 4), (100, 0)])
def test_one_validation_batch_tunes_only_with_an_earlier_one(interval, selection, data, tmp_path):
    pretrain(tmp_path, f"{data} {BEMA} --eval-iters 1 --eval-interval {interval}", 1)
    verdict = record(tmp_path / "bema")["verdict"]
    assert (verdict["selection_examples"], verdict["test"]["examples"]) == (selection, 4)
    assert verdict["why_untuned"] == (
        None if selection else "the held-out data is too small to split"
    )
    assert_ships(tmp_path, runs.expected(tmp_path))


def test_the_splits_cover_several_validation_sets(data, tmp_path, capsys):
    one, three = data.split()[2:5:2]
    flags = f"--train-data-path {one} --valid-data-path {one} {three} --multiple-validation-sets"
    flags += " --full-validation --micro-batch-size 1 --global-batch-size 1 --eval-interval 100"
    pretrain(tmp_path, f"{flags} --seq-length 128 --max-position-embeddings 128 {BEMA}", 1)
    verdict, last = record(tmp_path / "bema")["verdict"], runs.rows(tmp_path)[-1]
    sizes = verdict["selection_examples"], verdict["test"]["examples"]
    assert sizes[0] == sum(sizes) // 4
    total = (
        sizes[0] * dict(verdict["trials"])["the live weights"] + sizes[1] * verdict["test"]["live"]
    )
    assert total / sum(sizes) == pytest.approx(last["eval/live/loss"], rel=1e-6)
    assert last["eval-0/live/loss"] != pytest.approx(last["eval-1/live/loss"], rel=1e-3)
    assert_ships(tmp_path, runs.expected(tmp_path))


def _on_a_full_disk(folder, flags):
    from megatron.training import checkpointing

    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpointing.save_checkpoint = fail  # the loop has its own reference, so only ours fails
    runs.entry(folder, flags)


def test_there_is_no_verdict_until_the_megatron_checkpoint_is_written(finished, tmp_path):
    with pytest.raises(RankFailed, match="No space left"):
        launch(1, _on_a_full_disk, tmp_path, finished[1])
    assert not outputs(tmp_path) & SHIPPED
    assert read_run(tmp_path, "run").status.startswith("Not finished")
    pretrain(tmp_path, finished[1], 1)
    assert outputs(tmp_path) == SHIPPED
    assert_ships(tmp_path, weights(finished[0] / "megatron/bema"))


def test_an_extended_run_replaces_its_own_weights(finished, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    pretrain(tmp_path, f"{finished[1]} --train-iters 10", 1)
    assert outputs(tmp_path) == SHIPPED
    assert record(tmp_path / "bema")["verdict"]["step"] == 10
    assert_ships(tmp_path, runs.expected(tmp_path))


@pytest.mark.parametrize("start", ["--load {}/nothing --seed 5", "--ckpt-step 4"])
def test_a_run_from_an_earlier_step_sets_the_weights_aside_at_once(start, finished, tmp_path):
    first, flags = finished
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    with pytest.raises(RankFailed):
        pretrain(tmp_path, f"{flags} {start.format(tmp_path)} --clip-grad 0.1", 1, kill_at=6)
    assert runs.rows(tmp_path)[-1]["step"] == 5
    assert outputs(tmp_path) == SET_ASIDE
    pretrain(tmp_path, f"{flags} --clip-grad 0.1", 1)
    assert outputs(tmp_path) == SHIPPED | SET_ASIDE
    assert_ships(tmp_path, runs.expected(tmp_path))
    assert record(tmp_path / "bema.old1") == record(first / "bema")
    assert_same(weights(tmp_path / "megatron/bema.old1"), weights(first / "megatron/bema"))


def test_an_export_elsewhere_leaves_no_other_runs_weights_under_save(finished, tmp_path, capsys):
    folder, target = tmp_path / "run", tmp_path / "to ship"
    shutil.copytree(finished[0], folder)
    pretrain(folder, f"{finished[1]} --load {tmp_path}/nothing --bema-export-to '{target}'", 1)
    assert last_lines(capsys.readouterr().out)[0] == f"Ship {target}"
    assert outputs(folder) == SET_ASIDE | {"megatron/bema"}
    assert record(target)["verdict"]["step"] == STEPS


def _with_weights_that_may_round_otherwise(folder, flags):
    """The sample's state knows the bits of its weights, which another kind of CPU changes."""
    from scale_bema.integrations.megatron_lm import saved_state

    saved_state._matches_loaded_weights = lambda bema, folder: True
    runs.entry(folder, flags)


def test_a_folder_of_the_second_release_resumes_and_leaves_nothing_stale(data, tmp_path):
    """The sample has that release's state and records, from these flags, but no weights."""
    pretrain(tmp_path, f"{data} {CONSTANT} --train-iters 4", 1)
    shutil.copytree(SAMPLES / "pretrain-v2", tmp_path, dirs_exist_ok=True)
    stale = outputs(tmp_path)
    assert stale >= {"tuned", "power", "tuning.json", "megatron/tuned", "megatron/power", *SHIPPED}
    launch(1, _with_weights_that_may_round_otherwise, tmp_path, f"{data} {BEMA} {CONSTANT}")
    assert outputs(tmp_path) == SHIPPED | {f"{name}.old1" for name in stale}
    assert record(tmp_path / "bema")["mix"].keys() >= {"power", "wide"}
    assert_ships(tmp_path, runs.expected(tmp_path))
    assert read_run(tmp_path, "run").status == f"Finished at step {STEPS} of {STEPS}."
