"""Pairs of settings that give the same quantity, one directly and one relative to the run."""

from collections.abc import Mapping
from typing import Any

from scale_bema.errors import InputError

RIVALS = {
    "epochs": "steps",
    "warmup_ratio": "lr_warmup_iters",
    "gradient_accumulation_steps": "global_batch_size",
}


def overridden(given: Mapping[str, Any]) -> list[str]:
    """The settings of earlier config files that `given`, one file or the flags, replaces.

    Raises if it has both of a pair. A batch's two may agree, which `resolve` checks.
    """
    for relative, what in (("epochs", "length"), ("warmup_ratio", "warm-up")):
        both = given.get(relative), given.get(direct := RIVALS[relative])
        if None not in both and any(both):
            raise InputError(
                f"{relative} is {given[relative]} and {direct} is {given[direct]}, but both set "
                f"the run's {what}. Give one of them."
            )
    pairs = RIVALS | {direct: relative for relative, direct in RIVALS.items()}
    names = [name for name in pairs if given.get(name) is not None]
    return [pairs[name] for name in names if given.get(pairs[name]) is None]
