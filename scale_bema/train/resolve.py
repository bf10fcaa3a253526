"""Filling in what the user left open, from the engine's config, the checkpoint and the hardware.

Throughout, `earlier` is the record of the checkpoint that the run resumes from, and `notes`
collects the lines that tell the user what was chosen.
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from fractions import Fraction
from typing import Any

import torch

from scale_bema.averaging.average_set import AverageSet, Choice
from scale_bema.averaging.config import suited_update_freq
from scale_bema.checkpoint.trainer_state import RunRecord
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.config import RunConfig
from scale_bema.train.flags import BACKENDS
from scale_bema.train.run_name import output_dir
from scale_bema.train.settings import (
    MUTUALLY_EXCLUSIVE,
    BEMASettings,
    Precision,
    ResolvedSettings,
    Settings,
)

DEFAULT_MICRO_BATCH_SIZE = 2


@dataclass(kw_only=True)
class ResolvedConfig(ResolvedSettings):
    """What a job runs with: the complete settings, and those of its engine."""

    backend: BackendSettings

    def as_settings(self) -> dict[str, Any]:
        """All settings in a form that `--config` accepts. Other engines' keep their defaults."""
        own = asdict(self)
        values = {field.name: own[field.name] for field in fields(Settings)}
        for kind in BACKENDS.values():
            values |= asdict(kind())
        return values | self.backend.resolved()

    def describe_engine(self) -> str:
        layout = self.layout
        return (
            f"{self.backend} on {layout.world_size:,} rank(s) (data {layout.data} × tensor "
            f"{layout.tensor} × pipeline {layout.pipeline} × context {layout.context}"
            f"{', sequence parallel' if layout.sequence_parallel else ''})"
        )


def resolve(
    config: RunConfig,
    world_size: int,
    model_config: Any,
    earlier: RunRecord | None = None,
    epoch_size: int | None = None,
    *,
    resumes: bool = False,
) -> tuple[ResolvedConfig, list[str]]:
    """The complete settings, and notes on what was chosen.

    The choices in `earlier` are kept, even if this world size would suggest others. `resumes` says
    that `earlier` is the run's own checkpoint, not that of `--resume_from`. Without `epoch_size`,
    the number of training examples, `epochs` stays unresolved.
    """
    notes: list[str] = []
    backend = config.backend
    settings = backend.complete(config, config.given, notes)
    if not resumes:  # a resumed run must keep its settings, even those without effect
        chosen = config.given - config.from_saved_config
        backend.refuse_unused(settings, chosen)
        if "min_lr" in chosen and settings.min_lr and settings.lr_decay_style == "constant":
            raise InputError("min_lr is set, but would have no effect: lr_decay_style is constant.")
    layout = backend.layout(world_size, model_config)

    micro = settings.micro_batch_size or DEFAULT_MICRO_BATCH_SIZE
    defaults = {
        "micro_batch_size": micro,
        "global_batch_size": micro * layout.data,
        "precision": _best_precision(),
        "lr": 1e-4 if settings.model else 3e-3,
        "output_dir": str(output_dir(config)),
        **_packing_defaults(settings, earlier, notes),
    }
    if earlier:
        defaults |= {name: earlier.settings[name] for name in ("global_batch_size", "precision")}
    values = {field.name: getattr(settings, field.name) for field in fields(Settings)}
    values |= {name: value for name, value in defaults.items() if values[name] is None}

    # The checkpoint records these inputs beside the warm-up and the batch that they gave, so that a
    # resume can tell whether the user changed them, or only the world size or the run's length.
    relative = {"warmup_ratio": settings.warmup_ratio} if settings.warmup_ratio else {}
    if accumulation := settings.gradient_accumulation_steps or backend.accumulation_steps():
        values["global_batch_size"] = _accumulated_batch(
            settings, backend, accumulation, micro, layout.data, earlier, notes, resumes=resumes
        )
        if not settings.global_batch_size:
            relative["rank_batch_size"] = micro * accumulation
    values |= _steps_and_warmup(settings, values["global_batch_size"], epoch_size, earlier, notes)

    if adapters := settings.lora.adapters():
        if layout.tensor > 1:
            raise UnsupportedError("--lora does not work with tensor_parallel.autotp_size.")
        values["lora"] = replace(settings.lora, enabled=True, **adapters)
    one_gpu = world_size == 1 and torch.cuda.is_available()
    backend = backend.with_defaults(earlier.counters if earlier else None, one_gpu=one_gpu)
    saved = earlier.optimization if earlier and resumes else None
    backend = backend.with_model_defaults(model_config, saved, notes)
    values["bema"] = _resolved_bema(settings.bema, values["steps"], earlier, notes)
    return ResolvedConfig(**values, backend=backend, layout=layout, relative=relative), notes


