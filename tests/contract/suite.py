"""What the hook promises under every engine. An engine's tests supply a `Job`.

They call `run_layout` for each way of laying out the weights, and `run_all` for a few. Each check
runs on every rank, and takes a function that builds the same job afresh.
"""

import contextlib
import warnings
from abc import ABC, abstractmethod

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from scale_bema import BEMAConfig
from scale_bema.errors import CheckpointError, UsageError
from tests import oracle

SCHEDULES = {"update_freq": 2, "update_after": 1, "lag": 3}
SETTINGS = SCHEDULES | {"method": "bema"}
CONFIG = BEMAConfig(**SETTINGS)
"""Standard BEMA, a read of which depends on θ, θ₀ and the EMA."""
AUTO = BEMAConfig(**SCHEDULES, gamma=1)
"""The default method, with a window that is wide even in a few steps."""
POWER = {"recent": BEMAConfig(method="power", update_after=1)}
ALARMS = r".*(starts again|changed in place)"
"""The warnings that the hook has lost the run, which an ordinary loop never gets."""


class Job(ABC):
    """A small seeded training job. It must not use scale_bema, except in `attach`."""

    dtype = torch.float32
    """Of the working weights."""

    @abstractmethod
    def attach(self, config, **options):
        """Return the hook."""

    @abstractmethod
    def step(self, index):
        """Apply one optimizer step, on data that depends on `index` alone."""

    @abstractmethod
    def evaluate(self):
        """Run a forward pass without gradients and return a float."""

    @abstractmethod
    def masters(self):
        """Every trained parameter, gathered whole from the masters, by its name in an export."""

    @abstractmethod
    def working(self):
        """The same, from the weights that the model computes with."""

    def local_elements(self):
        """How many master elements the engine gives this rank."""
        raise NotImplementedError


def arrays(tensors):
    return {name: tensor.detach().double().cpu().numpy().copy() for name, tensor in tensors.items()}


def exported(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def streamed(stream):
    """What `named_tensors` yields, which must be what it listed beforehand, in that order."""
    listed = [(name, spec.shape, spec.dtype) for name, spec in stream.specs.items()]
    tensors = list(stream)
    assert listed == [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors]
    return dict(tensors)


def assert_close(actual, expected, dtype=torch.float32):
    """Within fp32 arithmetic and one rounding to `dtype`."""
    rounding = torch.finfo(dtype).eps / 2
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, 1e-6 + rounding, 3e-7, err_msg=name)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, err_msg=name)


def train(job, steps):
    """Returns the masters before the first step and after each."""
    trajectory = [arrays(job.masters())]
    for index in steps:
        job.step(index)
        trajectory.append(arrays(job.masters()))
    return trajectory


