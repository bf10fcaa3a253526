"""Keeping a preference trainer's reference model at the averaged weights."""

import copy
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from scale_bema.callers import called_by
from scale_bema.engines.dispatch import reference_adapter_for
from scale_bema.errors import InputError
from scale_bema.hook import BEMA
from scale_bema.hook.reference import ReferenceWriter
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.live import live_shards

_ADAPTER = "ref"
"""The frozen copy of an adapter that TRL's trainers use as the reference of a PEFT model."""


@dataclass(frozen=True)
class SyncSchedule:
    """When the reference model is updated, in the Trainer's global steps."""

    every: int
    """Steps between two updates."""
    after: int
    """The step from which they are counted, and the first update unless it is 0."""

    def __post_init__(self) -> None:
        for name, value, least in (("freq", self.every, 1), ("after", self.after, 0)):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise InputError(
                    f"ref_model_update_{name} must be a whole number of at least {least}, "
                    f"not {value!r}."
                )

    def is_due(self, step: int) -> bool:
        return step >= self.after and (step - self.after) % self.every == 0


class ReferenceSync:
    """A trainer's reference model. The Trainer does not save it, expecting it never to change."""

    def __init__(self, trainer: Any, adapter: Adapter, schedule: SyncSchedule) -> None:
        self._schedule = schedule
        self._model, self._peft_adapter = _find_reference(trainer, adapter.exported_model)
        self._destination = ReferenceWriter(reference_adapter_for(self._model), self._peft_adapter)
        self._destination.check(adapter.exported_model, live_shards(adapter), adapter.working())
        self._changed = False

    def after_step(self, bema: BEMA, step: int) -> None:
        if self._schedule.is_due(step):
            bema.copy_to(self._model, adapter=self._peft_adapter)
            self._changed = True

    def save(self, folder: Path) -> None:
        if self._changed:
            self._destination.save(folder)

    def load(self, folder: Path) -> None:
        self._destination.load(folder)
        self._changed = True


def add_reference_adapter(model: Any) -> None:
    """Call it from the trainer's constructor, before the model is wrapped or sharded.

    Where TRL adds no reference adapter, its reference is the base model. A new LoRA adapter
    computes the same, and gives the average a place to go.
    """
    configs = getattr(model, "peft_config", {})
    if _ADAPTER in configs or not hasattr(configs.get("default"), "init_lora_weights"):
        return
    for name in ("dpo", "kto", "grpo", "rloo"):
        constructor = called_by(f"trl.trainer.{name}_trainer", "__init__")
        if constructor and constructor.f_locals.get("ref_model") is None:
            config = copy.copy(configs["default"])
            config.init_lora_weights = True
            model.add_adapter(_ADAPTER, config)


def _find_reference(trainer: Any, model: Any) -> tuple[Any, str | None]:
    """The model that holds the reference, and its name there if it is a PEFT adapter."""
    for setting, harm in (
        ("precompute_ref_log_probs", "the reference model is not run during training"),
        ("sync_ref_model", "TRL overwrites the reference model too"),
    ):
        if getattr(trainer.args, setting, False):
            raise InputError(f"update_ref_model=True cannot work with {setting}=True: {harm}.")
    if getattr(trainer, "ref_model", None) is not None:
        return trainer.ref_model, None
    adapters = getattr(model, "peft_config", ())
    if _ADAPTER in adapters:
        return trainer.model_wrapped, _ADAPTER
    hint = (
        " Its reference is the base model, which the policy shares. Give the callback to the "
        f"trainer's constructor, or first call `model.add_adapter({_ADAPTER!r}, config)`."
    )
    raise InputError(
        f"update_ref_model=True, but this {type(trainer).__name__} has no `ref_model`."
        f"{hint if adapters else ''}"
    )
