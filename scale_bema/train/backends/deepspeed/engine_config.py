"""The complete config for `deepspeed.initialize`, from the user's JSON and the settings.

Most of the work is choosing the optimizer. Adam is either torch's or DeepSpeed's compiled op, which
take different entries, and torch's stands in where the op cannot be built.
"""

import copy
import inspect
from typing import Any

import torch
from deepspeed import ops
from deepspeed.ops import op_builder
from deepspeed.runtime import lr_schedules

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.train.backends.deepspeed.settings import (
    SYNONYMS,
    DeepSpeedSettings,
    lookup,
    optimizer_type,
)
from scale_bema.train.config_file import one_line
from scale_bema.train.settings import ResolvedSettings

# Entries that only one kind of Adam can honour, each with the value at which it has no effect.
_NEED_THE_OP = {
    "optimizer.params.bias_correction": True,
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
    "fp16.fp16_master_weights_and_grads": False,
}
_NEED_TORCH = {
    "optimizer.params.amsgrad": False,
    "optimizer.params.maximize": False,
    "optimizer.params.foreach": False,
}

# The op of each optimizer: on the device, and with the masters offloaded to the host.
_OPS = {
    "Adam": ("FusedAdam", "CPUAdam"),
    "AdamW": ("FusedAdam", "CPUAdam"),
    "Adagrad": (None, "CPUAdagrad"),
    "Lamb": ("FusedLamb", "FusedLamb"),
    "Lion": ("FusedLion", "CPULion"),
}
_OP_CLASSES = {
    "FusedAdam": ops.adam.FusedAdam,
    "CPUAdam": ops.adam.DeepSpeedCPUAdam,
    "CPUAdagrad": ops.adagrad.DeepSpeedCPUAdagrad,
    "FusedLamb": ops.lamb.FusedLamb,
    "FusedLion": ops.lion.FusedLion,
    "CPULion": ops.lion.DeepSpeedCPULion,
}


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
    if on_cpu:  # there, ZeRO-1 and 2 before late 0.19 reduce only contiguous gradients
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
        # A token budget may give more micro-batches than this, so `train_step` marks the last one
        # itself. At accumulation 1, ZeRO-2 with offload would drop the gradients of all the others.
        accumulation = max(2, accumulation)
    config.pop("train_batch_size", None)  # DeepSpeed derives it
    config.update(
        train_micro_batch_size_per_gpu=settings.micro_batch_size,
        gradient_accumulation_steps=accumulation,
        gradient_clipping=settings.clip_grad,
    )
    _choose_optimizer(config, on_cpu=on_cpu, offloaded=ds.masters_on_host())
    return _fill_auto(config, _auto_values(settings, buckets))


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
        _choose_adam(config, prefer_torch=prefer_torch, fused=not is_named, offloaded=offloaded)
    config.setdefault("zero_allow_untested_optimizer", True)


def _choose_adam(
    config: dict[str, Any], *, prefer_torch: bool, fused: bool, offloaded: bool
) -> None:
    """Set `config` to the Adam that can honour all its entries. `fused` is for torch's Adam."""
    params = config["optimizer"]["params"]
    needs_op = _first_in_effect(config, _NEED_THE_OP)
    needs_torch = _first_in_effect(config, _NEED_TORCH)
    if params.get("torch_adam") is True:
        needs_torch = "optimizer.params.torch_adam"
    elif params.get("torch_adam") is False:
        needs_op = "optimizer.params.torch_adam"
    if needs_op and needs_torch:
        raise InputError(
            f"In the DeepSpeed config, {needs_op} needs DeepSpeed's Adam, and {needs_torch} needs "
            f"torch's. Leave one of them out."
        )
    params.pop("set_grad_none", None)  # the engine clears the gradients itself
    if needs_torch or (prefer_torch and not needs_op):
        _use_torch_adam(params, fused=fused)
        return
    for name in ("fused", *(entry.rpartition(".")[2] for entry in _NEED_TORCH)):
        params.pop(name, None)
    if not offloaded:  # FusedAdam, like torch's, keeps its state in the masters' dtype
        params.pop("fp32_optimizer_states", None)


def _use_torch_adam(params: dict[str, Any], *, fused: bool) -> None:
    params.pop("bias_correction", None)
    params.pop("fp32_optimizer_states", None)
    params["torch_adam"] = True
    if fused and not params.get("foreach"):
        params.setdefault("fused", True)


def _first_in_effect(config: dict[str, Any], neutral: dict[str, Any]) -> str | None:
    """The first entry that `config` sets to something other than its `neutral` value."""
    return next((e for e, value in neutral.items() if lookup(config, e) not in (None, value)), None)


def build_optimizer_op(config: dict[str, Any], notes: list[str], *, offloaded: bool) -> None:
    """Compile the optimizer's op. If any rank cannot, all ranks switch `config` to torch's Adam."""
    kind, params = config["optimizer"]["type"], config["optimizer"]["params"]
    is_torch = kind.startswith("Adam") and params.get("torch_adam")
    op = None if is_torch else _OPS.get(kind, (None, None))[offloaded]
    _check_optimizer(kind, op, params)
    if scheduler := config.get("scheduler"):
        _check_scheduler(str(scheduler["type"]), scheduler.setdefault("params", {}))
    if op is None:
        return
    # The builder's `is_compatible` does not look for a compiler, so only a build tells.
    try:
        with ranks.raise_on_all_ranks(UnsupportedError, f"Building DeepSpeed's {op}"):
            getattr(op_builder, f"{op}Builder")().load(verbose=False)
        return
    except UnsupportedError as error:
        failure = one_line(error).rstrip(".") + "."
    if not op.endswith("Adam"):
        raise UnsupportedError(f"{failure} Only Adam and AdamW can do without their op.")
    if entry := _first_in_effect(config, _NEED_THE_OP):
        raise UnsupportedError(f"{failure} {entry} in the DeepSpeed config needs it.")
    _use_torch_adam(params, fused=True)
    notes.append(f"{failure} torch's fused Adam takes its place, with the same settings.")


def _check_optimizer(kind: str, op: str | None, params: dict[str, Any]) -> None:
    """Try `params` on the optimizer's class, so a wrong one gives a message, not a traceback."""
    entries, name = dict(params), kind
    if kind.startswith("Adam"):  # the engine reads these two itself
        entries.pop("torch_adam", None)
        name = "AdamW" if entries.pop("adam_w_mode", True) else kind
    try:
        if op:  # check only the signature, since the constructor compiles the op
            inspect.signature(_OP_CLASSES[op]).bind([], **entries)
        else:
            weight = torch.zeros(1, requires_grad=True)
            weight.grad = torch.zeros(1)
            getattr(torch.optim, name)([weight], **entries).step()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"The DeepSpeed config's {kind} is wrong: {one_line(error)}") from None


def _check_scheduler(kind: str, params: dict[str, Any]) -> None:
    scheduler = getattr(lr_schedules, kind, getattr(torch.optim.lr_scheduler, kind, None))
    if not scheduler:
        raise InputError(f"Neither DeepSpeed nor torch has the scheduler {kind!r:.80}.")
    try:
        inspect.signature(scheduler).bind(None, **params)
    except TypeError as error:
        raise InputError(f"The DeepSpeed config's {kind} is wrong: {one_line(error)}") from None
