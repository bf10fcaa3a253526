"""Bugs that only a GPU would show are planted in the product, and the checks must fail on each."""

import contextlib

import pytest
import torch

from scale_bema import ScaleBemaError
from scale_bema.averaging import kernels, placement
from scale_bema.averaging.placement import HostCopy
from scale_bema.engines import optimizer_steps
from scale_bema.parallel import ranks
from tests.averaging.scripted import read, scripted
from tests.contract import suite
from tests.engines.torch import jobs
from tests.gpu import test_contract, test_waits
from tests.gpu.launch import on_gpus
from tests.ranks import RankFailed


def steps_with_state_on_the_host():
    test_waits.test_skipped_steps_are_left_out_without_a_wait(seed=0)
    job = test_waits.Scaled("all", update_freq=1)
    with test_waits.waits() as found:
        job.step()
        job.step()
    assert not found
    job.check({"update_freq": 1})


AFTER_STEP = optimizer_steps.StepWatcher.after


def read_the_flag(watcher, optimizer, *_):
    bool(getattr(optimizer, "found_inf", False))
    AFTER_STEP(watcher, optimizer)


def pageable(tensor, dtype):
    return torch.empty_like(tensor, dtype=dtype, device="cpu")


PLANTS = {
    "state is not fetched": (kernels, "_fetch", lambda tensor, device: tensor, "same device"),
    "the scaler's flag is read": (optimizer_steps.StepWatcher, "after", read_the_flag, "_local_sc"),
    "a sample is awaited": (HostCopy, "has_arrived", HostCopy.result, "Event.synchronize"),
    "a sample is read early": (HostCopy, "result", lambda copy: copy._tensors, "still be copying"),
    "state is not pinned": (placement, "host_like", pageable, "a copy from cuda:0 to cpu"),
}


def test_the_check_passes_without_a_bug():
    steps_with_state_on_the_host()


@pytest.mark.parametrize("bug", PLANTS)
def test_a_bug_in_a_step_is_caught(bug, monkeypatch):
    *plant, message = PLANTS[bug]
    monkeypatch.setattr(*plant)
    with pytest.raises((RuntimeError, AssertionError, ScaleBemaError), match=message):
        steps_with_state_on_the_host()


@pytest.mark.gpus(2)
def test_a_kernel_that_is_launched_on_another_gpu_is_caught(monkeypatch):
    model, optimizer, bema = scripted(torch.ones(3, device="cuda:1"), update_freq=1)
    optimizer.step([torch.ones(3, device="cuda:1")])
    assert read(model, bema)[0].tolist() == [1, 1, 1]
    monkeypatch.setattr(torch.cuda, "device_of", contextlib.nullcontext)
    with pytest.raises(ValueError, match="kernel on cuda:0 got pointers"):
        read(model, bema)


def with_host_tensors(folder):
    ranks.collective_device = lambda: torch.device("cpu")
    suite.matches_the_oracle(jobs.DDP, folder)


def with_objects_over_nccl(folder):
    ranks._object_group = ranks.group
    test_contract.never_sets_the_device(folder)


def on_the_current_device(folder):
    ranks.use_device_of = lambda weights: None
    test_contract.never_sets_the_device(folder)


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (with_host_tensors, "device type cpu, in NCCL"),
        (with_objects_over_nccl, "has used another GPU"),
        (on_the_current_device, "has used another GPU"),
    ],
)
def test_a_bug_in_a_collective_is_caught(plant, message, tmp_path):
    with pytest.raises(RankFailed, match=message):
        on_gpus(2, plant, tmp_path)
