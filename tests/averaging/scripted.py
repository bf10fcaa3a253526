"""A real model and optimizer whose weights go wherever a test puts them."""

import torch
from torch import nn

from scale_bema import BEMAConfig, attach


class Scripted(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, values):
        for parameter, value in zip(self.param_groups[0]["params"], values, strict=True):
            parameter.copy_(torch.as_tensor(value))


def scripted(*initial, extra=None, offload=None, **settings):
    """Returns the model, the optimizer and the hook. Parameters are named "0", "1" and so on."""
    model = nn.ParameterList(nn.Parameter(torch.as_tensor(value).clone()) for value in initial)
    optimizer = Scripted(model.parameters())
    bema = attach(model, BEMAConfig(**settings), optimizer=optimizer, extra=extra, offload=offload)
    return model, optimizer, bema


def read(model, bema, weights="bema", **choice):
    with bema.swapped(weights, **choice):
        return [parameter.detach().clone() for parameter in model]
