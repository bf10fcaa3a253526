"""What Megatron-LM's `pretrain` needs on a CPU, beyond what Megatron-Core does."""

from functools import partial

import torch


def prepare():
    from megatron.training import arguments, training

    training.initialize_megatron = partial(
        training.initialize_megatron, allow_no_cuda=True, skip_dependency_compilation=True
    )
    training.set_jit_fusion_options = training.warmup_training_kernels = _nothing
    training.report_memory = _nothing
    arguments.get_device_arch_version = lambda: 10  # for which no GPU setting is demanded
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)


def _nothing(*args, **kwargs):
    pass
