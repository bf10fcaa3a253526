"""The complete config for `deepspeed.initialize`, from the user's JSON and the settings."""

import copy
from typing import Any

from scale_bema.errors import InputError
from scale_bema.train.backends.deepspeed import adam
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.deepspeed.user_json import SYNONYMS, lookup, optimizer_type
from scale_bema.train.settings import ResolvedSettings


def engine_config(
    settings: ResolvedSettings, ds: DeepSpeedSettings, hidden_size: int | None, *, on_cpu: bool
) -> dict[str, Any]:
    hidden = hidden_size or 4096
    # DeepSpeed's own bucket sizes suit billions of parameters and waste gigabytes on fewer.
    buckets = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    config = copy.deepcopy(ds.json) or {"zero_optimization": dict(buckets)}
    layout = settings.layout
    config.setdefault("zero_optimization", {})["stage"] = ds.stage
    if on_cpu:  # where ZeRO-1 and 2 before late 0.19 reduce only contiguous gradients
        config["zero_optimization"].pop("contiguous_gradients", None)
    if lookup(config, f"{settings.precision}.enabled") is False:
        raise InputError(
            f"precision is {settings.precision}, but {ds.deepspeed_config} turns that off. Give "
            f'another --precision, or write "auto" in the file.'
        )
    for precision in ("bf16", "fp16"):
        config.setdefault(precision, {})["enabled"] = settings.precision == precision
    # DeepSpeed needs whole micro-batches on every rank, so a batch is padded with masked rows.
    rows_at_once = settings.micro_batch_size * layout.data
    accumulation = -(-settings.global_batch_size // rows_at_once)
    if settings.max_tokens_per_micro_batch:
        # The back end marks a step's last micro-batch. At 1, an offloading ZeRO-2 keeps no others.
        accumulation = max(2, accumulation)
    config.pop("train_batch_size", None)  # DeepSpeed derives it
    config.update(
        train_micro_batch_size_per_gpu=settings.micro_batch_size,
        gradient_accumulation_steps=accumulation,
        gradient_clipping=settings.clip_grad,
    )
    _choose_optimizer(config, on_cpu=on_cpu, offloaded=ds.masters_on_host())
    return _fill_auto(config, _auto_values(settings, buckets))


def _choose_optimizer(config: dict[str, Any], *, on_cpu: bool, offloaded: bool) -> None:
    """AdamW unless the JSON names another; torch's own where DeepSpeed's would need compiling."""
    is_named = lookup(config, "optimizer.type") is not None
    optimizer = config.setdefault("optimizer", {})
    optimizer["type"] = optimizer_type(config)
    params = optimizer.setdefault("params", {})
    params.setdefault("lr", "auto")
    params.setdefault("weight_decay", "auto")
    if optimizer["type"] in ("Adam", "AdamW"):
        params.setdefault("betas", "auto")
        params.setdefault("eps", "auto")
        prefer_torch = on_cpu or not (is_named or offloaded)
        adam.choose(config, prefer_torch=prefer_torch, fused=not is_named, offloaded=offloaded)
    config.setdefault("zero_allow_untested_optimizer", True)


def _auto_values(settings: ResolvedSettings, buckets: dict[str, int]) -> dict[str, Any]:
    """What "auto" stands for: the same as under Transformers' Trainer."""
    return {
        **{path: getattr(settings, n) for path, n in SYNONYMS.items() if n != "zero_stage"},
        **{f"zero_optimization.{name}": size for name, size in buckets.items()},
        "optimizer.params.betas": [settings.adam_beta1, settings.adam_beta2],
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": settings.lr,
        "scheduler.params.warmup_num_steps": max(1, settings.lr_warmup_iters),
        "scheduler.params.total_num_steps": settings.steps,
        "amp.enabled": False,
        "amp.opt_level": "O1",
    }


def _fill_auto(section: dict[str, Any], values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    filled = {}
    for key, value in section.items():
        path = prefix + key
        if isinstance(value, dict):
            filled[key] = _fill_auto(value, values, f"{path}.")
        elif value != "auto":
            filled[key] = value
        elif path in values:
            filled[key] = values[path]
        elif prefix.startswith(("optimizer.", "scheduler.")):
            raise InputError(f'{path} in the DeepSpeed config cannot be "auto": give it a value.')
        # Any other "auto" is left out, which gives DeepSpeed's default.
    return filled
