"""The weights that a run leaves: `bema/`, `tuned/` or `power/`, and their Megatron checkpoints."""

import warnings
from pathlib import Path
from typing import Any

from scale_bema.averaging.choice import Choice
from scale_bema.checkpoint import atomic
from scale_bema.export.writer import check_target
from scale_bema.file_names import BEMA_MODEL, POWER_MODEL, TUNED_MODEL
from scale_bema.hook import BEMA, shipping
from scale_bema.integrations.megatron_lm import hf_export, model_checkpoint
from scale_bema.integrations.megatron_lm.comparison import Comparison


class Results:
    """Every rank calls every method. Those that write return lines for rank 0 to print."""

    def __init__(self, bema: BEMA, context: Any, folder: Path | None, target: Path) -> None:
        """Raises now what would fail after training. `folder` is `--save`, `target` the export."""
        self._bema, self._context, self._folder, self._target = bema, context, folder, target
        self._tokenizer = hf_export.tokenizer()
        check_target(target)
        for written in filter(None, [folder, target.parent]):
            atomic.check_renames(written)
        # Megatron 0.20, which has no `train_state`, can save only into `--save` itself.
        self._checkpoints = None
        if folder and hasattr(context, "train_state"):
            self._checkpoints = folder / model_checkpoint.FOLDER
            for name in (BEMA_MODEL, TUNED_MODEL, POWER_MODEL):
                model_checkpoint.check_target(self._checkpoints / name)

    def export(self) -> list[str]:
        self._bema.export(self._target, tokenizer=self._tokenizer)
        return [f"Averaged weights: {self._target}", *self._checkpoint(BEMA_MODEL, Choice())]

    def stale_notes(self) -> list[str]:
        return shipping.stale_notes(self._folder, self._bema.step) if self._folder else []

    def ship(self, outcome: shipping.Outcome | str, last: Comparison | None) -> list[str]:
        """Write `tuned/`, or else `power/` if `outcome` is the reason why nothing was tuned."""
        bema, folder, tokenizer = self._bema, self._folder, self._tokenizer
        assert folder is not None
        live = f"Megatron's last checkpoint in {folder}"
        if not isinstance(outcome, str):
            lines = shipping.ship_tuned(bema, folder, outcome, tokenizer, live)
            return self._checkpoint(TUNED_MODEL, outcome.tuning.best) + lines
        lines = shipping.ship_untuned(bema, folder, outcome, tokenizer, checked=last is not None)
        with warnings.catch_warnings(action="ignore"):  # `lines` say it if there was no update
            if last and last.loss(Choice("power")) > last.loss(Choice("live")):
                lines[-1] = f"Ship {live}: it beat the power average."
            return self._checkpoint(POWER_MODEL, Choice("power")) + lines

    def warning(self, last: Comparison) -> list[str]:
        losses = last.loss(last.choices[self._bema.config.method]), last.loss(Choice("live"))
        text = shipping.bema_warning(self._target.parent, *losses, name=self._target.name)
        return [f"Warning: {text}"] if text else []

    def _checkpoint(self, name: str, choice: Choice) -> list[str]:
        if self._checkpoints is None:
            return []
        model_checkpoint.save(self._bema, self._context, self._checkpoints / name, choice)
        return [f"To go on from {name}/ in Megatron: --load {self._checkpoints / name} --finetune"]
