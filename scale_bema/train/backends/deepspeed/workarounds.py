"""Set-ups in which DeepSpeed trains wrongly, most of them silently. Each is patched or refused."""

from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from scale_bema.engines.deepspeed import release
from scale_bema.errors import UnsupportedError


def apply(engine: Any) -> None:
    """Patch `engine`, whose `backward` must always be called with `scale_wrt_gas=False`."""
    optimizer = engine.optimizer
    if isinstance(optimizer, FP16_Optimizer) and engine.fp16_enabled() and release() < (0, 18, 2):
        raise _refusal("skips every step of its fused Adam in fp16 without ZeRO", "0.18.2")
    if isinstance(optimizer, BF16_Optimizer) and engine.dp_world_size > 1 and release() < (0, 19):
        fault = "leaves the last micro-batch unreduced under ZeRO-1 in bf16 with fp32 gradients"
        raise _refusal(fault, "0.19")

    if release() == (0, 18, 3):
        # This hook divides by the accumulation steps, whatever `scale_wrt_gas` says.
        engine._backward_prologue_per_tensor = lambda gradient: gradient
    if (0, 18, 7) <= release() < (0, 19) and hasattr(optimizer, "bit16_groups_flat"):
        # ZeRO-1 and 2 leave these requiring gradients, and gloo then refuses to gather them.
        for flats in (optimizer.bit16_groups_flat, *optimizer.parallel_partitioned_bit16_groups):
            flats[:] = [flat.detach() for flat in flats]
    if isinstance(optimizer, FP16_Optimizer | FP16_UnfusedOptimizer):
        _scale_loss(engine)
    if isinstance(optimizer, FP16_UnfusedOptimizer):
        _unscale_norm_and_clear_grads(optimizer)
    if engine.zero_optimization_stage() == 2:
        if optimizer.cpu_offload and release() < (0, 19):
            _fix_offloaded_accumulation(optimizer)
        elif release() < (0, 18, 3):
            _fix_accumulation(optimizer)


def _refusal(fault: str, fixed_in: str) -> UnsupportedError:
    return UnsupportedError(
        f"DeepSpeed {deepspeed.__version__} {fault}. Use ZeRO-2, or install {fixed_in} or later."
    )


def _loss_scale(optimizer: Any) -> float:
    return getattr(optimizer, "loss_scale_config", optimizer).cur_scale


def _scale_loss(engine: Any) -> None:
    """From 0.18.3, every optimizer divides by the loss scale, but only ZeRO multiplies by it."""
    backward = engine.backward

    def scaled(loss: torch.Tensor, **options: Any) -> Any:
        # Setting the gradient, unlike multiplying it, is also right where DeepSpeed does scale.
        loss.register_hook(lambda one: torch.full_like(one, _loss_scale(engine.optimizer)))
        return backward(loss, **options)

    engine.backward = scaled


def _unscale_norm_and_clear_grads(optimizer: Any) -> None:
    """This optimizer reports a loss-scaled norm, and before 0.18.6 never clears bf16 gradients."""
    step = optimizer.step

    def finishing() -> None:
        scale = _loss_scale(optimizer)
        if not step():  # True after an overflow, which has no norm
            optimizer._global_grad_norm /= scale
        optimizer.zero_grad()

    optimizer.step = finishing


def _fix_accumulation(optimizer: Any) -> None:
    """ZeRO-2 sums in `all_grad_tensors`, but starts anew whenever `averaged_gradients` is empty.

    That dict is filled only after a step's last micro-batch, so the earlier ones would be lost.
    """
    epilogue = optimizer.independent_gradient_partition_epilogue

    def continuing() -> None:
        optimizer.averaged_gradients.update(optimizer.all_grad_tensors)
        epilogue()

    optimizer.independent_gradient_partition_epilogue = continuing


def _fix_offloaded_accumulation(optimizer: Any) -> None:
    """ZeRO-2 adds the host's sum to each gradient, but stores a gradient only in micro-step 0.

    So only a step's first and last micro-batches would count.
    """
    accumulate = optimizer.async_accumulate_grad_in_cpu_via_gpu

    def storing(parameter: Any) -> None:
        accumulate(parameter)
        if (micro_step := optimizer.micro_step_id) > 0:
            optimizer.micro_step_id = 0
            accumulate(parameter)
            optimizer.micro_step_id = micro_step

    optimizer.async_accumulate_grad_in_cpu_via_gpu = storing
