"""A Trainer checkpoint that release 0.1's BEMACallback wrote at step 5 of 9, between updates."""

import runpy
import shutil

import pytest

from tests import SAMPLES
from tests.train.runs import assert_same_weights

SAMPLE = SAMPLES / "callback-v1"


@pytest.mark.slow
def test_it_resumes_to_the_weights_that_the_release_gave(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE / "checkpoint-5", tmp_path / "checkpoint-5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", "checkpoint-5"])
    trainer = runpy.run_path(str(SAMPLE / "train.py"))["trainer"]
    assert trainer.state.global_step == 9
    # A run from the start would end with the same weights, but would save step 5 again.
    assert not (tmp_path / "checkpoint-5/training_args.bin").exists()
    assert_same_weights(tmp_path / "bema", SAMPLE / "bema-at-9", tolerance=1e-5)
