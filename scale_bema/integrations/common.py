"""What the callbacks share: checking their arguments, and tuning with the user's evaluation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.placement import Offload, StatePlacement
from scale_bema.errors import InputError
from scale_bema.hook import BEMA
from scale_bema.hook.finish import CannotScore, HeldOut, finish
from scale_bema.parallel import ranks
from scale_bema.text import printable


def check_arguments(
    averages: AverageSet,
    *,
    tune: bool,
    offload: Offload | None,
    device: str | torch.device | None = None,
    evaluate: str = "bema",
) -> None:
    """Refuse in the constructor what would otherwise fail only after a slow start."""
    if not isinstance(tune, bool):
        raise InputError(f"tune is True or False, not {tune!r}.")
    averages.blend(Choice(evaluate), Progress())
    StatePlacement(offload, device)


def held_out_for_tuning(
    bema: BEMA,
    folder: Path,
    read: Callable[[], HeldOut],
    *,
    has_checkpoints: bool,
    tokenizer: Any = None,
) -> HeldOut | str:
    """The held-out data for `finish`, or the reason why `read` found none. Every rank calls it.

    A job of several ranks without checkpoints first exports the untuned average, as a fallback.
    """
    if ranks.world_size() > 1 and not has_checkpoints:
        # An evaluation that fails on one rank ends the job, which has saved nothing so far.
        finish(bema, folder, "the job ended while it was tuning", tokenizer=tokenizer)
    try:
        return read()
    except CannotScore as reason:
        return str(reason).rstrip(".")


@contextmanager
def errors_as_cannot_score(barrier: ranks.StoreBarrier) -> Iterator[None]:
    """Surround the user's evaluation, so that an error in it costs only the tuning.

    That takes all ranks to the end of the block. If some still wait in a collective for one that
    has failed, its error goes up and ends the job.
    """
    why = None
    try:
        yield
    except Exception as error:
        if not barrier.arrive(wait=True):
            raise
        why = f"an evaluation raised {type(error).__name__}: {printable(str(error)[:300])}"
    else:
        barrier.arrive(wait=False)
    with ranks.raise_on_all_ranks():
        if why:
            raise CannotScore(why)


@contextmanager
def temporarily(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes inside a block. Those that this release of `owner` lacks are left out."""
    with ExitStack() as undo:
        for name, value in values.items():
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield
