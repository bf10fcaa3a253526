"""Choosing between torch's Adam and DeepSpeed's compiled op, which take different entries."""

from typing import Any

from scale_bema.errors import InputError
from scale_bema.train.backends.deepspeed.user_json import lookup

# Entries that only one of the two can honour, each with the value at which the other can too.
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


def choose(config: dict[str, Any], *, prefer_torch: bool, fused: bool, offloaded: bool) -> None:
    """Set `config` to the Adam that can honour all its entries. `fused` is for torch's."""
    params = config["optimizer"]["params"]
    for_op, for_torch = entry_for_the_op(config), _first_needing(config, _NEED_TORCH)
    if params.get("torch_adam") is True:
        for_torch = "optimizer.params.torch_adam"
    elif params.get("torch_adam") is False:
        for_op = "optimizer.params.torch_adam"
    if for_op and for_torch:
        raise InputError(
            f"In the DeepSpeed config, {for_op} needs DeepSpeed's Adam, and {for_torch} needs "
            f"torch's. Leave one of them out."
        )
    params.pop("set_grad_none", None)  # the engine clears the gradients itself
    if for_torch or (prefer_torch and not for_op):
        use_torch(params, fused=fused)
        return
    for name in ("fused", *(entry.rpartition(".")[2] for entry in _NEED_TORCH)):
        params.pop(name, None)
    if not offloaded:  # FusedAdam, like torch's, keeps its state in the masters' dtype
        params.pop("fp32_optimizer_states", None)


def use_torch(params: dict[str, Any], *, fused: bool) -> None:
    params.pop("bias_correction", None)
    params.pop("fp32_optimizer_states", None)
    params["torch_adam"] = True
    if fused and not params.get("foreach"):
        params.setdefault("fused", True)


def entry_for_the_op(config: dict[str, Any]) -> str | None:
    """The first entry that torch's Adam cannot honour."""
    return _first_needing(config, _NEED_THE_OP)


def _first_needing(config: dict[str, Any], neutral: dict[str, Any]) -> str | None:
    return next((e for e, value in neutral.items() if lookup(config, e) not in (None, value)), None)
