"""The average in Accelerate's checkpoints, however its state is split over the ranks."""

import itertools
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from accelerate import Accelerator, DistributedType

from scale_bema.checkpoint import atomic, local_parts
from scale_bema.errors import InputError
from scale_bema.file_names import CALLBACK_STATE
from scale_bema.hook import BEMA
from scale_bema.parallel import ranks

_folders_in_use: WeakKeyDictionary[Accelerator, set[str]] = WeakKeyDictionary()


def register(accelerator: Accelerator, bema: BEMA) -> ExitStack:
    """Let `save_state` and `load_state` carry the average. Every rank calls it.

    Several hooks are told apart by the order of the calls. Closing the result undoes this one.
    """
    if not isinstance(accelerator, Accelerator) or not isinstance(bema, BEMA):
        raise InputError(
            f"register takes an Accelerator and what `attach` returned, not a "
            f"{type(accelerator).__name__} and a {type(bema).__name__}."
        )
    undo = ExitStack()
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return undo  # the engine's own checkpoint has the state
    in_use = _folders_in_use.setdefault(accelerator, set())
    names = (f"{CALLBACK_STATE}_{n}" if n else CALLBACK_STATE for n in itertools.count())
    name = next(name for name in names if name not in in_use)

    def save(models: Any, weights: Any, checkpoint: str) -> None:
        bema.listener.refuse_in_swap("accelerator.save_state()")
        with ranks.use_process_group(bema.process_group):
            if bema.sharded:
                local_parts.check_all_ranks_save()
                bema.save(Path(checkpoint, name))
            elif ranks.rank() == 0:
                # Many scripts save on the main process only, so it must not wait for the others.
                with ranks.use_process_group(ranks.SELF):
                    bema.listener.save(Path(checkpoint, name))

    def load(models: Any, checkpoint: str) -> None:
        folder = Path(checkpoint, name)
        with ranks.use_process_group(bema.process_group):
            found = ranks.broadcast_object(atomic.readable(folder).exists())
        if found:
            bema.load(folder)
        else:
            bema.listener.optimizer_restored()  # so that a resume without the average stops

    in_use.add(name)
    undo.callback(in_use.remove, name)
    undo.enter_context(accelerator.register_save_state_pre_hook(save))
    undo.enter_context(accelerator.register_load_state_pre_hook(load))
    return undo
