"""What the trainer and the Megatron callback both log about a run with averages."""

import resource
import sys

import torch

from scale_bema.averaging.choice import Choice
from scale_bema.hook.bema import BEMA


def reported(bema: BEMA | None) -> dict[str, Choice]:
    """The weights that an evaluation covers, by their name in `eval/<name>/loss`."""
    choices = {"live": Choice("live")}
    if bema is None:
        return choices
    extra = {f"{name}/bema": Choice(average=name) for name in bema.averages.extra}
    return choices | {"bema": Choice()} | extra


def schedules(bema: BEMA) -> dict[str, float]:
    """α and β by their tags. They are only checked, and only matter, from the first update on."""
    config = bema.config
    if bema.step < config.update_after + config.update_freq or not config.uses("update_freq"):
        return {}
    return {"bema/alpha": config.alpha(bema.step), "bema/beta": config.beta(bema.step)}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
