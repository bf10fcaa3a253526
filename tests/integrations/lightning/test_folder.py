"""What a run writes, and what becomes of other runs' output."""

import json
import shutil

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from scale_bema.errors import CheckpointError, InputError
from scale_bema.integrations.lightning import BEMACallback
from tests import SAMPLES, oracle
from tests.integrations.lightning.runs import (
    Module,
    assert_average,
    assert_close,
    assert_power,
    assert_shipped,
    exported,
    fit,
    no_warning_of_ours,
)
from tests.parallel.other_job import is_locked, other_job

pytestmark = pytest.mark.slow


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def saving(folder):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1)


def test_only_bema_is_written_and_the_last_lines_name_it(tmp_path, capsys):
    fit(tmp_path, Module(), BEMACallback(), enable_checkpointing=False)
    assert names(tmp_path) == ["bema"]
    ship, holds, gain = capsys.readouterr().err.splitlines()[-3:]
    assert ship == f"Ship {tmp_path / 'bema'}"
    assert holds.endswith("at step 12.")
    assert "(standard error)" in gain


def test_a_failed_write_raises(tmp_path, capsys):
    def replace_by_a_file(*_):
        shutil.rmtree(tmp_path / "out")
        (tmp_path / "out").touch()

    spoiler = LambdaCallback(on_train_end=replace_by_a_file)
    with pytest.raises(CheckpointError, match="out"):
        fit(tmp_path, Module(), BEMACallback(output_dir=tmp_path / "out"), spoiler)
    assert "Ship" not in capsys.readouterr().err


def test_a_run_that_dies_leaves_no_other_runs_weights_as_its_own(tmp_path):
    fit(tmp_path, Module(), BEMACallback(2), enable_checkpointing=False)
    dying = Module(seed=1, fail_in_validation_at=6)
    with pytest.warns(UserWarning, match="another run"), pytest.raises(RuntimeError, match="bad"):
        fit(tmp_path, dying, BEMACallback(2), enable_checkpointing=False)
    assert names(tmp_path) == ["bema.old1"]


def test_an_extended_run_replaces_its_own_weights(tmp_path):
    run, first, extended = tmp_path / "run", Module(), Module(seed=1)
    fit(run, first, BEMACallback(2), saving(tmp_path), max_epochs=1)
    with no_warning_of_ours():
        fit(run, extended, BEMACallback(2), saving(tmp_path), ckpt_path=tmp_path / "step=6.ckpt")
    assert names(run) == ["bema"]
    assert_shipped(run, first.trajectory + extended.trajectory[1:])


SAMPLE = SAMPLES / "lightning-v1"
"""One epoch of `Module` under the release that wrote `tuned/`, with `BEMACallback(2)`.
`untuned.ckpt` is of the same run with `tune=False`, which kept no power average."""


def sample_trajectory():
    steps = json.loads((SAMPLE / "trajectory.json").read_text())
    return [{name: np.array(values) for name, values in step.items()} for step in steps]


def test_a_run_of_the_earlier_release_resumes_whole(tmp_path):
    run, module, callback = tmp_path / "run", Module(seed=1), BEMACallback()
    shutil.copytree(SAMPLE / "run", run)
    with pytest.warns(UserWarning, match="old1"):
        fit(run, module, callback, ckpt_path=SAMPLE / "last.ckpt", enable_checkpointing=False)
    assert names(run) == ["bema", "bema.old1", "tuned.old1", "tuning.json.old1"]
    trajectory = sample_trajectory() + module.trajectory[1:]
    assert_power(module.validated[12], trajectory)
    assert_shipped(run, trajectory)
    callback.bema.export(tmp_path / "standard", "standard")
    assert_average(exported(tmp_path / "standard"), trajectory)


def test_a_power_average_that_the_earlier_release_lacked_starts_at_the_resume(tmp_path):
    module, callback = Module(seed=1), BEMACallback(tune=False)
    fit(tmp_path, module, callback, ckpt_path=SAMPLE / "untuned.ckpt")
    assert_close(exported(tmp_path / "bema"), oracle.power(module.trajectory, 17))
    callback.bema.export(tmp_path / "standard", "standard")
    assert_average(exported(tmp_path / "standard"), sample_trajectory() + module.trajectory[1:])


def test_the_folder_is_locked_during_a_fit(tmp_path):
    with other_job(tmp_path), pytest.raises(InputError, match="Another job"):
        fit(tmp_path, Module(), BEMACallback())

    def crash(*_):
        raise ZeroDivisionError(is_locked(tmp_path))

    with pytest.raises(ZeroDivisionError, match="True"):
        fit(tmp_path, Module(), BEMACallback(), LambdaCallback(on_train_batch_end=crash))
    assert names(tmp_path) == []
