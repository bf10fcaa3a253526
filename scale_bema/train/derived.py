"""The batch, the length and the warm-up, where they are given relative to the run."""

import math
from fractions import Fraction

from scale_bema.errors import InputError
from scale_bema.run_folder.trainer_state import RunRecord
from scale_bema.train.config import RunConfig
from scale_bema.train.rivals import RIVALS
from scale_bema.train.settings import Settings

DEFAULT_MICRO_BATCH_SIZE = 2


def relative_settings(settings: Settings, json_accumulation: int | None = None) -> dict[str, float]:
    """While these stay the same, a resumed run keeps the warm-up and batch that they first gave."""
    found = {"warmup_ratio": settings.warmup_ratio}
    count = settings.gradient_accumulation_steps or json_accumulation
    if count and not settings.global_batch_size:
        found["rank_batch_size"] = (settings.micro_batch_size or DEFAULT_MICRO_BATCH_SIZE) * count
    return {name: value for name, value in found.items() if value}


def accumulated_batch(
    config: RunConfig,
    settings: Settings,
    data_ranks: int,
    earlier: RunRecord | None,
    notes: list[str],
) -> int:
    count = settings.gradient_accumulation_steps or 1
    if (stated := config.backend.accumulation_steps()) not in (None, count):
        raise InputError(
            f"gradient_accumulation_steps is {count}, but {config.backend.config_file()} makes it "
            f'{stated}. Leave the setting out, or write "auto" in the file.'
        )
    batch, product = _product(count, settings, data_ranks)
    if settings.global_batch_size not in (None, batch):
        raise InputError(
            f"{product}, but global_batch_size is {settings.global_batch_size}. Give one of them."
        )
    if earlier and (before := earlier.settings["global_batch_size"]) != batch:
        unchanged = earlier.relative.get("rank_batch_size") == batch // data_ranks
        if unchanged and not settings.global_batch_size:
            notes.append(f"{product}, but the run keeps its global batch of {before}.")
            return before
        notes.append(f"{product}, where the checkpoint's global batch was {before}.")
    return batch


def batch_from_json(
    config: RunConfig,
    settings: Settings,
    data_ranks: int,
    earlier: RunRecord | None,
    notes: list[str],
    *,
    resumes: bool,
) -> int:
    """The global batch where only the engine's config file states the accumulation."""
    batch, product = _product(config.backend.accumulation_steps() or 1, settings, data_ranks)
    product = f"In {config.backend.config_file()}, {product}"
    asked = settings.global_batch_size
    if not resumes and asked not in (None, batch):
        raise InputError(
            f'{product}, but global_batch_size is {asked}. Leave that out, or write "auto".'
        )
    if resumes and earlier and (before := earlier.settings["global_batch_size"]) != batch:
        share = batch // data_ranks
        if earlier.relative.get("rank_batch_size", share) == share:  # only the ranks have changed
            notes.append(f"{product}, but the run keeps its global batch of {before}.")
            return asked or before
    return asked or batch


def _product(count: int, settings: Settings, data_ranks: int) -> tuple[int, str]:
    micro = settings.micro_batch_size or DEFAULT_MICRO_BATCH_SIZE
    batch = count * micro * data_ranks
    return batch, (
        f"gradient_accumulation_steps={count} × micro_batch_size={micro} × {data_ranks} "
        f"data-parallel rank(s) is {batch}"
    )


def length(
    settings: Settings,
    batch: int,
    epoch_size: int | None,
    earlier: RunRecord | None,
    notes: list[str],
) -> dict[str, int | None]:
    """`steps` and `lr_warmup_iters`, with the settings that they were derived from unset."""
    steps, warmup = settings.steps, settings.lr_warmup_iters
    if settings.epochs:
        if epoch_size is None:
            return {}
        # Counted from the checkpoint, whose steps may have had another size under `resume_from`.
        step, seen = (earlier.step, earlier.examples) if earlier else (0, 0)
        steps = max(1, step + math.ceil((_decimal(settings.epochs) * epoch_size - seen) / batch))
    if settings.warmup_ratio:
        warmup = _warmup(settings.warmup_ratio, steps, earlier, notes)
    return {"steps": steps, "lr_warmup_iters": warmup, **dict.fromkeys(RIVALS)}


def _warmup(ratio: float, steps: int, earlier: RunRecord | None, notes: list[str]) -> int:
    warmup = math.ceil(_decimal(ratio) * steps)
    if earlier and earlier.relative.get("warmup_ratio") == ratio:
        warmup = earlier.settings["lr_warmup_iters"]
        notes.append(f"The warm-up is {warmup} steps, as before.")
    else:
        notes.append(f"warmup_ratio={ratio} is a warm-up of {warmup} steps.")
    return warmup


def _decimal(number: float) -> Fraction:
    """The number as it was typed. In floats, 0.07 × 100 would be rounded up to 8."""
    return Fraction(str(number))
