"""Launches that start from a run's average: to train on, or to evaluate it."""

import re

import numpy as np
import pytest

from scale_bema.report.summary import read_run
from tests.contract.suite import assert_same
from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm import runs
from tests.integrations.megatron_lm.runs import BEMA, STEPS, pretrain, weights
from tests.posthoc.folders import assert_exports, export, files_in
from tests.posthoc.sharded import PICKLE
from tests.ranks import RankFailed

pytestmark = [pytest.mark.slow, runs.needs_entry]

MASTERS = f"--bf16 --use-distributed-optimizer {runs.NO_DROPOUT}"
SETTINGS = f"{BEMA} --bema-gamma 2 --bema-extra wide gamma=1 --no-bema-tune"
HALF = STEPS // 2


def _entry_with_tokens(folder, flags):
    """Returns the tokens of each training pass."""
    from megatron.core.models.gpt import GPTModel

    forward, seen = GPTModel.forward, []

    def noting(model, **inputs):
        if model.training:
            seen.append(inputs["input_ids"].tolist())
        return forward(model, **inputs)

    GPTModel.forward = noting
    runs.entry(folder, flags)
    return seen


@pytest.fixture(scope="module")
def source(data, tmp_path_factory):
    """A run on two ranks that has stopped halfway, and its flags without BEMA's."""
    folder, flags = tmp_path_factory.mktemp("source"), f"{data} {MASTERS}"
    pretrain(folder, f"{flags} {SETTINGS} --exit-interval {HALF}")
    return folder, flags


def test_a_new_run_starts_at_the_average_and_a_requeue_goes_on(source, tmp_path, capsys):
    average = source[0] / "megatron/bema"
    flags = f"{source[1]} {BEMA} --pretrained-checkpoint {average} --exit-interval 3"
    for last in (3, 6):
        pretrain(tmp_path, flags, 1)
        assert len(runs.megatrons_numbers(capsys.readouterr().out)[0]) == 3
        assert runs.rows(tmp_path)[-1]["step"] == last
    # The warm-up's first step has a rate of 0, so it only copies the masters into the model.
    assert_same(weights(tmp_path, 1), weights(average))


def test_the_export_command_gives_what_the_run_wrote(source, tmp_path):
    run, _ = source
    launch(1, assert_exports, run, run / "bema", PICKLE)
    assert launch(1, export, run, tmp_path / "out", PICKLE, "--format=megatron")[0][0] == 0
    assert_same(weights(tmp_path / "out"), weights(run / "megatron/bema"))


def test_it_keeps_the_iteration_the_data_and_the_rate_also_after_a_requeue(source, tmp_path):
    run, flags = source
    live, whole, requeued = (tmp_path / name for name in ("live", "whole", "requeued"))
    tokens = launch(2, _entry_with_tokens, live, f"{flags} {SETTINGS} --load {run}")
    flags += " --keep-pretrained-iteration --pretrained-checkpoint"
    command = f"{flags} {run}/megatron/bema {SETTINGS}"
    assert launch(2, _entry_with_tokens, whole, command) == tokens
    rates = [[(r["step"], r.get("train/lr")) for r in runs.rows(each)] for each in (whole, live)]
    assert rates[0] == rates[1] and len(rates[0]) == STEPS - HALF
    assert runs.record(whole / "bema")["step"] == STEPS
    assert read_run(whole, "run").status == f"Finished at step {STEPS} of {STEPS}."

    for _ in range(2):
        pretrain(requeued, f"{command} --exit-interval 2")
    assert_same(weights(requeued), weights(whole))
    assert_same(weights(requeued / "megatron/bema"), weights(whole / "megatron/bema"))

    # This copy has the live weights, so its first step has the loss of the run's own next one.
    copy = tmp_path / "copy"
    assert launch(1, export, run, copy, PICKLE, "--format=megatron", "--weights=live")[0][0] == 0
    assert launch(2, _entry_with_tokens, tmp_path / "next", f"{flags} {copy} {BEMA}") == tokens
    for tag in ("step", "train/lr", "train/loss"):
        assert runs.rows(tmp_path / "next")[0][tag] == runs.rows(live)[0][tag]


def test_a_finished_run_in_the_legacy_format_goes_on_with_validation_data_left(data, tmp_path):
    flags = f"{data} {BEMA} --no-bema-tune --save-interval 100 --ckpt-format torch"
    pretrain(tmp_path / "first", flags, 1)
    launch(1, assert_exports, tmp_path / "first", tmp_path / "first/bema")
    flags += f" --pretrained-checkpoint {tmp_path}/first/megatron/bema --keep-pretrained-iteration"
    pretrain(tmp_path / "next", f"{flags} --train-iters 10", 1)
    assert [row["step"] for row in runs.rows(tmp_path / "next")] == [9, 10]


def test_skip_train_evaluates_the_stored_average_and_writes_nothing(source, tmp_path, capsys):
    run, flags = source
    flags += " --skip-train --tensor-model-parallel-size 2"
    pretrain(tmp_path, f"{flags} --pretrained-checkpoint {run}/megatron/bema")
    _, wanted = runs.megatrons_numbers(capsys.readouterr().out)
    before = files_in(run)
    pretrain(run, f"{flags} --bema --bema-evaluate bema --tensorboard-dir {run}/tensorboard")
    log = capsys.readouterr().out
    assert files_in(run) == before
    losses = [loss for _, loss in runs.megatrons_numbers(log)[1]]
    assert losses == [loss for _, loss in wanted] and len(losses) == 2
    line = rf"BEMA validation loss at iteration {HALF} \| live: (\S+) \| bema: (\S+) \| wide/bema"
    live, average = re.search(line, log).groups()
    assert average == losses[0] and not np.isclose(float(live), float(average), rtol=1e-4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--skip-train --bema --load {}/megatron/bema", "there is no .*iter_0000004/bema_state"),
        ("--skip-train --bema --load {} --bema-gamma 5", "settings differ.*saved ones"),
        ("--keep-pretrained-iteration", "needs --pretrained-checkpoint"),
    ],
)
def test_it_stops_with_the_cause(flags, cause, source, tmp_path, capsys):
    with pytest.raises(RankFailed) as failure:
        pretrain(tmp_path, f"{source[1]} {flags.format(source[0])}", 1)
    assert re.search(f"error: .*{cause}", f"{failure.value}{capsys.readouterr()}")
