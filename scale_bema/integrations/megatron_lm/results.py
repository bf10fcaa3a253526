"""The weights that a run leaves: `bema/`, and the same as a Megatron checkpoint."""

from functools import partial
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import atomic
from scale_bema.export.writer import check_target
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import BEMA
from scale_bema.hook.console import say
from scale_bema.hook.finish import claim, finish
from scale_bema.hook.held_out import HeldOut
from scale_bema.integrations.megatron_lm import hf_export, loop, model_checkpoint


class Results:
    """Every rank calls every method."""

    def __init__(self, bema: BEMA, context: Any, folder: Path | None, target: Path) -> None:
        """Raises now what would fail after training. `folder` is `--save`, `target` the export."""
        self._bema, self._context, self._target = bema, context, target
        self._tokenizer = hf_export.tokenizer(bema._average.adapter.exported_model)
        check_target(target)
        for written in filter(None, [folder, target.parent]):
            atomic.check_renames(written)
        # Megatron 0.20, which has no `train_state`, can save only into `--save` itself.
        self._checkpoint = None
        if folder and hasattr(context, "train_state"):
            self._checkpoint = folder / model_checkpoint.FOLDER / BEMA_MODEL
            model_checkpoint.check_checkpoint_target(self._checkpoint)
        # A `bema/` under `--save` would pass for this run's, even if `target` is elsewhere.
        claim(bema, *filter(None, [target, folder and folder / BEMA_MODEL, self._checkpoint]))
        # FSDP's checkpoints hold the masters, which a swap leaves live. And in bf16, Megatron 0.21
        # fails to load one that has no optimizer.
        if self._checkpoint and loop.uses_fsdp():
            say(f"With --use-megatron-fsdp, the run writes no {self._checkpoint}.")
            self._checkpoint = None

    def write(self, held_out: HeldOut | str) -> list[str]:
        """Returns the run's last lines."""
        checkpoint, target = self._checkpoint, self._target
        save = partial(model_checkpoint.save_model_checkpoint, self._bema, self._context)
        verdict = finish(
            self._bema,
            target.parent,
            held_out,
            name=target.name,
            tokenizer=self._tokenizer,
            write_copies=partial(save, checkpoint) if checkpoint else None,
        )
        go_on = (
            f"To go on from {target.name}/ in Megatron: --pretrained-checkpoint {checkpoint}, with "
            f"a new folder as both --save and --load"
        )
        return ([go_on] if checkpoint else []) + verdict.lines(target.parent)
