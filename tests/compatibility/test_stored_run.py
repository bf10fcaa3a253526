"""A run's folder as version 1 of every format stored it: 2 ZeRO-3 ranks, stopped at step 4 of 6.

Beside it are its inputs, and the models that it ended with when it went on.
"""

import shutil

import pytest

from scale_bema.cli.main import main
from tests import SAMPLES
from tests.train.runs import assert_same_weights, curve, refusal, run

SAMPLE = SAMPLES / "run-v1"


def test_its_checkpoint_exports(tmp_path):
    assert main(["export", str(SAMPLE / "run"), "--output_dir", str(tmp_path / "out")]) == 0
    assert_same_weights(tmp_path / "out", SAMPLE / "bema-at-4", tolerance=1e-6)


@pytest.mark.slow
def test_it_goes_on_from_its_own_config_and_on_other_ranks(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "copy")
    run(1, ["--config", "run/config.yaml", "--exit_after_steps", "null"], cwd=tmp_path / "copy")
    assert_same_weights(tmp_path / "copy/run/bema", SAMPLE / "bema-at-6", tolerance=1e-5)
    assert list(curve(tmp_path / "copy/run", "train/loss")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_the_resume_from_in_its_config_counts_as_the_same(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "copy")
    config = tmp_path / "copy/run/config.yaml"
    config.write_text(config.read_text().replace("resume_from: null", "resume_from: old/run"))
    argv = ["--config", config, "--output_dir", config.parent, "--model", tmp_path / "copy/model"]
    assert "--resume_from is other" in refusal(1, [*argv, "--resume_from", "other"])
    run(1, ["--config", config, "--exit_after_steps", "null"], cwd=tmp_path / "copy")
    assert_same_weights(tmp_path / "copy/run/bema", SAMPLE / "bema-at-6", tolerance=1e-5)
