"""BatchNorm's statistics are averaged with the weights. Other buffers stay live."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from scale_bema import BEMAConfig
from tests import oracle
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.hook.loops import POWER, Loop

STATISTICS = ("1.running_mean", "1.running_var")


class NormLoop(Loop):
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        last = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 2))
        super().__init__(seed, model=nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), last))
        self.model[0].weight.data /= 10  # so that the variance falls far below its initial 1
        self.model.register_buffer("mask", torch.ones(3))

    def weights(self):
        return arrays(self.model.state_dict())

    def backward(self):
        self.model.mask[len(self.trajectory) % 3] = len(self.trajectory) % 2
        return super().backward()


def test_statistics_are_averaged_and_other_buffers_are_live(tmp_path):
    loop = NormLoop().attach(POWER).train(12)
    live, averaged = loop.trajectory[-1], oracle.power(loop.trajectory, 2)
    names = {*dict(loop.model.named_parameters()), *STATISTICS}
    expected = {name: (averaged if name in names else live)[name] for name in live}
    reference = NormLoop(1)
    loop.bema.export(tmp_path)
    loop.bema.copy_to(reference.model)
    with loop.bema.swapped():
        for found in (loop.weights(), arrays(exported(tmp_path)), reference.weights()):
            assert_close(found, expected)
        assert_close(arrays(dict(loop.bema.named_tensors("live"))), live)
        with loop.bema.swapped("live"):
            assert_same(loop.weights(), live)
    assert_same(loop.weights(), live)


@pytest.mark.parametrize("method", ["bema", "dema", "ouema"])
@pytest.mark.parametrize("steps", [6, 60])
def test_an_extrapolation_keeps_the_statistics_among_those_seen(method, steps):
    loop = NormLoop().attach(BEMAConfig(method=method, update_freq=1)).train(steps)
    with loop.bema.swapped(**{"alpha": 3} if method == "bema" else {}):
        for name in STATISTICS:
            seen = torch.stack([torch.tensor(step[name]) for step in loop.trajectory])
            found = torch.tensor(loop.weights()[name])
            assert (found >= seen.amin(0) - 1e-6).all() and (found <= seen.amax(0) + 1e-6).all()


def test_statistics_that_the_block_recomputes_are_exported(tmp_path):
    loop = NormLoop().attach(POWER).train(5)
    with loop.bema.swapped():
        torch.optim.swa_utils.update_bn([torch.randn(9, 4)], loop.model)
        loop.bema.export(tmp_path)
        assert_close(arrays(exported(tmp_path)), loop.weights())


@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("has_statistics", [False, True])
def test_a_resume_goes_on_with_the_statistics_or_starts_them(has_statistics, through_dcp, tmp_path):
    before, loop = NormLoop().attach(POWER).train(5), NormLoop(1).attach(POWER)
    state = copy.deepcopy(before.bema.state_dict())
    for name in () if has_statistics else STATISTICS:  # as earlier releases saved it
        del state["tensors"]["power"][name]
        for step in before.trajectory:
            step[name] = before.trajectory[-1][name]
    if through_dcp:
        dcp.save({"bema": state}, checkpoint_id=tmp_path)
        dcp.load({"bema": loop.bema}, checkpoint_id=tmp_path)
    else:
        loop.bema.load_state_dict(state)
    loop.model.load_state_dict(before.model.state_dict())
    loop.trajectory = before.trajectory
    for steps in (0, 3):
        expected = oracle.power(loop.train(steps).trajectory, 2)
        with loop.bema.swapped():
            assert_close(loop.weights(), {name: expected[name] for name in STATISTICS})


def test_the_states_size_is_known_after_loading_one_that_had_not_started(tmp_path):
    loop = NormLoop().attach(POWER)
    loop.bema.save(tmp_path / "state")
    loop.bema.load(tmp_path / "state")
    assert loop.bema.state_bytes == 4 * sum(weight.numel() for weight in loop.model.parameters())
