"""The contract suite, on each way in which DeepSpeed lays out weights."""

import pytest

from tests.contract import suite
from tests.engines.deepspeed.launch import build, on_ranks

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
OFFLOAD_ALL = {**OFFLOAD, "offload_param": {"device": "cpu"}}
BF16_MASTERS = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
FP32_GRADIENTS = {"grad_accum_dtype": "fp32"}

pytestmark = pytest.mark.slow

SET_UPS = {
    "zero0-bf16": (2, build("EngineJob", 0, "bf16")),
    "zero0-fp16": (2, build("EngineJob", 0, "fp16")),
    "zero0-fused-fp16": (2, build("FusedJob", 0, "fp16")),
    "zero1-fp32": (2, build("EngineJob", 1)),
    "zero2-bf16": (2, build("EngineJob", 2, "bf16")),
    "zero2-fp16": (2, build("EngineJob", 2, "fp16")),
    "zero3-fp16": (2, build("EngineJob", 3, "fp16")),
    "zero3-bf16": (2, build("EngineJob", 3, "bf16")),
    "zero3-fp32-3-ranks": (3, build("EngineJob", 3)),
    "zero3-1-rank": (1, build("EngineJob", 3, "bf16")),
    "bf16-optimizer": (3, build("EngineJob", 1, "bf16", data_types=FP32_GRADIENTS)),
    "bf16-masters": (2, build("EngineJob", 2, "bf16", bf16=BF16_MASTERS)),
    "round-robin": (3, build("EngineJob", 2, "bf16", zero={"round_robin_gradients": True})),
    "zero2-offload": (2, build("EngineJob", 2, "bf16", zero=OFFLOAD)),
    "zero3-offload": (2, build("EngineJob", 3, "bf16", zero=OFFLOAD_ALL)),
    "hpz": (4, build("EngineJob", 3, "bf16", zero={"zero_hpz_partition_size": 2})),
    "pipeline-zero0": (2, build("PipelineJob", 0)),
    "pipeline-zero1-2-replicas": (4, build("PipelineJob", 1, "bf16")),
    "moe-zero0": (2, build("MoEJob", 0)),
    "moe-zero2-2-replicas": (4, build("MoEJob", 2, "bf16")),
    "autotp-zero0": (2, build("AutoTPJob", 0)),
    "autotp-zero2-2-replicas": (4, build("AutoTPJob", 2, "bf16")),
    "ulysses-zero1": (2, build("UlyssesJob", 1, "bf16")),
    "ulysses-zero3": (2, build("UlyssesJob", 3, "bf16")),
    "muon-zero2": (2, build("MuonJob", 2, "bf16")),
    "muon-zero3": (2, build("MuonJob", 3, "bf16")),
    "lora-zero3": (2, build("LoraJob", 3, "bf16")),
}
WITH_ALL_CHECKS = {"zero2-bf16", "zero3-fp32-3-ranks", "pipeline-zero0"}


@pytest.mark.parametrize("name", SET_UPS)
def test_contract(name, tmp_path):
    world_size, job = SET_UPS[name]
    run = suite.run_all if name in WITH_ALL_CHECKS else suite.run_layout
    on_ranks(world_size, run, job, tmp_path)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param((2, build("EngineJob", 3)), (3, build("EngineJob", 3)), id="2-to-3-ranks"),
        pytest.param((2, build("EngineJob", 3)), (1, build("EngineJob", 0)), id="2-to-1-rank"),
        pytest.param((3, build("EngineJob", 2)), (2, build("EngineJob", 3)), id="zero2-to-zero3"),
        pytest.param((2, build("AutoTPJob", 1)), (3, build("UntiedJob", 3)), id="autotp-to-zero3"),
    ],
)
def test_state_loads_bit_for_bit_in_another_layout(before, after, tmp_path):
    on_ranks(before[0], suite.save_state, before[1], tmp_path)
    on_ranks(after[0], suite.load_state, after[1], tmp_path)
