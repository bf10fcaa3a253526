"""What Megatron-LM's `pretrain` needs on a CPU, beyond the patches for Megatron-Core."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer import torch_norm
from megatron.training import arguments, training

from scale_bema.engines.megatron.cpu import patch_if_no_gpu
from scale_bema.provenance.manifest import global_rank

# Switches that need a GPU, besides all whose names end in "_fusion".
_KERNELS = ("moe_grouped_gemm", "tp_comm_overlap", "use_flash_attn", "fused_residual_rmsnorm")
_MONITORS = ("profile", "log_memory_to_tensorboard", "record_memory_history", "log_energy")


def patch_pretrain(*, transformer_engine: bool = False) -> None:
    """Make `pretrain` run on a CPU. Call this before Megatron parses its flags.

    Args:
        transformer_engine: Keep Transformer Engine's layers and Adam, for a process that has CPU
            stand-ins for their kernels. Otherwise the local layers and torch's Adam are used.
    """
    patch_if_no_gpu()
    training.initialize_megatron = partial(training.initialize_megatron, allow_no_cuda=True)
    training.set_jit_fusion_options = training.warmup_training_kernels = _nothing
    training.report_memory = _nothing
    arguments.get_device_arch_version = lambda: 10  # needs no CUDA_DEVICE_MAX_CONNECTIONS
    arguments.validate_args = partial(
        _validate_without_kernels, arguments.validate_args, transformer_engine
    )
    cuda: Any = torch.cuda
    cuda.device_count = lambda: 1  # with none, Megatron leaves its random streams unseeded
    cuda.set_device = _nothing
    cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    _allow_sequence_parallel_norms()
    if not transformer_engine:
        _allow_resuming_torch_adam()


def _validate_without_kernels(
    validate: Any, transformer_engine: bool, args: Namespace, defaults: dict[str, Any]
) -> Any:
    fused = [name for name, on in vars(args).items() if on is True and name.endswith("_fusion")]
    off = [*fused, *(name for name in (*_KERNELS, *_MONITORS) if getattr(args, name))]
    if args.use_pytorch_profiler and args.profile:  # unlike Nsight, it works on a CPU
        off.remove("profile")
    if not transformer_engine:
        args.transformer_impl = "local"
    elif args.moe_grouped_gemm:
        off.remove("moe_grouped_gemm")
    vars(args).update(dict.fromkeys(off, False))
    args.distributed_backend, args.no_persist_layer_norm = "gloo", True
    args.async_ckpt_use_cpu_shm |= args.async_save  # otherwise its worker opens a CUDA context
    if global_rank() == 0:
        print(
            f"There is no GPU, so Megatron is patched to run on the CPU, with gloo and its local "
            f"layers. These GPU features are off: {', '.join(off) or 'all'}.",
            flush=True,
        )
    return validate(args, defaults)


def _allow_sequence_parallel_norms() -> None:
    """Megatron's fallback norm refuses sequence parallelism, but only needs its weights marked."""
    build = torch_norm.WrappedTorchNorm.__new__

    def marked(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        split, config.sequence_parallel = config.sequence_parallel, False
        norm = build(cls, config, *args, **kwargs)
        config.sequence_parallel = split
        for parameter in norm.parameters():
            parameter.sequence_parallel = split  # its gradient is summed over the tensor ranks
        return norm

    torch_norm.WrappedTorchNorm.__new__ = staticmethod(marked)


def _allow_resuming_torch_adam() -> None:
    """The distributed optimizer mishandles the step count that torch keeps for each parameter."""
    describe, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict(self: Any) -> Any:
        """Loading calls this before any step, and Megatron asserts that a step count exists."""
        adam = self.optimizer
        if adam.state:
            return describe(self)
        for group in adam.param_groups:
            adam.state.update({master: {"step": torch.tensor(0.0)} for master in group["params"]})
        try:
            return describe(self)
        finally:
            adam.state.clear()

    def load_state_dict(self: Any, state_dict: Any) -> None:
        """Megatron loads one shared step tensor, which every parameter would then increment."""
        load(self, state_dict)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    DistributedOptimizer.state_dict = state_dict
    DistributedOptimizer.load_state_dict = load_state_dict


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
