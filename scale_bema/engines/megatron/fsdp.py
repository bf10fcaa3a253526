"""Version 1 of Megatron-FSDP, which has no whole weights between passes.

It lays parameters end to end in buckets. Each data-parallel rank has one range of a bucket in fp32,
which the optimizer steps, and the same range in the model's dtype, which forward passes gather. The
average follows the first, and a swap writes the second.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import package_info
from torch import nn

from scale_bema.engines.megatron.optimizers import Master, Masters, leaves
from scale_bema.errors import UnsupportedError

# Settings of the wrapper's, the model's or the optimizer's config: the value that is supported, and
# the flag that changes it. Other values move the weights or their gathers in untested ways.
_REQUIRED = {
    "megatron_fsdp_version": (1, "--megatron-fsdp-version"),
    "megatron_fsdp_main_params_dtype": (torch.float32, "--megatron-fsdp-main-params-dtype"),
    "num_distributed_optimizer_instances": (1, "--num-distributed-optimizer-instances"),
    "fp8_param_gather": (False, "--fp8-param-gather"),
    "nccl_ub": (False, "--use-nccl-ub"),
    "megatron_fsdp_max_pool_double_buffer": (False, "--megatron-fsdp-max-pool-double-buffer"),
    "fsdp_double_buffer": (False, "--fsdp-double-buffer"),
    "pipeline_model_parallel_size": (1, "--pipeline-model-parallel-size"),
    "context_parallel_size": (1, "--context-parallel-size"),
    "overlap_moe_expert_parallel_comm": (False, "--overlap-moe-expert-parallel-comm"),
    "cuda_graph_impl": ("none", "--cuda-graph-impl"),
    "fp16": (False, "--fp16"),  # Megatron's unscaling fails on a shard without elements
    "fp8": (None, "--fp8-format"),
    "fp4": (None, "--fp4-format"),
    "init_model_with_meta_device": (False, "--init-model-with-meta-device"),
    "optimizer_cpu_offload": (False, "--optimizer-cpu-offload"),
    "use_precision_aware_optimizer": (False, "--use-precision-aware-optimizer"),
    "offload_optimizer_states": (False, "--offload-optimizer-states"),
    "optimizer_cuda_graph": (False, "--optimizer-cuda-graph"),
}


def is_wrapped(chunk: nn.Module) -> bool:
    """Whether Megatron-FSDP of 0.21 wraps the chunk. `refuse_options` rejects earlier releases."""
    names = {cls.__name__ for cls in type(chunk).__mro__}
    is_recent = (package_info.MAJOR, package_info.MINOR) >= (0, 21)
    return is_recent and bool(names & {"FullyShardedDataParallelV1", "FullyShardedDataParallelV2"})


def masters_of(chunks: Sequence[Any], optimizer: Any) -> Masters:
    _refuse_unsupported(chunks, optimizer)
    found = Masters(gathers=[partial(_gather_written_weights, chunk) for chunk in chunks])
    for chunk in chunks:
        for bucket in chunk.param_and_grad_buffer.parameter_groups:
            masters = (_master(bucket, parameter) for parameter in bucket.params)
            # A parameter outside this rank's range has its masters on other ranks.
            found.local += (master for master in masters if master.values().numel())
    return found


def _refuse_unsupported(chunks: Sequence[Any], optimizer: Any) -> None:
    configs = [getattr(part, "config", None) for part in leaves(optimizer)]
    configs += (config for chunk in chunks for config in (chunk.ddp_config, chunk.config))
    for name, (required, flag) in _REQUIRED.items():
        for config in configs:
            if (value := getattr(config, name, required)) != required:
                raise _refusal(f"{name}={value}", flag)
    if not all(hasattr(part, "ddp_config") for part in leaves(optimizer)):
        raise _refusal("an optimizer other than Megatron's distributed one")
    for chunk in chunks:
        for name, parameter in chunk.module.raw_param.items():
            if not parameter.requires_grad:
                raise _refusal(f"frozen parameters, such as {name}")


def _refusal(obstacle: str, flag: str = "--use-megatron-fsdp") -> UnsupportedError:
    return UnsupportedError(
        f"scale_bema cannot average under Megatron-FSDP with {obstacle}. Drop {flag}."
    )


def _master(bucket: Any, parameter: nn.Parameter) -> Master:
    main, model = bucket.main_weight_buffer, bucket.model_weight_buffer
    index = main.param_idx[parameter]
    if bucket.sharding_strategy == "no_shard":  # every data-parallel rank steps all of it
        values = main.get_item(index).view(parameter.shape)
        return Master(parameter, lambda: values, parameter.detach, stepped=values, fixed=values)
    # Otherwise no other rank has this range, so this rank owns it.
    values = main.get_item(index, only_shard=True)
    working = partial(model.get_item, index, only_shard=True)
    begin, _ = main.locate_item_shard_in_global_item(index)
    return Master(
        parameter, lambda: values, working, stepped=values, begin=begin, owned=True, fixed=values
    )


def held_weights(chunk: Any) -> list[torch.Tensor]:
    """The working weights that stay in memory. Whole parameters are freed after each use."""
    tensors: list[torch.Tensor] = []
    for bucket in chunk.param_and_grad_buffer.parameter_groups:
        model = bucket.model_weight_buffer
        tensors += bucket.params if model is None else [model.data]
    return tensors


def drop_gathered(chunks: Sequence[Any]) -> None:
    """Wait for this rank's pending gathers, and make the next pass gather every bucket again."""
    for chunk in filter(is_wrapped, chunks):
        pipeline = chunk.module.all_gather_pipeline
        # `reset` would wait too, but warns. Each step leaves a gather pending.
        for key in list(pipeline.param_gather_event_map):
            pipeline.wait_bucket_ready(*key)
        pipeline.reset()


def _gather_written_weights(chunk: Any) -> None:
    """Gather the buckets that every rank keeps whole. Forward passes gather the others."""
    chunk.start_param_sync(force_sync=True)
    drop_gathered([chunk])  # or a step that follows at once would count them as up to date


def originals(chunk: Any) -> dict[torch.Tensor, torch.Tensor]:
    """For each of the model's DTensors, the parameter that it had before it was wrapped."""
    # `state_dict` makes this call too. Made now, it cannot later replace `placement`'s stand-ins.
    chunk.module._replace_param_with_distributed_if_needed()
    return {sharded: sharded.orig_param for sharded in chunk.parameters()}