class Collectives(TorchDispatchMode):
    """Records every call that reaches a process group."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(t is not torch.Tensor and t.__name__ == "DTensor" for t in types):
            return NotImplemented  # seen again as plain operations
        if "c10d" in func.namespace:
            self.calls.append(str(func))
        return func(*args, **(kwargs or {}))


def matches_the_oracle(build, folder):
    job = build()
    bema = job.attach(AUTO)
    trajectory = train(job, range(5))
    for step in (5, 6):  # on an update, then between two
        assert bema.step == step
        reads = {"bema": "power", "standard": "bema", "ema": "ema", "live": "live"}
        for weights, oracles_name in reads.items():
            expected = oracle.average(trajectory, oracles_name, gamma=1, **SETTINGS)
            with bema.swapped(weights):
                assert_close(arrays(job.working()), expected, job.dtype)
            bema.export(folder / weights, weights)
            assert_close(arrays(exported(folder / weights)), expected, job.dtype)
            dist.barrier()
        trajectory += train(job, [step])[1:]
    averaged, live = (oracle.average(trajectory, w, **SETTINGS) for w in ("bema", "live"))
    assert max(np.abs(averaged[name] - live[name]).max() for name in live) > 1e-3
    is_adapter = any("lora_" in name for name in live)
    statistics = sum(t.numel() for k, t in exported(folder / "live").items() if ".running_" in k)
    assert bema.state_bytes <= (16 if is_adapter else 12) * (job.local_elements() + statistics)


def leaves_training_bit_identical(build, folder):
    plain = build()
    expected = train(plain, range(7))[-1]
    expected_loss = plain.evaluate()

    job = build()
    bema = job.attach(AUTO)
    train(job, range(3))
    live_loss = job.evaluate()
    with bema.swapped():
        averaged_loss = job.evaluate()
        with bema.swapped("live"):
            assert job.evaluate() == live_loss
        assert job.evaluate() == averaged_loss
        bema.export(folder / "inside")
    assert any(_from_all(averaged_loss != live_loss))
    bema.export(folder / "outside")
    assert_same(arrays(exported(folder / "inside")), arrays(exported(folder / "outside")))
    job.step(3)
    with pytest.raises(KeyError), bema.swapped("ema"):  # straight after a step
        job.evaluate()
        raise KeyError
    job.step(4)
    with bema.swapped(), pytest.raises(UsageError, match=r"inside `with bema.swapped"):
        job.step(5)
    job.step(5)
    bema.detach()
    job.step(6)
    assert bema.step == 6
    assert_same(arrays(job.masters()), expected)
    assert job.evaluate() == expected_loss


def adds_no_collective(build, folder):
    calls = []
    for config in (None, BEMAConfig(update_freq=1)):
        job = build()
        bema = config and job.attach(config)
        with Collectives() as seen:
            job.step(0)
            job.step(1)
        calls.append(sorted(seen.calls))
    assert bema.step == 2
    assert calls[0] == calls[1]
    assert calls[0] or dist.get_world_size() == 1


def gives_live_weights_before_the_first_update(build, folder):
    job = build()
    bema = job.attach(BEMAConfig(method="bema"))
    live = train(job, range(1))[-1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with bema.swapped():
            assert_close(arrays(job.working()), live, job.dtype)
        bema.export(folder / "early")
    assert sum("update_freq=400" in str(warning.message) for warning in caught) == 1
    assert_close(arrays(exported(folder / "early")), live, job.dtype)


def saves_and_loads(build, folder):
    """A new hook that loads the state goes on like the old: before, at and after `update_after`."""
    reference = build()
    bema = reference.attach(AUTO)
    train(reference, range(5))
    for weights in ("bema", "standard"):
        bema.export(folder / f"uninterrupted-{weights}", weights)

    job = build()
    bema = job.attach(AUTO)
    for index in range(5):
        through_dcp = index in (0, 3)
        with bema.swapped() if index >= 3 else contextlib.nullcontext():
            bema.save(folder / f"state{index}", blocking=index not in (2, 4))
            if through_dcp:
                dcp.save({"bema": bema}, checkpoint_id=folder / f"dcp{index}")
        bema.detach()
        bema = job.attach(AUTO)
        if through_dcp:
            dcp.load({"bema": bema}, checkpoint_id=folder / f"dcp{index}")
        else:
            bema.load(folder / f"state{index}")
        assert bema.step == index
        job.step(index)
    for weights in ("bema", "standard"):
        bema.export(folder / "resumed", weights)
        expected = arrays(exported(folder / f"uninterrupted-{weights}"))
        assert_same(arrays(exported(folder / "resumed")), expected)
        dist.barrier()

    bema.load(folder / "state4")  # one step behind the weights
    with pytest.raises(CheckpointError, match="saved with other weights"):
        bema.export(folder / "resumed")


def keeps_several_averages(build, folder):
    extra = {
        "ouema": SETTINGS | {"method": "ouema", "update_freq": 1},
        "dema": SETTINGS | {"method": "dema", "update_freq": 1, "decay": 0.6},
        "power": SETTINGS | {"method": "power", "gamma": 1},
    }
    options = {"extra": {name: BEMAConfig(**own) for name, own in extra.items()}}
    job = build()
    bema = job.attach(CONFIG, **options)
    trajectory = train(job, range(3))
    bema.save(folder / "state")
    bema.detach()
    bema = job.attach(CONFIG, **options)
    bema.load(folder / "state")
    for name, settings in extra.items():
        expected = oracle.average(trajectory, **settings)
        with bema.swapped(average=name):
            assert_close(arrays(job.working()), expected, job.dtype)
    with bema.swapped(average="power", shrink=0.3):
        expected = oracle.average(trajectory, shrink=0.3, **extra["power"])
        assert_close(arrays(job.working()), expected, job.dtype)


def ships_the_fitted_mix(build, folder):
    job = build()
    bema = job.attach(AUTO)
    trajectory = train(job, range(6))
    mix = {"power": 0.5, "wide": 0.25, "live": 0.3, "initial": -0.05}
    target = oracle.mix(trajectory, mix, gamma=1, **SCHEDULES)
    # The ranks disagree, and each alone would choose otherwise. Their mean is least at the target.
    bias = iter(np.cos(np.arange(16)) * (2 * dist.get_rank() + 1 - dist.get_world_size()))

    def distance():
        shown = arrays(job.working())
        return sum(np.square(shown[name] - target[name]).sum() for name in target) + next(bias)

    tuning = bema.tune(distance)
    assert _from_all(tuning) == [tuning] * dist.get_world_size()
    assert tuning.best.mix
    if job.dtype is torch.float32:
        assert tuning.score < 1e-3 * min(trial.score for trial in tuning.trials[:3])
    bema.export(folder)
    expected = oracle.mix(trajectory, dict(tuning.best.mix), gamma=1, **SCHEDULES)
    assert_close(arrays(exported(folder)), expected, job.dtype)


def _from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


LAYOUT_CHECKS = [
    matches_the_oracle,
    leaves_training_bit_identical,
    adds_no_collective,
    saves_and_loads,
]
"""Between them, these use all that an adapter supplies."""
CHECKS = [
    *LAYOUT_CHECKS,
    gives_live_weights_before_the_first_update,
    keeps_several_averages,
    ships_the_fitted_mix,
]


def run_all(build, folder, checks=CHECKS):
    """Run the checks in one launch."""
    for check in checks:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ALARMS)
            check(build, folder / check.__name__)


def run_layout(build, folder):
    run_all(build, folder, LAYOUT_CHECKS)


def save_state(build, folder):
    """First half of a resharding test. Leaves `state` and the export `before` in `folder`."""
    job = build()
    bema = job.attach(CONFIG, extra=POWER)
    train(job, range(4))
    bema.save(folder / "state")
    dcp.save({"bema": bema}, checkpoint_id=folder / "dcp")
    bema.export(folder / "before", "ema")


def load_state(build, folder):
    """Second half, in another layout: the state must come through bit for bit."""
    from scale_bema.checkpoint import store
    from scale_bema.hook import saved_state

    job = build()
    for through_dcp in (False, True):
        bema = job.attach(CONFIG, extra=POWER)
        if through_dcp:
            dcp.load({"bema": bema}, checkpoint_id=folder / "dcp")
        else:
            bema.load(folder / "state")
        assert bema.step == 4
        bema.save(folder / "again")
        bema.detach()
        stores = [store.Store(folder / name, saved_state.KIND) for name in ("state", "again")]
        for group in ("ema", "theta0", "recent.power"):
            for key, spec in stores[0].tensors[group].items():
                # Padding rows may differ in number between layouts.
                shapes = zip(spec.shape, stores[1].tensors[group][key].shape, strict=True)
                region = tuple(slice(0, min(pair)) for pair in shapes)
                assert torch.equal(*(s.whole(group, key).read(region) for s in stores)), key
        dist.barrier()
