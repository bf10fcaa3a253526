"""BEMA in Megatron-LM's own `pretrain` loop, which takes callbacks from Megatron-Core 0.20 on."""

from scale_bema.errors import UnsupportedError

try:
    import megatron.training.callbacks  # noqa: F401
except ModuleNotFoundError as error:
    if error.name not in ("megatron.training", "megatron.training.callbacks"):
        raise
    raise UnsupportedError(
        "Megatron-LM's `pretrain` takes callbacks from megatron-core 0.20 on. With an older "
        "release, call `attach` in a loop of your own."
    ) from error

from scale_bema.integrations.megatron_lm.callback import MegatronBEMACallback

__all__ = ["MegatronBEMACallback"]
