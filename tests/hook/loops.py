"""A tiny loop in one process, which records its weights for the oracle."""

import torch
from torch import nn

from scale_bema import BEMAConfig, attach
from tests import oracle
from tests.contract.suite import arrays, assert_close

SETTINGS = {"update_freq": 2, "lag": 3, "method": "bema"}
CONFIG = BEMAConfig(**SETTINGS)
POWER = BEMAConfig(method="power", gamma=2)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.03)


class Loop:
    def __init__(self, seed=0, optimizer=adam, model=None):
        torch.manual_seed(seed)
        self.model = model or nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer = optimizer(self.model.parameters())
        self.trajectory = []

    def attach(self, config=CONFIG):
        self.bema = attach(self.model, config, optimizer=self.optimizer)
        return self

    def weights(self):
        return arrays(dict(self.model.named_parameters()))

    def backward(self):
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(len(self.trajectory)))
        self.model.zero_grad()
        loss = (self.model(inputs) - inputs[:, :1] - 1).square().mean()
        loss.backward()
        return loss

    def train(self, steps, *optimizers):
        self.trajectory = self.trajectory or [self.weights()]
        for _ in range(steps):
            self.backward()
            for optimizer in optimizers or [self.optimizer]:
                optimizer.step()
            self.model.zero_grad()
            self.trajectory.append(self.weights())
        return self

    def assert_power_averaged(self):
        with self.bema.swapped():
            assert_close(self.weights(), oracle.power(self.trajectory, POWER.gamma))

    def assert_averaged(self):
        assert self.bema.step == len(self.trajectory) - 1
        with self.bema.swapped():
            assert_close(self.weights(), oracle.average(self.trajectory, **SETTINGS))
