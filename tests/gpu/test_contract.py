"""The contract suite under NCCL, and that the hook adds no wait for the device to a step."""

import functools
import os
import warnings
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from scale_bema import BEMAConfig
from scale_bema.parallel import ranks
from tests import oracle
from tests.contract import suite
from tests.engines.deepspeed.launch import build
from tests.engines.megatron.jobs import Setup
from tests.engines.torch.jobs import DDP, FSDP, SplitDDP, Vision
from tests.gpu import waits
from tests.gpu.launch import failures_of, on_gpus

BF16, FP16 = torch.bfloat16, torch.float16
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
AUTOCAST = {"enabled": True, "dtype": "float16"}


def adds_no_wait(make):
    counts = []
    for config in (None, BEMAConfig(update_freq=1, update_after=1)):
        job = make()
        bema = config and job.attach(config, extra=suite.POWER)
        job.step(0)
        with waits() as found:
            for index in (1, 2, 3, 4):
                job.step(index)
        counts.append(found)
    assert len(counts[1]) == len(counts[0]), counts
    bema.detach()


def contract(make, folder):
    adds_no_wait(make)
    suite.run_all(make, folder)


def megatron_contract(setup, folder):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    contract(setup, folder)


def autocast_skips(stage, folder):
    """DeepSpeed does not know of the steps that torch's scaler skips."""
    make = build("EngineJob", stage, torch_autocast=AUTOCAST)
    adds_no_wait(make)
    job = make()
    bema, trajectory = job.attach(suite.CONFIG), [suite.arrays(job.masters())]
    for index in range(9):
        job.step(index, factor=1e30 if index in (2, 3, 6) else 1e-2)
        if index not in (2, 3, 6):
            trajectory.append(suite.arrays(job.masters()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", suite.ALARMS)
        with bema.swapped():
            found = suite.arrays(job.working())
    suite.assert_close(found, oracle.average(trajectory, **suite.SETTINGS))
    assert bema.step == 6


def never_sets_the_device(folder):
    """A loop may put its model on a GPU and leave the first one current."""
    job, own = DDP(), torch.cuda.current_device()
    trajectory = [suite.arrays(job.masters())]
    with torch.cuda.device(0):
        bema = job.attach(suite.CONFIG)
        for index in range(3):
            with torch.cuda.device(own):
                trajectory += suite.train(job, [index])[1:]
        bema.save(folder / "state", blocking=False).result()
        bema.load(folder / "state")
        bema.export(folder / "export")
    expected = oracle.average(trajectory, **suite.SETTINGS)
    suite.assert_close(suite.arrays(suite.exported(folder / "export")), expected)


def _all(check, **arguments):
    return {name: partial(check, argument) for name, argument in arguments.items()}


LAUNCHES = {
    "deepspeed": {
        **_all(
            contract,
            zero3_bf16=build("EngineJob", 3, "bf16"),
            zero2_bf16=build("EngineJob", 2, "bf16"),
            zero2_fp16=build("EngineJob", 2, "fp16"),
            zero3_offload=build("EngineJob", 3, "bf16", zero=OFFLOAD),
        ),
        **_all(autocast_skips, zero0_autocast=0, zero2_autocast=2),
    },
    "torch": _all(
        contract,
        fsdp2_bf16=partial(FSDP, mp_policy=MixedPrecisionPolicy(BF16, torch.float32)),
        fsdp2_offload=partial(FSDP, offload_policy=CPUOffloadPolicy()),
        ddp_state_on_host=partial(DDP, options={"offload": "all"}),
        ddp_split_state=partial(SplitDDP, Vision),
    ),
    "megatron": _all(
        megatron_contract,
        distributed_bf16=Setup(distributed=True, overlap=True, dtype=BF16),
        fp16_dropout=Setup(dtype=FP16, dropout=0.1),
    ),
    "two_cards": {
        "other_current_device": never_sets_the_device,
        **_all(megatron_contract, tp2=Setup(tp=2, dtype=BF16), pp2=Setup(pp=2)),
    },
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    @functools.cache
    def launch(name):
        return failures_of(LAUNCHES[name], tmp_path_factory.mktemp(name))

    return launch


@pytest.mark.parametrize(
    ("launch", "case"),
    [
        pytest.param(name, case, marks=pytest.mark.gpus(2 if name == "two_cards" else 1))
        for name, cases in LAUNCHES.items()
        for case in cases
    ],
)
def test_contract(launch, case, failures):
    if failure := failures(launch).get(case):
        pytest.fail(failure, pytrace=False)


def with_gloo_broken_on_one_rank(folder):
    ranks.CONNECT_SECONDS = 2
    if ranks.rank() == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent"
    with pytest.warns(UserWarning, match="Python objects go over nccl.*GLOO_SOCKET_IFNAME"):
        suite.matches_the_oracle(DDP, folder)


@pytest.mark.gpus(2)
def test_objects_go_over_nccl_if_gloo_cannot_connect(tmp_path):
    on_gpus(2, with_gloo_broken_on_one_rank, tmp_path)
