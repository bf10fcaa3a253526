import runpy

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_model
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torchmetrics.classification import BinaryAccuracy

from scale_bema.integrations.lightning import BEMACallback
from tests import ROOT
from tests.integrations.lightning.runs import (
    Module,
    assert_close,
    assert_power,
    assert_shipped,
    exported,
    fit,
    held_out,
    loader,
    no_warning_of_ours,
    verdict,
)

pytestmark = pytest.mark.slow


class Watching(Module):
    """Notes the rows of each pass that tunes. A row's third tensor is its number."""

    def __init__(self):
        super().__init__()
        self.passes = []

    def on_validation_epoch_start(self):
        self.rows = []
        if not self.trainer.callbacks:
            self.passes.append(self.rows)

    def validation_step(self, batch):
        self.rows += batch[2].tolist()
        super().validation_step(batch)

    def splits(self, found):
        """After one pass that finds the metric, each trial has one, and then each test group."""
        trials = self.passes[1 : 1 + len(found["trials"])]
        assert all(rows == trials[0] for rows in trials)
        return trials[0], sorted({row for rows in self.passes[1 + len(trials) :] for row in rows})


def sorted_rows(count):
    inputs, targets = loader(count, seed=1).dataset.tensors
    order = targets[:, 0].argsort()
    return TensorDataset(inputs[order], targets[order], torch.arange(count))


class Stream(IterableDataset):
    """Of whole batches, in tensors that it refills."""

    def __init__(self, data, size):
        self.data, self.size = data, size

    def __iter__(self):
        batch = [tensor[: self.size].clone() for tensor in self.data.tensors]
        for start in range(0, len(self.data), self.size):
            rows = self.data[start : start + self.size]
            yield [*map(torch.Tensor.copy_, batch, rows)]


def own_batches(data, size):
    return DataLoader(data, batch_sampler=torch.arange(len(data)).view(-1, size).tolist())


def stream(data, size):
    return DataLoader(Stream(data, size), None)


@pytest.mark.parametrize(
    ("make", "count", "size", "selection_examples"),
    [
        (DataLoader, 320, 32, 80),
        (DataLoader, 320, 320, 80),  # a lone batch
        (DataLoader, 8000, 500, 256),
        (stream, 8000, 32, 256),
        (own_batches, 8000, 32, 256),
        (own_batches, 8000, 250, 1000),
    ],
)
def test_both_splits_come_from_all_over_sorted_data(
    tmp_path, make, count, size, selection_examples
):
    module, shipped, data = Watching(), Module(), sorted_rows(count)
    with no_warning_of_ours():
        fit(tmp_path, module, BEMACallback(2), validation=lambda: make(data, size))
    found = verdict(tmp_path)
    selection, test = module.splits(found)
    assert not set(selection) & set(test)
    assert found["selection_examples"] == len(set(selection)) == selection_examples
    assert found["test"]["examples"] == len(test)
    for rows in (selection, test):
        assert min(rows) < count / 4
        assert max(rows) > count * 3 / 4
        assert sum(rows) / len(rows) == pytest.approx(count / 2, rel=0.3)

    assert_shipped(tmp_path, module.trajectory)
    load_model(shipped, tmp_path / "bema" / "model.safetensors")
    assert len(found["trials"]) <= 16
    best = min(score for _, score in found["trials"])
    own = best if found["fit"] == found["weights"] else dict(found["trials"])[found["weights"]]
    assert own == pytest.approx(shipped.loss(data[selection]).item(), rel=1e-5)
    assert best < module.loss(data[selection]).item()
    own = found["test"]["live" if found["rejected"] else "score"]
    assert own == pytest.approx(shipped.loss(data[test]).item(), rel=1e-5)
    assert found["test"]["live"] == pytest.approx(module.loss(data[test]).item(), rel=1e-5)


def test_a_lone_batch_that_cannot_be_split_only_tests(tmp_path):
    module, data = Module(), sorted_rows(64)
    fit(tmp_path, module, BEMACallback(2), validation=lambda: own_batches(data, 64))
    found = verdict(tmp_path)
    assert "too small to split" in found["why_untuned"]
    assert found["test"]["live"] == pytest.approx(module.loss(data[:]).item(), rel=1e-5)
    assert_shipped(tmp_path, module.trajectory)


@pytest.mark.parametrize("own_batching", [False, True])
def test_batches_without_tensors(tmp_path, own_batching):
    class Boxed:
        def __init__(self, rows):
            self.tensors = default_collate(rows)

    class Unboxing(Module):
        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch.tensors), batch_size=len(batch.tensors[0]))

    batching = (
        {"batch_sampler": [[row] for row in range(80)]} if own_batching else {"batch_size": 8}
    )
    data = DataLoader(sorted_rows(80), collate_fn=Boxed, **batching)
    fit(tmp_path, Unboxing(), BEMACallback(2), validation=lambda: data)
    assert verdict(tmp_path)["selection_examples"] == 20