def _best_precision() -> Precision:
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _packing_defaults(
    settings: Settings, earlier: RunRecord | None, notes: list[str]
) -> dict[str, Any]:
    """A resumed run keeps its way of batching, unless the settings name another."""
    if settings.packing is False:
        return {}
    before = (earlier.batching or {"packing": False}) if earlier else {"packing": True}
    if settings.packing is None and not (before["packing"] or settings.max_tokens_per_micro_batch):
        notes.append("The run goes on unpacked, as before.")
        return before
    return before | {"packing": True}


def _accumulated_batch(
    settings: Settings,
    backend: BackendSettings,
    accumulation: int,
    micro: int,
    data_ranks: int,
    earlier: RunRecord | None,
    notes: list[str],
    *,
    resumes: bool,
) -> int:
    """The global batch, where the settings or the engine's config file state the accumulation.

    A run that resumes with only its number of ranks changed keeps its global batch.
    """
    rank_batch, asked = accumulation * micro, settings.global_batch_size
    batch = rank_batch * data_ranks
    product = (
        f"gradient_accumulation_steps={accumulation} × micro_batch_size={micro} × {data_ranks} "
        f"data-parallel rank(s) is {batch}"
    )
    before = earlier.settings["global_batch_size"] if earlier else batch
    rank_batch_before = earlier.relative.get("rank_batch_size") if earlier else None

    if settings.gradient_accumulation_steps:
        if (stated := backend.accumulation_steps()) not in (None, accumulation):
            raise InputError(
                f"gradient_accumulation_steps is {accumulation}, but {backend.config_file()} makes "
                f'it {stated}. Leave the setting out, or write "auto" in the file.'
            )
        if asked not in (None, batch):
            raise InputError(f"{product}, but global_batch_size is {asked}. Give one of them.")
        keeps_batch = rank_batch_before == rank_batch and not asked
        if before != batch and not keeps_batch:
            notes.append(f"{product}, where the checkpoint's global batch was {before}.")
    else:
        product = f"In {backend.config_file()}, {product}"
        # A resumed run's config.yaml has its global batch, and the file may be for other ranks.
        if not resumes and asked not in (None, batch):
            raise InputError(
                f'{product}, but global_batch_size is {asked}. Leave that out, or write "auto".'
            )
        keeps_batch = resumes and rank_batch_before in (None, rank_batch)

    if before != batch and keeps_batch:
        notes.append(f"{product}, but the run keeps its global batch of {before}.")
        return asked or before
    return asked or batch


def _steps_and_warmup(
    settings: Settings,
    batch: int,
    epoch_size: int | None,
    earlier: RunRecord | None,
    notes: list[str],
) -> dict[str, int | None]:
    """`steps` and `lr_warmup_iters`, and None for the relative settings such as `epochs`."""
    steps, warmup = settings.steps, settings.lr_warmup_iters
    if settings.epochs:
        if epoch_size is None:
            return {}
        # Counted from the checkpoint, whose steps may have had another size under `resume_from`.
        step, seen = (earlier.step, earlier.examples) if earlier else (0, 0)
        steps = max(1, step + math.ceil((_as_typed(settings.epochs) * epoch_size - seen) / batch))
    if ratio := settings.warmup_ratio:
        if earlier and earlier.relative.get("warmup_ratio") == ratio:
            warmup = earlier.settings["lr_warmup_iters"]
            notes.append(f"The warm-up is {warmup} steps, as before.")
        else:
            warmup = math.ceil(_as_typed(ratio) * steps)
            notes.append(f"warmup_ratio={ratio} is a warm-up of {warmup} steps.")
    return {"steps": steps, "lr_warmup_iters": warmup, **dict.fromkeys(MUTUALLY_EXCLUSIVE)}


def _as_typed(number: float) -> Fraction:
    """The exact decimal. In floats, 0.07 × 100 would be rounded up to 8."""
    return Fraction(str(number))


def _resolved_bema(
    bema: BEMASettings, steps: int, earlier: RunRecord | None, notes: list[str]
) -> BEMASettings:
    averages = bema.averages()
    if averages is None:
        return BEMASettings(enabled=False)
    start = averages.main.update_after
    if earlier and earlier.bema is None:  # averaging is turned on at this resume
        start = max(start, earlier.step)
    if bema.update_freq is None:
        if earlier and earlier.bema:
            frequency, why = earlier.bema["update_freq"], "as before"
        else:
            frequency, why = suited_update_freq(steps - start), f"chosen for {steps} steps"
        averages = AverageSet.from_json(bema.given() | {"update_freq": frequency})
        if any(method.config.uses("update_freq") for method in averages.methods):
            notes.append(f"BEMA: update_freq={frequency}, {why}.")
    for name in (None, *averages.extra):
        if (first := start + averages.method(Choice(average=name)).first_update()) > steps:
            notes.append(
                f"BEMA would make its first update at step {first}, after this run's end, so "
                f"{f'the average {name}' if name else 'bema/'} will hold the live weights. "
                f"Lower update_freq or update_after."
            )
    if not bema.tunes:
        bema = replace(bema, tune_examples=None)
    return replace(bema, enabled=True, tune=bema.tunes, **averages.as_json())
