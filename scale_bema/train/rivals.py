"""Pairs of settings that give the same quantity, one directly and one relative to the run."""

from collections.abc import Mapping
from typing import Any

from scale_bema.errors import InputError

RIVALS = {
    "epochs": "steps",
    "warmup_ratio": "lr_warmup_iters",
    "gradient_accumulation_steps": "global_batch_size",
}


def refuse_rivals(given: Mapping[str, Any]) -> None:
    """Raise if both of a pair are given. A batch's two may agree, which `resolve` checks."""
    for relative, what in (("epochs", "length"), ("warmup_ratio", "warm-up")):
        if given.get(relative) and given.get(direct := RIVALS[relative]):
            raise InputError(
                f"{relative} is {given[relative]} and {direct} is {given[direct]}, but both set "
                f"the run's {what}. Give one of them."
            )


def overridden(given: Mapping[str, Any]) -> list[str]:
    """The settings of earlier config files that `given`, one file or the flags, replaces."""
    refuse_rivals(given)
    pairs = RIVALS | {direct: relative for relative, direct in RIVALS.items()}
    return [
        rival for name, rival in pairs.items() if given.get(name) is not None and rival not in given
    ]
