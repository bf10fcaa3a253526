"""Trainer checkpoints that earlier releases' BEMACallback wrote at step 5 of 9."""

import runpy
import shutil

import pytest

from tests import SAMPLES
from tests.train.runs import assert_same_weights

pytestmark = pytest.mark.slow


def resume(sample, checkpoint, folder, monkeypatch):
    """Returns the hook."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.argv", ["train.py", checkpoint])
    script = runpy.run_path(str(sample / "train.py"))
    assert script["trainer"].state.global_step == 9
    # A run from the start would end with the same weights, but would save step 5 again.
    assert not (folder / checkpoint / "training_args.bin").exists()
    return script["callback"].bema


def test_bema_goes_on_and_a_missing_power_average_starts_at_the_resume(tmp_path, monkeypatch):
    sample = SAMPLES / "callback-v1"
    shutil.copytree(sample / "checkpoint-5", tmp_path / "checkpoint-5")
    bema = resume(sample, "checkpoint-5", tmp_path, monkeypatch)
    assert bema.progress.origins == {"ema": 1, "power": 5}
    for weights in ("standard", "power"):
        bema.export(tmp_path / weights, weights)
    assert_same_weights(tmp_path / "standard", sample / "bema-at-9", tolerance=1e-5)
    assert_same_weights(tmp_path / "bema", tmp_path / "power")


def test_a_run_with_a_power_average_resumes_whole_and_leaves_nothing_stale(tmp_path, monkeypatch):
    sample, out = SAMPLES / "callback-v2", tmp_path / "out"
    shutil.copytree(sample / "out", out)
    with pytest.warns(UserWarning, match="earlier release"):
        bema = resume(sample, "out/checkpoint-5", tmp_path, monkeypatch)
    assert bema.progress.origins == {"ema": 1, "power": 1}
    for weights, expected in (("standard", "out/bema"), ("power", "power-at-9")):
        bema.export(tmp_path / weights, weights)
        assert_same_weights(tmp_path / weights, sample / expected, tolerance=1e-5)

    assert '"verdict"' in (out / "bema/scale_bema.json").read_text()
    assert_same_weights(out / "tuned.old1", sample / "out/tuned")
    aside = {f"{name}.old1" for name in ("bema", "bema_best", "tuned", "tuning.json")}
    assert {path.name for path in out.iterdir()} == {"bema", "checkpoint-5", "checkpoint-9", *aside}
