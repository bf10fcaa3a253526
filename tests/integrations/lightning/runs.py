"""A small LightningModule that records its weights, and Trainers for it."""

import json
import warnings
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

from scale_bema.integrations.lightning import BEMACallback
from tests import ROOT, oracle

STEPS = 6
"""In an epoch."""


class Steps:
    """The methods of a module, for the base class of either package."""

    def __init__(self, seed=0, fail_in_validation_at=None):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        self.trajectory, self.validated = [], {}
        self.fail_in_validation_at = fail_in_validation_at

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]).float(), batch[1].float())

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        if self.global_step == self.fail_in_validation_at:
            raise RuntimeError("a bad batch")
        self.log("val_loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def on_validation_epoch_end(self):
        if self.trainer.callbacks:  # not the passes that tune
            self.validated[self.global_step] = weights(self)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_train_start(self):
        if not self.trajectory:
            self.trajectory.append(weights(self))
        self.recorded_at = self.global_step

    def on_train_batch_end(self, *_):
        if self.global_step != self.recorded_at:
            self.trajectory.append(weights(self))
            self.recorded_at = self.global_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Module(Steps, LightningModule):
    pass


def weights(module):
    return {key: whole(p).detach().float().clone().numpy() for key, p in module.named_parameters()}


def whole(parameter):
    if hasattr(parameter, "ds_tensor"):
        parts = [torch.empty_like(parameter.ds_tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, parameter.ds_tensor)
        return torch.cat(parts)[: parameter.ds_numel].view(parameter.ds_shape)
    return parameter.full_tensor() if isinstance(parameter, DTensor) else parameter


def loader(examples, batch_size=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(examples, 4, generator=generator)
    targets = inputs.sum(1, keepdim=True).sin() + torch.randn(examples, 1, generator=generator) / 4
    return DataLoader(TensorDataset(inputs, targets), batch_size)


def held_out():
    """Enough for a fit that also wins on the test split."""
    return loader(320, 80, seed=1)


def trainer_in(folder, *callbacks, kind=Trainer, **settings):
    defaults = {"max_epochs": 2, "logger": False, "devices": 1, "accelerator": "cpu"}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return kind(default_root_dir=folder, callbacks=[*callbacks], **quiet | defaults | settings)


def fit(folder, module, *callbacks, ckpt_path=None, validation=held_out, **settings):
    trainer = trainer_in(folder, *callbacks, **settings)
    train = loader(STEPS * 4 * trainer.world_size)
    trainer.fit(module, train, validation(), ckpt_path=ckpt_path)
    return trainer


def exported(folder):
    return {k: v.float().numpy() for k, v in load_file(folder / "model.safetensors").items()}


def record(folder):
    return json.loads((folder / "scale_bema.json").read_text())


def verdict(run):
    return record(run / "bema")["verdict"]


def assert_close(got, expected, tolerance=2e-6):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], 0, tolerance, err_msg=name)


def assert_average(got, trajectory, *args, tolerance=2e-6, update_freq=2, **settings):
    expected = oracle.average(trajectory, *args, update_freq=update_freq, **settings)
    assert_close(got, expected, tolerance)


def assert_power(got, trajectory):
    assert_close(got, oracle.power(trajectory, 17))


def assert_shipped(run, trajectory, update_freq=2):
    """`bema/` holds the weights that its record names."""
    named = record(run / "bema")
    shares = named["mix"] if named["weights"] == "mix" else {named["weights"]: 1}
    assert named["step"] == len(trajectory) - 1
    expected = oracle.mix(trajectory, shares, update_freq=update_freq)
    assert_close(exported(run / "bema"), expected, 2e-6 * sum(map(abs, shares.values())))


def standard(update_freq=2, **settings):
    """The callback that validates on standard BEMA, and ships it."""
    return BEMACallback(update_freq, method="bema", tune=False, **settings)


@contextmanager
def no_warning_of_ours():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [
        str(warning.message)
        for warning in caught
        if warning.filename.startswith(str(ROOT / "scale_bema")) or "BEMA" in str(warning.message)
    ]
    assert not ours