def test_tuning_leaves_no_trace(tmp_path):
    def traces(name, tune):
        logger, stopper = CSVLogger(tmp_path, name), EarlyStopping("val_loss")
        trainer = fit(tmp_path, Module(), BEMACallback(2, tune=tune), stopper, logger=logger)
        folder = tmp_path / name / "version_0"
        assert bool(verdict(folder)["trials"]) == tune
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
        size, loss = len(batch[0]), self.loss([batch.pop(0), batch.pop(0)])
        self.log_dict({"score": -loss, "val_kl_loss": 0.0, "val_loss": loss}, batch_size=size)


def test_which_metric_chooses(tmp_path):
    def best(name, *callbacks):
        fit(tmp_path / name, Scored(), *callbacks)
        found = verdict(tmp_path / name)
        return found["metric"], pytest.approx(found["test"]["score"], 1e-5)

    name, loss = best("default", BEMACallback(2))
    score = "score", -loss.expected
    assert name == "val_loss"
    assert best("named", BEMACallback(2, monitor="score", mode="max")) == score
    assert best("watched", BEMACallback(2), EarlyStopping("score", mode="max")) == score


@pytest.mark.parametrize("index", [0, 1])
def test_several_loaders(tmp_path, index):
    module, loaders = Scored(), [loader(80, 8, seed=1), loader(40, 8, seed=2)]
    metric = f"val_loss/dataloader_idx_{index}"
    callback = BEMACallback(2, monitor=metric if index else None)
    fit(tmp_path, module, callback, validation=lambda: loaders)
    found = verdict(tmp_path)
    assert found["metric"] == metric
    assert (found["selection_examples"], found["test"]["examples"]) == (30, 90)
    both = (dict(found["trials"])["the live weights"] + 3 * found["test"]["live"]) / 4
    assert both == pytest.approx(module.loss(loaders[index].dataset[:]).item(), rel=1e-5)
    assert_shipped(tmp_path, module.trajectory)


def test_accuracy_as_the_monitor(tmp_path):
    class Classifying(Watching):
        def __init__(self):
            super().__init__()
            self.accuracy = BinaryAccuracy()

        def validation_step(self, batch):
            super().validation_step(batch)
            self.accuracy.update(self.net(batch[0]) > 0, batch[1] > 0)
            self.log("val_acc", self.accuracy)

    def accuracy(model, rows):
        inputs, targets, _ = data[rows]
        return ((model.net(inputs) > 0) == (targets > 0)).float().mean().item()

    module, shipped, data = Classifying(), Module(), sorted_rows(2000)
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    fit(tmp_path, module, BEMACallback(2), best, validation=lambda: DataLoader(data, 500))
    found = verdict(tmp_path)
    selection, test = module.splits(found)
    load_model(shipped, tmp_path / "bema" / "model.safetensors")
    assert (found["metric"], found["maximize"], found["rejected"]) == ("val_acc", True, None)
    assert max(score for _, score in found["trials"]) == pytest.approx(accuracy(shipped, selection))
    assert found["test"]["score"] == pytest.approx(accuracy(shipped, test))
    assert found["test"]["live"] == pytest.approx(accuracy(module, test))
    assert found["test"]["standard_error"] > 0


@pytest.mark.parametrize(
    ("failing", "callback", "settings", "reason"),
    [
        (None, {}, {"validation": lambda: None}, "the run has no validation"),
        (None, {"tune": False}, {}, "the callback has tune=False"),
        (None, {"monitor": "bleu", "mode": "min"}, {}, "validation logs val_loss, and no bleu"),
        (12, {}, {"check_val_every_n_epoch": 5}, "raised RuntimeError: a bad batch"),
    ],
)
def test_without_tuning_the_power_average_is_shipped(
    tmp_path, capsys, failing, callback, settings, reason
):
    module = Module(fail_in_validation_at=failing)
    fit(tmp_path, module, BEMACallback(2, **callback), **settings)
    assert reason in capsys.readouterr().err
    assert reason in verdict(tmp_path)["why_untuned"]
    assert_power(exported(tmp_path / "bema"), module.trajectory)


def test_evaluation_after_fit_sees_the_shipped_weights(tmp_path):
    module = Module()
    trainer = fit(tmp_path, module, BEMACallback(2))
    trainer.test(module, held_out(), verbose=False)
    assert verdict(tmp_path)["weights"].startswith("the mix")
    assert_close(module.validated[12], exported(tmp_path / "bema"))


def test_the_example_ships_better_weights_than_the_last_step(tmp_path, monkeypatch):
    example = ROOT / "examples" / "lightning_callback.py"
    monkeypatch.setattr("sys.argv", [str(example), str(tmp_path)])
    trainer = runpy.run_path(str(example), run_name="__main__")["trainer"]
    test = verdict(tmp_path)["test"]
    assert max(test["score"], trainer.callback_metrics["val_loss"]) < test["live"]
