"""What DeepSpeed needs to train on a CPU."""

import functools
from typing import Any

import deepspeed
from deepspeed.accelerator import get_accelerator

from scale_bema.engines.deepspeed import release


def on_cpu() -> bool:
    return get_accelerator().device_name() == "cpu"


def prepare() -> None:
    """Do nothing on a GPU. On a CPU, allow fp16 and skip a two-minute compilation."""
    if on_cpu():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        get_accelerator().is_fp16_supported = lambda: True
        wait_for_every_gather()


@functools.cache
def wait_for_every_gather() -> None:
    """Fix a race in ZeRO-3 of 0.18 and early 0.19, which uses weights before they arrive.

    It starts one all-gather for each parameter and waits only for the last. NCCL finishes them in
    order, but gloo runs them on several threads.
    """
    if not on_cpu() or release() >= (0, 20):
        return
    gather = deepspeed.zero.Init._allgather_params_coalesced

    def one_by_one(self: Any, param_list: list[Any], *args: Any, **kwargs: Any) -> None:
        for parameter in param_list:
            gather(self, [parameter], *args, **kwargs)

    deepspeed.zero.Init._allgather_params_coalesced = one_by_one
