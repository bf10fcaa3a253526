"""DeepSpeed's compiled optimizers, and torch's Adam in their place where they cannot be built."""

import inspect
from typing import Any

import torch
from deepspeed import ops
from deepspeed.ops import op_builder
from deepspeed.runtime import lr_schedules

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.train.backends.deepspeed import adam
from scale_bema.train.config_file import one_line

# The op of each optimizer: on the device, and with the masters offloaded to the host.
_OPS = {
    "Adam": ("FusedAdam", "CPUAdam"),
    "AdamW": ("FusedAdam", "CPUAdam"),
    "Adagrad": (None, "CPUAdagrad"),
    "Lamb": ("FusedLamb", "FusedLamb"),
    "Lion": ("FusedLion", "CPULion"),
}
_CLASSES = {
    "FusedAdam": ops.adam.FusedAdam,
    "CPUAdam": ops.adam.DeepSpeedCPUAdam,
    "CPUAdagrad": ops.adagrad.DeepSpeedCPUAdagrad,
    "FusedLamb": ops.lamb.FusedLamb,
    "FusedLion": ops.lion.FusedLion,
    "CPULion": ops.lion.DeepSpeedCPULion,
}


def build_or_replace(config: dict[str, Any], notes: list[str], *, offloaded: bool) -> None:
    """Build the op that `config` needs. If any rank cannot, all change `config` to torch's Adam."""
    kind, params = config["optimizer"]["type"], config["optimizer"]["params"]
    is_torch = kind.startswith("Adam") and params.get("torch_adam")
    op = None if is_torch else _OPS.get(kind, (None, None))[offloaded]
    _check_optimizer(kind, op, params)
    if scheduler := config.get("scheduler"):
        _check_scheduler(str(scheduler["type"]), scheduler.setdefault("params", {}))
    if op is None or not (failure := _build_failure(op)):
        return
    if not op.endswith("Adam"):
        raise UnsupportedError(f"{failure} Only Adam and AdamW can do without their op.")
    if entry := adam.entry_for_the_op(config):
        raise UnsupportedError(f"{failure} {entry} in the DeepSpeed config needs it.")
    adam.use_torch(params, fused=True)
    notes.append(f"{failure} torch's fused Adam takes its place, with the same settings.")


def _check_optimizer(kind: str, op: str | None, params: dict[str, Any]) -> None:
    """DeepSpeed hands the entries to the optimizer's class, where a wrong one is a traceback."""
    entries, name = dict(params), kind
    if kind.startswith("Adam"):  # the engine reads these two itself
        entries.pop("torch_adam", None)
        name = "AdamW" if entries.pop("adam_w_mode", True) else kind
    try:
        if op:  # only its signature, since its constructor compiles
            inspect.signature(_CLASSES[op]).bind([], **entries)
        else:
            weight = torch.zeros(1, requires_grad=True)
            weight.grad = torch.zeros(1)
            getattr(torch.optim, name)([weight], **entries).step()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"The DeepSpeed config's {kind} is wrong: {one_line(error)}") from None


def _check_scheduler(kind: str, params: dict[str, Any]) -> None:
    if not (
        scheduler := getattr(lr_schedules, kind, getattr(torch.optim.lr_scheduler, kind, None))
    ):
        raise InputError(f"Neither DeepSpeed nor torch has the scheduler {kind!r:.80}.")
    try:
        inspect.signature(scheduler).bind(None, **params)
    except TypeError as error:
        raise InputError(f"The DeepSpeed config's {kind} is wrong: {one_line(error)}") from None


def _build_failure(op: str) -> str | None:
    """The same on all ranks. `is_compatible` does not look for a compiler: only a build tells."""
    try:
        with ranks.raise_on_all_ranks(UnsupportedError, f"Building DeepSpeed's {op}"):
            getattr(op_builder, f"{op}Builder")().load(verbose=False)
    except UnsupportedError as error:
        return one_line(error).rstrip(".") + "."
    return None
