"""DeepSpeed's compiled optimizers, and torch's Adam in their place where they cannot be built."""

from typing import Any

from deepspeed.ops import op_builder

from scale_bema.errors import UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.train.backends.deepspeed.user_json import lookup
from scale_bema.train.config_file import one_line

# The op of each optimizer: on the device, and with the masters offloaded to the host.
_OPS = {
    "adam": ("FusedAdam", "CPUAdam"),
    "adamw": ("FusedAdam", "CPUAdam"),
    "adagrad": (None, "CPUAdagrad"),
    "lamb": ("FusedLamb", "FusedLamb"),
    "lion": ("FusedLion", "CPULion"),
}
# Entries that torch's Adam cannot honour, unless they have this default.
_NEED_THE_OP = {
    "optimizer.params.bias_correction": True,
    "optimizer.params.fp32_optimizer_states": True,
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
    "fp16.fp16_master_weights_and_grads": False,
}
_UNKNOWN_TO_TORCH = ("bias_correction", "fp32_optimizer_states", "set_grad_none")


def build_or_replace(config: dict[str, Any], notes: list[str], *, offloaded: bool) -> None:
    """Build the op that `config` needs. If any rank cannot, all change `config` to torch's Adam."""
    kind, params = config["optimizer"]["type"].lower(), config["optimizer"]["params"]
    op = _OPS.get(kind, (None, None))[offloaded]
    if op is None or params.get("torch_adam") or not (failure := _build_failure(op)):
        return
    if not op.endswith("Adam"):
        raise UnsupportedError(f"{failure} Only Adam and AdamW can do without their op.")
    for entry, default in _NEED_THE_OP.items():
        if lookup(config, entry) not in (None, default):
            raise UnsupportedError(f"{failure} {entry} in the DeepSpeed config needs it.")
    for name in _UNKNOWN_TO_TORCH:
        params.pop(name, None)
    params.update(torch_adam=True, fused=True)
    notes.append(f"{failure} torch's fused Adam takes its place, with the same settings.")


def _build_failure(op: str) -> str | None:
    """The same on all ranks. `is_compatible` does not look for a compiler: only a build tells."""
    try:
        with ranks.raise_on_all_ranks(UnsupportedError, f"Building DeepSpeed's {op}"):
            getattr(op_builder, f"{op}Builder")().load(verbose=False)
    except UnsupportedError as error:
        return one_line(error).rstrip(".") + "."
    return None
