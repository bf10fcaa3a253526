"""Swaps under `fp8_param_gather`, where the model's matrices exist only in FP8.

The average follows the fp32 masters as always. A swap writes each rank's slices in bf16, and
Megatron's own copy quantises and gathers them. Quantising the masters again would not bring the
live weights back, because a delayed scale has moved on since the step. So each rank keeps the
bytes of its slices, and all of the scales.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.fp8_utils import post_all_gather_processing

from scale_bema.engines.megatron.optimizers import DROP_FP8, Master, Masters, leaves, megatron_class
from scale_bema.errors import UnsupportedError

# Transformer Engine's classes whose bytes Megatron keeps in its buckets: those of delayed and
# tensorwise scaling, and that of blockwise scaling.
_CLASSES = ("Float8Tensor", "Float8BlockwiseQTensor")
_SAMPLE_ELEMENTS = 4096
"""About how many elements of each weight the trial swap compares."""


def is_used_in(chunks: Sequence[Any]) -> bool:
    """A pipeline stage may have no FP8 weight, and still has to join the others' collectives."""
    configs = (getattr(chunk, "ddp_config", None) for chunk in chunks)
    is_on = any(getattr(config, "fp8_param_gather", False) for config in configs)
    return is_on or any(map(is_fp8, chunks[0].parameters()))


def is_fp8(parameter: torch.Tensor) -> bool:
    return type(parameter).__name__ in _CLASSES


def storage_of(parameter: Any) -> torch.Tensor:
    """The tensor that holds a parameter's memory. An FP8 parameter is only a wrapper around it."""
    if not is_fp8(parameter):
        return parameter
    held = parameter.get_metadata()
    return held["data"] if "data" in held else held["rowwise_data"]


class FP8Weights:
    """A swap calls `prepare_write`, writes to `working`, and calls `quantise`, then `restore`."""

    def __init__(self, chunks: Sequence[Any], optimizer: Any, masters: Masters) -> None:
        _require_fp32_masters(optimizer, masters)
        self._optimizer, self._masters = optimizer, masters.local
        self._parameters: list[Any] = [p for c in chunks for p in c.parameters() if is_fp8(p)]
        if not all(parameter.requires_grad for parameter in self._parameters):
            raise UnsupportedError(f"A frozen weight exists only in FP8. {DROP_FP8}")
        self._staged: dict[Master, torch.Tensor] = {}
        """In a swap, this rank's slices of the FP8 weights, in bf16."""
        self._live: list[tuple[torch.Tensor, torch.Tensor]] = []
        """In a swap, each tensor of bytes or scales with the values that it had before."""

    def working(self, master: Master) -> torch.Tensor:
        """For an FP8 weight, the bf16 slice to be quantised. It persists only during a swap."""
        if not is_fp8(master.parameter):
            return master.working()
        if master in self._staged:
            return self._staged[master]
        return master.values().detach().to(master.parameter.dtype)

    def prepare_write(self) -> None:
        if self._live:
            return  # an earlier write in this swap has saved the live bytes and scales
        own = [master for master in self._masters if is_fp8(master.parameter)]
        self._staged = {master: self.working(master) for master in own}
        changed = [master.working() for master in own]
        changed += [scale for parameter in self._parameters for scale in _scales(parameter)]
        self._live = [(tensor, tensor.clone()) for tensor in changed]

    @torch.no_grad()
    def quantise(self) -> None:
        """A collective: the scale of a weight depends on the slices of all ranks."""
        working = {master.parameter: self.working(master) for master in self._masters}
        for part in leaves(self._optimizer):
            if part.is_stub_optimizer:
                continue
            # Megatron's copy reads the masters, so the staged weights stand in for those.
            sources = [[working[p] for p in group] for group in part.model_float16_groups]
            with patch.object(part, "shard_fp32_from_float16_groups", sources):
                part._copy_main_params_to_model_params()

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, values in self._live:
            tensor.copy_(values)
        self._staged, self._live = {}, []

    def renew_transposes(self) -> None:
        """Backward reads transposed copies, which Megatron 0.16 leaves stale after a gather."""
        post_all_gather_processing(self._parameters)

    @torch.no_grad()
    def try_swap(self, gather: Callable[[], None]) -> str | None:
        """Swap in the masters, then their negatives, and restore. Returns any fault. Collective."""

        def swap_in() -> list[torch.Tensor]:
            self.quantise()
            gather()
            return [*map(_sample, self._parameters)]

        gather()
        before = [*map(_checksums, self._parameters)]
        self.prepare_write()
        positive = swap_in()
        for staged in self._staged.values():
            staged.neg_()
        negative = swap_in()
        self.restore()
        gather()
        if not all(torch.equal(a, -b) for a, b in zip(positive, negative, strict=True)):
            return "did not reach the FP8 weights"
        if before != [*map(_checksums, self._parameters)]:
            return "did not restore every bit of the FP8 weights"
        return None


def _require_fp32_masters(optimizer: Any, masters: Masters) -> None:
    """FP8 weights are too coarse to stand in for masters, and only one optimizer quantises them."""
    parts = leaves(optimizer)
    if others := {megatron_class(part) for part in parts} - {"DistributedOptimizer"}:
        obstacle = f"the optimizer {min(others)}, or without training"
    elif any(part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 for part in parts):
        obstacle = "this recipe with --use-precision-aware-optimizer"
    elif masters.hidden_by:
        obstacle = masters.hidden_by
    else:
        return
    raise UnsupportedError(f"scale_bema cannot average FP8 weights under {obstacle}. {DROP_FP8}")


def _tensors(parameter: Any) -> list[torch.Tensor]:
    """An FP8 parameter's bytes, their transposed copy, its scales and its quantiser's tensors."""
    held = parameter.get_metadata() | vars(parameter._get_quantizer())
    held.pop("columnwise_scale_inv", None)  # follows from the others, and has unset padding
    return [value for value in held.values() if isinstance(value, torch.Tensor)]


def _scales(parameter: Any) -> list[torch.Tensor]:
    return [tensor for tensor in _tensors(parameter) if tensor.is_floating_point()]


def _checksums(parameter: Any) -> list[int]:
    return [zlib.crc32(tensor.cpu().numpy().tobytes()) for tensor in _tensors(parameter)]


def _sample(parameter: Any) -> torch.Tensor:
    odd_stride = (parameter.numel() // _SAMPLE_ELEMENTS) | 1
    return parameter.dequantize().flatten()[::odd_stride].clone()
