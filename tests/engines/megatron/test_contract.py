"""The contract that every engine's hook keeps, in each of Megatron's layouts."""

import pytest
import torch

from tests.contract import suite
from tests.engines.megatron.jobs import Setup
from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow

BF16, FP16 = torch.bfloat16, torch.float16
ALL_TO_ALL = {"moe_token_dispatcher_type": "alltoall"}
ROUTER_BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}

SETUPS = {
    "dp2": (2, Setup(tied=False)),
    "dp2-torch-optimizer": (2, Setup(torch_optimizer=True)),
    "dp3-distributed": (3, Setup(distributed=True)),
    "dp2-distributed-bf16-frozen": (2, Setup(distributed=True, dtype=BF16, frozen="linear_fc2")),
    "dp2-overlap": (2, Setup(distributed=True, overlap=True)),
    "tp2-bf16-dropout": (2, Setup(tp=2, dtype=BF16, dropout=0.1)),
    "pp2-fp16": (2, Setup(pp=2, dtype=FP16)),
    "ep2-router-bias": (2, Setup(ep=2, experts=4, model_options=ALL_TO_ALL | ROUTER_BIAS)),
    "tp2-dp2-distributed-fp16": (4, Setup(tp=2, distributed=True, dtype=FP16)),
    "pp2-virtual-dp2-overlap-bf16": (
        4,
        Setup(pp=2, vp=2, distributed=True, overlap=True, dtype=BF16),
    ),
    "ep2-dp4-distributed-bf16": (4, Setup(ep=2, experts=4, distributed=True, dtype=BF16)),
    "ep2-tp2-sequence": (4, Setup(ep=2, tp=2, experts=2, sequence_parallel=True)),
}
WITH_ALL_CHECKS = {"dp2-overlap", "pp2-fp16"}


@pytest.mark.parametrize("name", SETUPS)
def test_contract(name, tmp_path):
    world_size, setup = SETUPS[name]
    run = suite.run_all if name in WITH_ALL_CHECKS else suite.run_layout
    launch(world_size, run, setup, tmp_path)


RESHARDINGS = {
    "tp2-dp2-to-pp2-dp2": ((4, Setup(tp=2, distributed=True)), (4, Setup(pp=2, distributed=True))),
    "more-padding": ((1, Setup(tied=False)), (2, Setup(tp=2, vocab=80, tied=False))),
    "less-padding": ((2, Setup(tp=2, vocab=48)), (3, Setup(distributed=True))),
    "ep2-to-ep1": ((2, Setup(ep=2, experts=4)), (2, Setup(experts=4, distributed=True))),
}


@pytest.mark.parametrize("name", RESHARDINGS)
def test_state_loads_in_another_layout(name, tmp_path):
    halves = suite.save_state, suite.load_state
    for half, (world_size, setup) in zip(halves, RESHARDINGS[name], strict=True):
        launch(world_size, half, setup, tmp_path)
