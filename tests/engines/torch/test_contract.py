"""The contract suite, on each way in which torch lays out weights. FSDP1 has its own file."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from tests.contract import suite
from tests.engines.torch import jobs
from tests.engines.torch.jobs import DDP, FSDP, PRELOAD, Odd, Pipeline, Plain, SplitDDP, Vision
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
FROZEN_FIRST_STAGE = partial(Pipeline, frozen=("embed", "layers.0", "layers.1"))
INTERLEAVED = partial(Pipeline, "Interleaved1F1B", chunks=2)
SET_UPS = {
    "plain": (1, Plain),
    "bf16 weights": (1, partial(Plain, dtype=torch.bfloat16)),
    "vision": (1, partial(Plain, Vision)),
    "compiled and checkpointed": (1, jobs.Wrapped),
    "offloaded state": (1, partial(Plain, options={"offload": "all"})),
    "ddp": (2, partial(DDP, Vision)),
    "ddp split": (3, SplitDDP),
    "ddp split vision": (2, partial(SplitDDP, Vision, gradient_as_bucket_view=True)),
    "fsdp uneven and empty": (3, FSDP),
    "fsdp mixed precision": (2, partial(FSDP, mp_policy=MIXED, checkpointing=True)),
    "fsdp kept gathered": (2, partial(FSDP, reshard_after_forward=False)),
    "fsdp offload": (2, partial(FSDP, offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "fsdp hybrid": (4, partial(FSDP, replicas=2)),
    "fsdp and tensor parallel": (4, partial(FSDP, tensor=2)),
    "pipeline of bare stages, tied": (2, partial(Pipeline, "GPipe", bare=True, tied=True)),
    "pipeline with a frozen stage": (2, FROZEN_FIRST_STAGE),
    "pipeline in a V": (2, partial(Pipeline, "ZBVZeroBubble", chunks=2, frozen=())),
    "pipeline traced": (2, jobs.Traced),
    "pipeline and ddp": (4, partial(Pipeline, wrap="split ddp")),
    "pipeline and fsdp": (4, partial(INTERLEAVED, wrap="fsdp")),
    "pipeline and tensor parallel": (4, partial(Pipeline, wrap="tensor")),
}
WITH_ALL_CHECKS = {
    "vision",
    "offloaded state",
    "ddp split",
    "fsdp uneven and empty",
    "pipeline with a frozen stage",
}


@pytest.mark.parametrize("name", SET_UPS)
def test_contract(name, tmp_path):
    world_size, build = SET_UPS[name]
    run = suite.run_all if name in WITH_ALL_CHECKS else suite.run_layout
    run_ranks(world_size, run, build, tmp_path, preload=PRELOAD)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ((3, FSDP), (2, SplitDDP)),
        ((3, SplitDDP), (4, partial(FSDP, tensor=2))),
        ((4, partial(FSDP, tensor=2)), (1, jobs.Wrapped)),
        ((1, partial(Plain, Odd)), (4, partial(FSDP, replicas=2))),
        ((2, partial(SplitDDP, Vision)), (1, partial(Plain, Vision))),
        ((4, partial(INTERLEAVED, wrap="fsdp")), (3, partial(Pipeline, depth=3))),
        ((4, partial(Pipeline, wrap="ddp")), (1, jobs.Unsplit)),
        ((1, jobs.Unsplit), (4, partial(Pipeline, wrap="tensor"))),
        ((2, jobs.Traced), (2, INTERLEAVED)),
    ],
)
def test_state_moves_between_layouts(source, target, tmp_path):
    run_ranks(source[0], suite.save_state, source[1], tmp_path, preload=PRELOAD)
    run_ranks(target[0], suite.load_state, target[1], tmp_path, preload=PRELOAD)
