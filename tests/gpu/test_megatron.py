"""What Megatron does only on a GPU: a gradient norm that stays there, and offloading from it."""

import math
from functools import partial

import pytest
import torch

from scale_bema import BEMAConfig, NonFiniteError
from tests.engines.megatron import test_offload as offload
from tests.engines.megatron.jobs import Setup
from tests.gpu import waits
from tests.gpu.launch import failures_of

SETUP = Setup(distributed=True, dtype=torch.bfloat16)


def with_the_norm_on_the_device():
    """Megatron 0.21 returns such a norm by itself, but only with Transformer Engine."""
    job = SETUP()
    step = job.optimizer.step

    def step_as_with_transformer_engine():
        applied, norm, zeros = step()
        return (
            applied,
            norm if torch.is_tensor(norm) else torch.full((1,), norm, device="cuda"),
            zeros,
        )

    job.optimizer.step = step_as_with_transformer_engine
    return job


def the_norm_adds_no_wait(folder):
    counts = []
    for config in (None, BEMAConfig(update_freq=1)):
        job = with_the_norm_on_the_device()
        bema = config and job.attach(config)
        job.step(0)
        with waits() as found:
            for index in (1, 2, 3):
                job.step(index)
        counts.append(len(found))
    assert counts[0] == counts[1] and bema.step == 4


def a_later_step_reports_the_norm(folder):
    job = with_the_norm_on_the_device()
    bema = job.attach(BEMAConfig(update_freq=100, method="bema"))  # no update samples the weights
    job.loss_factor = 1e25  # only the norm overflows
    assert job.step(0)[1].item() == math.inf
    job.loss_factor = 1.0
    job.step(1)
    job.loss_factor = math.nan
    with pytest.raises(NonFiniteError, match=r"gradient norm is nan.*bema\.restart"):
        for index in (2, 3):
            job.step(index)
    assert bema.step >= 2


CASES = {
    "norm_adds_no_wait": the_norm_adds_no_wait,
    "norm_is_reported": a_later_step_reports_the_norm,
    "parameters": partial(
        offload.read_offloaded, SETUP, offload.parameters, offload.READS, "parameters"
    ),
    "masters": partial(offload.read_offloaded, SETUP, offload.moved_masters, (), None),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_of(CASES, tmp_path_factory.mktemp("megatron"))


@pytest.mark.parametrize("case", CASES)
def test_megatron(case, failures):
    if failure := failures.get(case):
        pytest.fail(failure, pytrace=False)
