"""The trainer's settings under `exact_match`."""

from dataclasses import dataclass

from scale_bema.errors import InputError

_LIMITS = {"max_new_tokens": 2**20, "batch_size": 2**16}


@dataclass
class ExactMatchSettings:
    """Scoring greedy answers to the held-out prompts. Needs `--engine deepspeed`."""

    enabled: bool | None = None
    """At each evaluation, report the share of answers that equal the held-out ones. A bare
    `--exact_match`, or any other setting here, turns it on."""
    answer_after: str = ""
    """Compare only the line that follows the last such marker, such as '####' for GSM8K, and
    numbers by their value. By default whole answers are compared."""
    max_new_tokens: int | None = None
    """The longest answer to generate. By default twice the longest held-out one."""
    batch_size: int | None = None
    """Prompts that one data-parallel rank answers at once (16)."""
    tune: bool = False
    """Tune the weights to ship by exact match in place of loss. Needs `--bema`."""

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not 1 <= value <= limit:
                raise InputError(f"exact_match.{name} must be from 1 to {limit:,}, not {value}.")
        if self.answer_after.isspace():
            raise InputError("exact_match.answer_after must be a marker, and is blank.")

    @property
    def on(self) -> bool:
        asked = self.answer_after or self.max_new_tokens or self.batch_size or self.tune
        return bool(asked if self.enabled is None else self.enabled)

    @property
    def tunes(self) -> bool:
        return self.on and self.tune
