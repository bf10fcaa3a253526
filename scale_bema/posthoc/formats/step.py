"""The step of a sharded checkpoint, from its name or else from what it holds."""

import re
from pathlib import Path

from scale_bema.posthoc.formats.contents import reading
from scale_bema.posthoc.formats.detect import Shards

_NAMED = re.compile(r"(?:(?:.*[-_.])?(?:step|iter)[-_=]?|checkpoint-)([0-9]{1,18})(?:\.ckpt)?")
_NUMBERED = re.compile(r"(?:ckpt|checkpoint)?[-_]?([0-9]{1,18})")


def named_step(folder: Path) -> int | None:
    """As in checkpoint-5, step-5, global_step5, iter_0000005 and epoch=0-step=5.ckpt."""
    if folder.name == "release":  # Megatron's name for a converted model that training starts from
        return 0 if (folder / ".metadata").exists() else None
    return int(match[1]) if (match := _NAMED.fullmatch(folder.name)) else None


def saved_step(folder: Path, shards: Shards, allow_pickle: bool) -> int | None:
    from scale_bema.posthoc.formats import dcp, trainer, zero

    shards.check_allowed(allow_pickle)
    read = {"trainer": trainer.step, "zero": zero.step, "dcp": dcp.step}[shards.kind]
    with reading(shards.folder):
        if (step := read(shards.folder)) is not None or shards.kind != "dcp":
            return None if step is None else int(step)
    # Accelerate's checkpoint_N counts saves.
    if (match := _NUMBERED.fullmatch(folder.name)) and not any(folder.glob("random_states_*.pkl")):
        return int(match[1])
    return dcp.optimizer_step(shards.folder)
