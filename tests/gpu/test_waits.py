"""A fused optimizer under GradScaler never waits for the device, and neither may the hook."""

import copy
import random

import pytest
import torch

from scale_bema import BEMAConfig, attach
from scale_bema.errors import UnsupportedError
from tests import oracle
from tests.contract.suite import ALARMS, arrays, assert_close
from tests.gpu import waits

pytestmark = pytest.mark.filterwarnings(f"error:{ALARMS}")


class Scaled:
    """A loop in fp16 that makes no wait of its own."""

    def __init__(self, offload=None, **settings):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(64, 32, device="cuda")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2, fused=True)
        self.scaler = torch.amp.GradScaler(init_scale=4.0)
        config = BEMAConfig(**{"method": "bema"} | settings)
        self.bema = attach(self.model, config, optimizer=self.optimizer, offload=offload)
        self.trajectory = [self.weights()]

    def weights(self):
        return {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def step(self, overflow=False):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = self.model(torch.randn(4, 64, device="cuda")).float().square().mean()
        self.scaler.scale(loss * (torch.inf if overflow else 1)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if not overflow:
            self.trajectory.append(self.weights())

    def check(self, settings, weights="bema"):
        if settings.get("method") == "auto":  # whose untuned read is the power average
            settings = settings | {"method": "power"}
        expected = oracle.average([*map(arrays, self.trajectory)], weights, **settings)
        with self.bema.swapped(weights):
            assert_close(arrays(self.weights()), expected)
        assert self.bema.step == len(self.trajectory) - 1


def random_case(seed):
    rng = random.Random(seed)
    settings = {"update_freq": rng.randint(1, 4), "update_after": rng.randint(0, 3)}
    settings |= {"method": rng.choice(["bema", "power", "auto"]), "gamma": 2}
    overflows = [True] * 6 + [False] * 10
    rng.shuffle(overflows)
    return settings, overflows, rng.choice([None, "all"])


@pytest.mark.parametrize("seed", range(6))
def test_skipped_steps_are_left_out_without_a_wait(seed):
    settings, overflows, offload = random_case(seed)
    job = Scaled(offload, **settings)
    with waits() as found:
        for overflow in overflows:
            job.step(overflow)
    assert not found
    job.check(settings)


@pytest.mark.parametrize("seed", range(6))
def test_a_device_that_is_far_behind_gives_the_same_average(seed, monkeypatch):
    monkeypatch.setattr("scale_bema.averaging.placement.HostCopy.has_arrived", lambda _: False)
    settings, overflows, offload = random_case(seed)
    job = Scaled(offload, **settings)
    for overflow in overflows:
        job.step(overflow)
    job.check(settings)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("offload", [None, "all"])
@pytest.mark.parametrize("method", ["bema", "power", "ouema", "dema"])
def test_an_update_takes_the_weights_as_the_step_left_them(method, offload, triton, monkeypatch):
    """A loop may clamp its weights between steps, or load its best ones after the last."""
    if not triton:
        monkeypatch.setattr("scale_bema.averaging.kernels.why_not_fused", lambda _: "it is off")
    settings = {"method": method, "update_freq": 1, "gamma": 2}
    job = Scaled(offload, **settings)
    for overflow in (False, True, False, False, True, False):
        job.step(overflow)
        torch.cuda.synchronize()  # an update of state on the host is still reading the weights
        with torch.no_grad():
            job.model.weight.clamp_(-0.12, 0.12)
    job.check(settings, "ema" if method == "bema" else method)


def test_a_step_is_not_captured_in_a_graph_whose_replays_would_call_no_hook(monkeypatch):
    job = Scaled(update_freq=1)
    job.step()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(UnsupportedError, match="CUDA graph"):
        job.step()


def test_a_save_and_a_deep_copy_hold_the_step_that_has_just_been_made(tmp_path):
    job = Scaled("all", update_freq=1)
    job.step()
    job.bema.save(tmp_path / "state", blocking=False).result()
    job.step()
    twin = copy.deepcopy(job)
    twin.step()
    twin.check({"update_freq": 1})
    job.bema.load(tmp_path / "state")
    assert job.bema.step == 1
