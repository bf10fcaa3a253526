"""Filling in what the user left open, from the engine's config, the checkpoint and the hardware."""

import hashlib
import math
from dataclasses import asdict, fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging.average_set import AverageSet, Choice
from scale_bema.averaging.config import suited_update_freq
from scale_bema.checkpoint.trainer_state import RunRecord
from scale_bema.data.config import CACHE_SETTINGS, DataConfig
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.train.config import ResolvedConfig, RunConfig
from scale_bema.train.settings import RIVALS, BEMASettings, Precision, Settings

# JOINED train.derived:
# The batch, the length and the warm-up, where they are given relative to the run.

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


# JOINED train.resolve:
# Filling in what the user left open, from the engine's config, the checkpoint and the hardware.

IDENTITY = (
    *("engine", "model", "precision", "seed", "global_batch_size", "clip_grad", "weight_decay"),
    *("lr", "min_lr", "lr_decay_style", "lr_warmup_iters", "adam_beta1", "adam_beta2", "adam_eps"),
)
"""The settings that make a run what it is. Layout, length and reporting may change on resume."""
LATER_IDENTITY = ("lr_wsd_decay_iters",)
"""More of them, which count towards the default folder's name only where they are set."""
EARLIER_MAX_LENGTH = 1024
"""The default of `data.max_length` in earlier releases."""


def output_dir(config: RunConfig) -> Path:
    """By default named after the settings, so that only the same command resumes it."""
    if config.output_dir is not None:
        return Path(config.output_dir)
    # A run that has begun keeps its folder. Earlier releases named it after only the last
    # --data.eval, and without their default length.
    data = replace(config.data, eval=config.last_eval_flag or config.data.eval)
    if data.max_length == EARLIER_MAX_LENGTH:
        data = replace(data, max_length=None)
    folder, earlier = _named_folder(config, config.data), _named_folder(config, data)
    return earlier if earlier.exists() and not folder.exists() else folder


def _named_folder(config: RunConfig, data_config: DataConfig) -> Path:
    # Only what is set counts, so that a later release with more settings finds the same folder.
    data = {k: v for k, v in asdict(data_config).items() if v != getattr(DataConfig, k)}
    data = {k: v for k, v in data.items() if k not in (*CACHE_SETTINGS, "encoding")}
    bema = config.bema.averages() and config.bema.given()
    named = [getattr(config, name) for name in IDENTITY]
    named += [config.backend.config_file(), config.resume_from]
    later = relative_settings(config) | {name: getattr(config, name) for name in LATER_IDENTITY}
    later |= {"epochs": config.epochs, "lora": config.lora.adapters()} | config.backend.identity()
    named += [(name, value) for name, value in later.items() if value]
    digest = hashlib.sha256(repr((named, data, bema)).encode()).hexdigest()
    return Path("runs", f"{Path(config.model or 'tiny').name}-{digest[:8]}")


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

    `earlier` is the record of the checkpoint that the run resumes from. Its choices stand, even
    if the present world size would suggest others. Without `epoch_size`, the number of training
    examples, `epochs` stays unresolved. `resumes` says that the run has a checkpoint of its own.
    """
    notes: list[str] = []
    settings = config.backend.complete(config, config.given, notes)
    if not resumes:  # a run that has begun must keep its settings, used or not
        chosen = config.given - config.listed
        config.backend.refuse_unused(settings, chosen)
        if "min_lr" in chosen and settings.min_lr and settings.lr_decay_style == "constant":
            raise InputError("min_lr is set, but would have no effect: lr_decay_style is constant.")
    layout = config.backend.layout(world_size, model_config)
    micro = settings.micro_batch_size or DEFAULT_MICRO_BATCH_SIZE
    accumulation = config.backend.accumulation_steps()
    defaults = {
        "micro_batch_size": micro,
        "global_batch_size": micro * layout.data,
        "precision": _best_precision(),
        "lr": 1e-4 if settings.model else 3e-3,
        "output_dir": str(output_dir(config)),
        **_batching(settings, earlier, notes),
    }
    if earlier:
        defaults |= {name: earlier.settings[name] for name in ("global_batch_size", "precision")}
    values = {field.name: getattr(settings, field.name) for field in fields(Settings)}
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    if settings.gradient_accumulation_steps:
        values["global_batch_size"] = accumulated_batch(
            config, settings, layout.data, earlier, notes
        )
    elif accumulation:
        values["global_batch_size"] = batch_from_json(
            config, settings, layout.data, earlier, notes, resumes=resumes
        )
    values |= length(settings, values["global_batch_size"], epoch_size, earlier, notes)
    if adapters := settings.lora.adapters():
        if layout.tensor > 1:
            raise UnsupportedError("--lora does not work with tensor_parallel.autotp_size.")
        values["lora"] = replace(settings.lora, enabled=True, **adapters)
    backend = config.backend.with_defaults(
        earlier.counters if earlier else None, one_gpu=world_size == 1 and torch.cuda.is_available()
    )
    saved = earlier.optimization if earlier and resumes else None
    values["backend"] = backend.for_model(model_config, saved, notes)
    values["bema"] = _bema(settings.bema, values["steps"], earlier, notes)
    relative = relative_settings(settings, accumulation)
    return ResolvedConfig(**values, layout=layout, relative=relative), notes


def _batching(settings: Settings, earlier: RunRecord | None, notes: list[str]) -> dict[str, Any]:
    """A resumed run keeps its way of batching, unless the settings name another."""
    if settings.packing is False:
        return {}
    before = (earlier.batching or {"packing": False}) if earlier else {"packing": True}
    if settings.packing is None and not (before["packing"] or settings.max_tokens_per_micro_batch):
        notes.append("The run goes on unpacked, as before.")
        return before
    return before | {"packing": True}


def _best_precision() -> Precision:
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _bema(
    bema: BEMASettings, steps: int, earlier: RunRecord | None, notes: list[str]
) -> BEMASettings:
    averages = bema.averages()
    if averages is None:
        return BEMASettings(enabled=False)
    start = averages.main.update_after
    if earlier and earlier.bema is None:
        start = max(start, earlier.step)
    if bema.update_freq is None:
        if earlier and earlier.bema:
            frequency, why = earlier.bema["update_freq"], "as before"
        else:
            frequency = suited_update_freq(steps - start)
            why = f"chosen for {steps} steps"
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
