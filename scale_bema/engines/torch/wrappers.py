"""Finding the model inside the wrappers that add a level to its names."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def unwrap(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The model itself, and the DDP around it if there is one."""
    ddp = None
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp = model
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (compiled := model._modules.get("_orig_mod")) is not None:
            model = compiled
        else:
            return model, ddp
