"""Filling in what the user left open, from the DeepSpeed JSON, the run so far and the hardware."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig
from scale_bema.data import DataConfig
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.deepspeed import settings as deepspeed_settings
from scale_bema.train.backends.settings import Precision
from scale_bema.train.bema_settings import BEMASettings
from scale_bema.train.settings import RunConfig

IDENTITY = (
    *("engine", "model", "precision", "seed", "global_batch_size", "clip_grad", "weight_decay"),
    *("lr", "min_lr", "lr_decay_style", "lr_warmup_iters", "adam_beta1", "adam_beta2", "adam_eps"),
)
"""The settings that make a run what it is. Layout, length and reporting may change on resume."""


def output_dir(config: RunConfig) -> Path:
    """By default named after the settings, so that only the same command resumes it."""
    if config.output_dir is not None:
        return Path(config.output_dir)
    # Only what is set counts, so that a later release with more settings finds the same folder.
    data = {k: v for k, v in asdict(config.data).items() if v != getattr(DataConfig, k)}
    bema = config.bema.family() and config.bema.given()
    named = [getattr(config, name) for name in (*IDENTITY, "deepspeed_config", "resume_from")]
    digest = hashlib.sha256(repr((named, data, bema)).encode()).hexdigest()
    return Path("runs", f"{Path(config.model or 'tiny').name}-{digest[:8]}")


def resolve(
    config: RunConfig, world_size: int, model_config: Any, earlier: Mapping[str, Any] | None = None
) -> tuple[RunConfig, Layout, list[str]]:
    """The complete settings, the layout, and notes on what was chosen.

    `earlier` is the record of the checkpoint that the run resumes from. Its choices stand, even
    if the present world size would suggest others.
    """
    notes: list[str] = []
    deepspeed_json = deepspeed_settings.read_json(config)
    config = _with_stated(config, deepspeed_json, notes)
    engine = import_module(f"scale_bema.train.backends.{config.engine}.settings")
    layout = engine.plan_layout(config, world_size, model_config)

    micro = config.micro_batch_size or 2
    accumulation = deepspeed_settings.lookup(deepspeed_json, "gradient_accumulation_steps")
    defaults = {
        "micro_batch_size": micro,
        "global_batch_size": micro * layout.data * (accumulation or 1),
        "precision": _best_precision(),
        "lr": 1e-4 if config.model else 3e-3,
        "zero_stage": 3 if config.engine == "deepspeed" else None,
        "output_dir": str(output_dir(config)),
    }
    if earlier:
        defaults |= {name: earlier["settings"][name] for name in ("global_batch_size", "precision")}
    config = replace(config, **{k: v for k, v in defaults.items() if getattr(config, k) is None})
    if accumulation and config.global_batch_size != micro * layout.data * accumulation:
        notes.append(
            f"gradient_accumulation_steps={accumulation} in {config.deepspeed_config} gives way "
            f"to the global batch of {config.global_batch_size}."
        )
    return replace(config, bema=_bema(config, earlier, notes)), layout, notes


def _with_stated(config: RunConfig, deepspeed_json: dict[str, Any], notes: list[str]) -> RunConfig:
    stated = deepspeed_settings.stated_settings(deepspeed_json)
    for name, value in stated.items():
        given, default = getattr(config, name), getattr(RunConfig, name)
        if given not in (value, default):
            raise InputError(
                f"{name} is {given}, but {config.deepspeed_config} makes it {value}. "
                f'Leave the setting out, or write "auto" in the file.'
            )
    if stated:
        listed = ", ".join(f"{name}={value}" for name, value in stated.items())
        notes.append(f"From {config.deepspeed_config}: {listed}.")
    if "scheduler" in deepspeed_json:
        if config.lr_decay_style != RunConfig.lr_decay_style:
            raise InputError(
                f"lr_decay_style is set, but {config.deepspeed_config} has a scheduler of its own."
            )
        notes.append(f"The learning rate follows the scheduler in {config.deepspeed_config}.")
    return replace(config, **stated)


def _best_precision() -> Precision:
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _bema(config: RunConfig, earlier: Mapping[str, Any] | None, notes: list[str]) -> BEMASettings:
    family = config.bema.family()
    if family is None:
        return BEMASettings(enabled=False)
    start = family.main.update_after
    if earlier and earlier["bema"] is None:
        start = max(start, earlier["step"])
    if config.bema.update_freq is None:
        if earlier and earlier["bema"]:
            frequency, why = earlier["bema"]["update_freq"], "as before"
        else:
            frequency = suited_update_freq(config.steps - start)
            why = f"chosen for {config.steps} steps"
        family = AverageSet.from_json(config.bema.given() | {"update_freq": frequency})
        notes.append(f"BEMA: update_freq={frequency}, {why}.")
    for name, average in family.configs.items():
        if (first := start + average.update_freq) > config.steps:
            notes.append(
                f"BEMA would make its first update at step {first}, after this run's end, so "
                f"{f'the average {name}' if name else 'bema/'} will hold the live weights. "
                f"Lower update_freq or update_after."
            )
    return replace(config.bema, enabled=True, **family.as_json())


def suited_update_freq(steps: int) -> int:
    """Leaves the EMA a little more lag than α corrects, which is where standard BEMA does best.

    Under the default schedules that lag depends on √steps / update_freq: see docs/choosing.md.
    """
    suited = min(round(2.5 * math.sqrt(max(steps, 0))), steps // 4, BEMAConfig.update_freq)
    return max(1, suited)
