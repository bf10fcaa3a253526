"""What DeepSpeed needs to train on a CPU. The trainer and the tests use it; the hook never does."""

import deepspeed
from deepspeed.accelerator import get_accelerator


def on_cpu() -> bool:
    return get_accelerator().device_name() == "cpu"


def prepare() -> None:
    """Do nothing on a GPU. On a CPU, allow fp16 and skip a two-minute compilation."""
    if on_cpu():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        get_accelerator().is_fp16_supported = lambda: True
