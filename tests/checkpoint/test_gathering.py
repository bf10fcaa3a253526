"""A sharded state in Lightning's checkpoints, which keep rank 0's. Accelerate has its own tests."""

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer

from scale_bema import BEMAConfig, attach
from tests import oracle
from tests.ranks import run_ranks

CONFIG = BEMAConfig(1, method="bema")
TWO_RANKS = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}


class Module(LightningModule):
    """Attaches by hand, without the callback."""

    def __init__(self):
        super().__init__()
        self.layer, self.trajectory = torch.nn.Linear(5, 3), []

    def forward(self, batch):
        self.note_weights()
        return (self.layer(batch) - 1).square().mean()

    def note_weights(self):
        self.trajectory.append({k: v.numpy().copy() for k, v in self.state_dict().items()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self):
        [optimizer] = self.trainer.optimizers
        self.bema = attach(self.trainer.model, CONFIG, optimizer=optimizer, shard_state=True)

    def training_step(self, batch):
        return self(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["bema"] = self.bema.state_dict()


def with_fabric(module, path):
    fabric = Fabric(**TWO_RANKS)
    fabric.launch()
    optimizer = module.configure_optimizers()
    model = torch.nn.parallel.DistributedDataParallel(module)
    bema = attach(model, CONFIG, optimizer=optimizer, shard_state=True)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(2, 5)).backward()
        optimizer.step()
    assert bema.sharded
    fabric.save(path, {"bema": bema})


def with_trainer(module, path):
    trainer = Trainer(**TWO_RANKS, max_steps=4, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 5), batch_size=2))
    assert module.bema.sharded
    trainer.save_checkpoint(path)


def trained(save, path):
    module = Module()
    save(module, path)
    module.note_weights()
    return module.trajectory


@pytest.mark.slow
@pytest.mark.parametrize("save", [with_fabric, with_trainer])
def test_the_file_has_the_whole_average(save, tmp_path):
    trajectory, _ = run_ranks(2, trained, save, tmp_path / "saved", preload="lightning.pytorch")
    module = Module()
    module.load_state_dict({k: torch.from_numpy(v) for k, v in trajectory[-1].items()})
    bema = attach(module, CONFIG, optimizer=module.configure_optimizers())
    bema.load_state_dict(torch.load(tmp_path / "saved", weights_only=True)["bema"])
    got = dict(bema.named_tensors())
    for name, expected in oracle.average(trajectory, update_freq=1).items():
        np.testing.assert_allclose(got[name], expected, 0, 2e-6)
