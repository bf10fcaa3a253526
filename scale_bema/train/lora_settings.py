"""The trainer's settings under `lora`."""

import re
from dataclasses import dataclass
from typing import Any

from scale_bema.errors import InputError

ALL_LINEAR = "all-linear"
MAX_RANK = 4096
MAX_ALPHA = 2**20


@dataclass
class LoRASettings:
    """Training low-rank adapters with PEFT, on a frozen model. Needs `--engine deepspeed`."""

    enabled: bool | None = None
    """Train adapters in place of all weights. A bare `--lora`, or any other setting here, turns
    it on."""
    r: int | None = None
    """The rank of each adapter (16)."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha / r. By default twice r."""
    target_modules: str | list[str] | None = None
    """The layers to adapt, by the ends of their names, such as `q_proj v_proj`. By default
    `all-linear`: every linear layer but the output layer."""

    def __post_init__(self) -> None:
        if self.r is not None and not 1 <= self.r <= MAX_RANK:
            raise InputError(f"lora.r must be from 1 to {MAX_RANK:,}, not {self.r}.")
        if self.alpha is not None and not 0 < self.alpha <= MAX_ALPHA:
            raise InputError(
                f"lora.alpha must be above 0 and at most {MAX_ALPHA:,}, not {self.alpha}."
            )
        if not (targets := self._targets()) or (ALL_LINEAR in targets and len(targets) > 1):
            raise InputError(
                f"lora.target_modules must be names of layers, or {ALL_LINEAR} alone, not "
                f"{self.target_modules!r:.80}."
            )

    def adapters(self) -> dict[str, Any] | None:
        """The settings that shape the adapters, with defaults filled in. None if LoRA is off."""
        asked = self.r or self.alpha or self.target_modules
        if not (asked if self.enabled is None else self.enabled):
            return None
        r = self.r or 16
        return {"r": r, "alpha": float(self.alpha or 2 * r), "target_modules": self._targets()}

    def _targets(self) -> list[str]:
        """Spaces, commas, brackets and quotes all separate names."""
        given = ALL_LINEAR if self.target_modules is None else self.target_modules
        text = given if isinstance(given, str) else " ".join(given)
        return sorted(set(re.findall(r"[^\s,\[\]'\"]+", text)))
