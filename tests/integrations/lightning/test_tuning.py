import json
import runpy

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_model

from scale_bema.integrations.lightning import BEMACallback
from tests import ROOT
from tests.integrations.lightning.runs import (
    Module,
    assert_average,
    exported,
    fit,
    held_out,
    loader,
    no_warning_of_ours,
)

pytestmark = pytest.mark.slow


def record(folder):
    return json.loads((folder / "tuning.json").read_text())


@pytest.mark.parametrize(
    ("batch_size", "choosing"), [(8, [*range(8), *range(32, 40)]), (64, [*range(16)])]
)
def test_the_record_has_the_losses_of_the_written_weights(tmp_path, batch_size, choosing):
    module, shipped = Module(), Module()
    with no_warning_of_ours():
        fit(tmp_path, module, BEMACallback(2), validation=lambda: held_out(batch_size))
    load_model(shipped, tmp_path / "tuned" / "model.safetensors")
    data, found = held_out().dataset, record(tmp_path)
    chose, checked = data[choosing], data[[i for i in range(64) if i not in choosing]]
    assert found["examples"] == 16
    assert found["best"]["loss"] == pytest.approx(shipped.loss(chose).item(), rel=1e-5)
    assert found["best"]["loss"] < module.loss(chose).item()
    assert found["unseen"]["tuned"] == pytest.approx(shipped.loss(checked).item(), rel=1e-5)
    assert found["unseen"]["live"] == pytest.approx(module.loss(checked).item(), rel=1e-5)


def test_tuning_leaves_no_trace(tmp_path):
    def traces(name, tune):
        logger, stopper = CSVLogger(tmp_path, name), EarlyStopping("val_loss")
        trainer = fit(tmp_path, Module(), BEMACallback(2, tune=tune), stopper, logger=logger)
        folder = tmp_path / name / "version_0"
        assert (folder / "tuned").is_dir() == tune
        return (
            (folder / "metrics.csv").read_text(),
            trainer.callback_metrics,
            stopper.state_dict(),
            trainer.fit_loop.epoch_loop.val_loop.state_dict(),
            torch.rand(1),
        )

    assert traces("tuned", True) == traces("untuned", False)


class Scored(Module):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss([batch.pop(0), batch.pop(0)])
        self.log_dict({"score": -loss, "val_kl_loss": 0.0, "val_loss": loss}, batch_size=8)


def test_which_metric_chooses(tmp_path):
    def best(name, *callbacks, **settings):
        fit(tmp_path / name, Scored(), *callbacks, **settings)
        found = record(tmp_path / name)
        return found["metric"], found["best"]["loss"]

    name, loss = best("default", BEMACallback(2))
    assert name == "val_loss"
    assert best("named", BEMACallback(2, monitor="score", mode="max")) == ("score", -loss)
    assert best("watched", BEMACallback(2), EarlyStopping("score", mode="max")) == ("score", -loss)
    two = best("two", BEMACallback(2), validation=lambda: [held_out(), loader(16, 8)])
    assert two == ("val_loss/dataloader_idx_0", loss)


@pytest.mark.parametrize(
    ("failing", "monitor", "settings", "reason"),
    [
        (None, None, {"validation": lambda: None}, "the run has no validation"),
        (None, None, {"validation": lambda: loader(1)}, "fewer than two batches"),
        (None, "bleu", {}, "validation logs val_loss, and no bleu"),
        (12, None, {"check_val_every_n_epoch": 5}, "validation raised RuntimeError: a bad batch"),
    ],
)
def test_without_tuning_the_power_average_is_written(
    tmp_path, capsys, failing, monitor, settings, reason
):
    module = Module(fail_in_validation_at=failing)
    fit(tmp_path, module, BEMACallback(2, monitor=monitor, mode="min"), **settings)
    assert reason in capsys.readouterr().err
    assert_average(exported(tmp_path / "power"), module.trajectory, "power", gamma=17)
    assert not (tmp_path / "tuned").exists()


def test_the_example_ships_better_weights_than_the_last_step(tmp_path, monkeypatch):
    example = ROOT / "examples" / "lightning_callback.py"
    monkeypatch.setattr("sys.argv", [str(example), str(tmp_path)])
    trainer = runpy.run_path(str(example), run_name="__main__")["trainer"]
    unseen = record(tmp_path)["unseen"]
    assert max(unseen["tuned"], trainer.callback_metrics["val_loss"]) < unseen["live"]
