"""Weight averaging in Lightning: python examples/lightning_callback.py OUTPUT_DIR"""

import sys

import lightning
import torch
from safetensors.torch import load_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scale_bema.integrations.lightning import BEMACallback


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.03)


def noisy_sine(examples: int, batch_size: int) -> DataLoader:
    inputs = torch.randn(examples, 8)
    targets = inputs[:, :2].sum(1, keepdim=True).sin() + 0.1 * torch.randn(examples, 1)
    return DataLoader(TensorDataset(inputs, targets), batch_size)


torch.manual_seed(0)
train, held_out, folder = noisy_sine(4800, 16), noisy_sine(512, 64), sys.argv[1]
trainer = lightning.Trainer(
    max_epochs=2, default_root_dir=folder, logger=False, callbacks=[BEMACallback()]
)
trainer.fit(Regressor(), train, held_out)

shipped = Regressor()
load_model(shipped, f"{folder}/bema/model.safetensors")
trainer.validate(shipped, held_out)
