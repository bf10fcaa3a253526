"""Each real engine on one CPU rank, training a `Weights` model."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.hook.models import Shapes, Weights
from scale_bema import BEMA, attach
from scale_bema.parallel import launch


class Job(NamedTuple):
    attach: Callable[..., BEMA]
    step: Callable[[], object]
    close: Callable[[], object] = lambda: None


def _torch(shapes: Shapes) -> Job:
    model = Weights.of(shapes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        model().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return Job(partial(attach, model, optimizer=optimizer), step)


def _deepspeed(stage: int, shapes: Shapes) -> Job:
    import deepspeed

    from scale_bema.engines.deepspeed import cpu

    cpu.prepare()
    deepspeed.logger.setLevel(logging.ERROR)
    _init_process_group()
    model = Weights.of(shapes)
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 30_000_000},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        engine.backward(engine())
        engine.step()

    return Job(partial(attach, engine), step, engine.destroy)


def _megatron(shapes: Shapes) -> Job:
    from scale_bema.engines.megatron import cpu

    cpu.patch_if_no_gpu()
    from megatron.core import distributed, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import MegatronModule, TransformerConfig

    _init_process_group()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    precision: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, **precision)
    model = MegatronModule(config)
    model.body = Weights.of(shapes).bfloat16()
    sharding = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True
    )
    chunk = distributed.DistributedDataParallel(config, sharding, model)
    settings = OptimizerConfig(lr=0.01, clip_grad=0, use_distributed_optimizer=True, **precision)
    optimizer = get_megatron_optimizer(settings, [chunk])

    def step() -> None:
        chunk.zero_grad_buffer()
        optimizer.zero_grad()
        model.body().backward()
        chunk.finish_grad_sync()
        optimizer.step()

    return Job(partial(attach, [chunk], optimizer=optimizer), step)


def _init_process_group() -> None:
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    launch.start(timedelta(minutes=5))


# Megatron comes last, because running it on a CPU patches torch for the rest of the process.
ENGINES: dict[str, Callable[[Shapes], Job]] = {
    "torch": _torch,
    "zero2": partial(_deepspeed, 2),
    "zero3": partial(_deepspeed, 3),
    "megatron": _megatron,
}
"""All but the first train in bf16 with fp32 masters."""
