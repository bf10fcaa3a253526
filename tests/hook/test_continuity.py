"""An average belongs to its weights. A warning that is not expected fails these tests."""

import copy
import errno
import io
import itertools
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from scale_bema import BEMAConfig, CheckpointError, NonFiniteError, attach
from scale_bema.hook.saved_state import PendingState
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard
from tests import oracle
from tests.contract.suite import arrays, assert_close, assert_same, exported, train
from tests.engines.torch.jobs import FSDP, PRELOAD, SplitDDP
from tests.hook.loops import POWER, Loop, adam
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is disabled"
)

sgd = partial(torch.optim.SGD, lr=0.05)
momentum = partial(sgd, momentum=0.9)
fused = partial(torch.optim.Adam, fused=True)


def through_disk(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def deep():
    """More tensors than the hook samples."""
    return nn.Sequential(nn.Linear(4, 8), *(nn.Linear(8, 8) for _ in range(9)), nn.Linear(8, 1))


def overwrite(module, weights):
    """A load that no hook sees."""
    for name, parameter in module.named_parameters():
        parameter.data.copy_(weights[name])


def assert_starts_again(loop, cause):
    loop.trajectory = []
    with pytest.warns(UserWarning, match=f"starts again at step {loop.bema.step}, because {cause}"):
        loop.train(1)
    loop.train(4).assert_power_averaged()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
@pytest.mark.parametrize("back", [1, 6, 10])
@pytest.mark.parametrize("layers", [slice(None), slice(2, 3)])
def test_a_rollback_starts_the_average_again(dtype, back, layers):
    loop = Loop().attach(POWER).train(10 - back)
    good = {k: v.to(dtype, copy=True) for k, v in loop.model[layers].state_dict().items()}
    overwrite(loop.train(back).model[layers], good)
    assert_starts_again(loop, f"the weights went back to those of step {10 - back}")


@pytest.mark.slow
@given(layer=st.integers(0, 10), steps=st.integers(1, 6), through_root=st.booleans())
def test_a_load_of_any_layer_starts_the_average_again(layer, steps, through_root):
    loop = Loop(model=deep()).attach(POWER).train(steps)
    weights = copy.deepcopy(loop.model[layer].state_dict())
    weights["weight"][-1, -1] += 0.01
    if through_root:
        loop.model.load_state_dict({f"{layer}.{k}": v for k, v in weights.items()}, strict=False)
    else:
        loop.model[layer].load_state_dict(weights)
    assert_starts_again(loop, "other weights were loaded")


@pytest.mark.parametrize("layer", [3, 4, 5])
def test_so_does_a_layer_that_dcp_has_read_into(layer, tmp_path):
    loop = Loop(model=deep()).attach(POWER).train(2)
    dcp.save(loop.model[layer].state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := loop.train(3).model[layer].state_dict(), checkpoint_id=tmp_path)
    loop.model[layer].load_state_dict(state)
    loop.trajectory = []
    with pytest.warns(UserWarning, match="starts again at step 5"):
        loop.train(4).assert_power_averaged()


def test_a_loop_that_edits_every_tensor_can_still_be_rolled_back():
    loop = Loop().attach(POWER)
    for step in range(8):
        for parameter in loop.model.parameters():
            parameter.data.mul_(0.99)
        if step == 4:
            good = copy.deepcopy(loop.model.state_dict())
        loop.train(1)
    overwrite(loop.model, good)
    assert_starts_again(loop, "the weights went back to those of step 4")


def test_a_target_network_may_be_loaded():
    loop = Loop()
    loop.model[0].target = nn.Linear(4, 8)  # it takes gradients, but no optimizer holds it
    loop.attach()
    for _ in range(6):
        weights = {"weight": loop.model[0].weight, "bias": loop.model[0].bias}
        loop.train(1).model[0].target.load_state_dict(weights)
    assert loop.train(1).bema.progress.origin == 0


def test_a_sibling_runs_weights_start_the_average_again():
    loop, sibling = Loop().attach(POWER).train(40), Loop()
    for _ in range(40):
        sibling.model.zero_grad()
        (sibling.model(torch.randn(8, 4)) + 1).square().mean().backward()
        sibling.optimizer.step()
    overwrite(loop.model, sibling.model.state_dict())
    assert_starts_again(loop, "the weights were overwritten")


def test_foreign_weights_start_the_average_again():
    loop = Loop().attach(POWER).train(5)
    overwrite(loop.model, Loop(seed=1).model.state_dict())
    assert_starts_again(loop, "the weights were overwritten")


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, overwrite])
def test_reads_and_saves_after_a_load_hold_no_earlier_step(load, tmp_path):
    loop = Loop().attach(POWER).train(6)
    own, other = copy.deepcopy(loop.model.state_dict()), Loop(seed=1).attach(POWER)
    load(loop.model, other.model.state_dict())
    with pytest.warns(UserWarning, match="starts again|no update yet"):
        loop.bema.export(tmp_path / "export")
        loop.bema.save(tmp_path / "state")
    assert_close(arrays(exported(tmp_path / "export")), other.weights())
    other.bema.load(tmp_path / "state")
    other.train(3).assert_power_averaged()
    load(loop.model, own)  # so the read must have cost nothing
    loop.train(3).assert_power_averaged()


def test_a_load_of_the_same_weights_changes_nothing():
    loop = Loop(model=deep()).attach()
    for _ in range(6):
        loop.train(1).model.load_state_dict(through_disk(loop.model.state_dict()))
    loop.assert_averaged()


def test_a_pickled_model_needs_no_scale_bema():
    loop = Loop().attach().train(3)
    torch.save(loop.model, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert b"scale_bema" not in file.getvalue()
    copy.deepcopy(loop.model).load_state_dict(Loop(seed=1).model.state_dict())
    loop.train(3).assert_averaged()


def test_a_scripted_layer_is_followed():
    loop = Loop(model=nn.Sequential(torch.jit.script(deep()))).attach(POWER).train(2)
    loop.model.load_state_dict(nn.Sequential(deep()).state_dict())
    assert_starts_again(loop, "other weights were loaded")


def roll_back_one_ranks_part(build, folder):
    """With split state, only one rank holds this layer's elements."""
    job = build()
    bema = job.attach(BEMAConfig(method="power", gamma=2))
    good = copy.deepcopy(job.module.gate.state_dict())
    train(job, range(4))
    job.module.gate.load_state_dict(good)
    live = arrays(job.masters())
    bema.export(folder / "at once")
    assert_close(arrays(exported(folder / "at once")), live)
    trajectory = train(job, range(4, 8))
    with bema.swapped():
        assert_close(arrays(job.working()), oracle.power(trajectory, 2))
    dist.all_gather_object(origins := [None] * 2, bema.progress.origin)
    assert origins == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("build", [SplitDDP, FSDP])
def test_ranks_agree_on_a_load_that_reaches_only_one(build, tmp_path):
    run_ranks(2, roll_back_one_ranks_part, build, tmp_path, preload=PRELOAD)


@pytest.mark.parametrize("state_first", [False, True])
def test_a_rollback_with_the_state_is_right(state_first, tmp_path):
    loop = Loop().attach().train(4)
    good = copy.deepcopy(loop.model.state_dict())
    loop.bema.save(tmp_path)
    loop.train(5)
    restores = [partial(loop.model.load_state_dict, good), partial(loop.bema.load, tmp_path)]
    for restore in restores[:: -1 if state_first else 1]:
        restore()
    del loop.trajectory[5:]
    loop.train(3).assert_averaged()


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight, step: weight.clamp_(-0.01, 0.01),
        lambda weight, step: weight.div_(weight.norm(dim=-1, keepdim=True)),
        lambda weight, step: weight.copy_(weight.clone()),
        lambda weight, step: weight.add_(1).sub_(1),
        lambda weight, step: weight.fill_(0.1),
        lambda weight, step: weight.mul_(64).round_().div_(64),
        lambda weight, step: weight.copy_(torch.arange(weight.numel()).view_as(weight) / 50),
        lambda weight, step: weight.mul_(torch.arange(weight.numel()).view_as(weight) % 2),
        lambda weight, step: weight.mul_(0.1 if step == 9 and weight.shape == (8, 4) else 1),
    ],
)
@pytest.mark.parametrize("rate", [0.03, 1e-6, 0])
def test_loops_that_edit_their_weights_raise_no_alarm(edit, rate):
    loop = Loop(optimizer=partial(torch.optim.AdamW, lr=rate)).attach()
    for step in range(16):
        for parameter in loop.model.parameters():
            edit(parameter.data, step)
        loop.train(1)
    assert loop.bema.step == 16


@pytest.mark.parametrize("rate", [1e-3, 1e-5])
@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.mul_(torch.arange(weight.numel()).view_as(weight) % 2),
        lambda weight: weight.clamp_(-0.02, 0.02),
    ],
)
def test_masks_and_clips_raise_no_alarm_in_bf16_or_late(edit, every, rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 1)).bfloat16()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    loop = Loop(optimizer=partial(torch.optim.AdamW, lr=rate), model=model).attach()
    for _ in range(42 // every):
        for parameter in loop.train(every).model.parameters():
            edit(parameter.data)
    assert loop.bema.progress.origin == 0


def test_a_row_that_is_put_back_may_first_move_late():
    loop = Loop(optimizer=sgd).attach()
    start = loop.model[0].weight[0].detach().clone()
    hook = loop.model[0].weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), 0))
    loop.train(6)
    hook.remove()
    for _ in range(3):
        loop.train(1).model[0].weight.data[0] = start
    assert loop.train(1).bema.progress.origin == 0


def test_lookahead_raises_no_alarm():
    loop = Loop(optimizer=partial(torch.optim.AdamW, lr=1e-3)).attach()
    for _ in range(2):
        slow = [parameter.detach().clone() for parameter in loop.model.parameters()]
        for parameter, start in zip(loop.train(30).model.parameters(), slow, strict=True):
            parameter.data.lerp_(start, 0.8)
    assert loop.train(1).bema.step == 61


def assert_stops_until_restart(loop, cause):
    before, cure = loop.weights(), r".*bema\.load.*bema\.restart"
    for _ in range(2):
        with pytest.raises(CheckpointError, match=cause + cure), loop.bema.swapped():
            pass
        with pytest.raises(CheckpointError, match=cause + cure):
            loop.train(1)
    assert_close(loop.weights(), before)
    loop.bema.restart()
    loop.trajectory = []
    loop.train(4).assert_power_averaged()


@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize("optimizer", [adam, momentum, fused])
def test_a_resume_without_the_state_stops(attach_first, optimizer):
    before, loop = Loop(optimizer=optimizer).train(6), Loop(1, optimizer)
    attach_first and loop.attach(POWER)
    loop.model.load_state_dict(through_disk(before.model.state_dict()))
    loop.optimizer.load_state_dict(through_disk(before.optimizer.state_dict()))
    attach_first or loop.attach(POWER)
    assert_stops_until_restart(loop, "optimizer was restored")


@pytest.mark.parametrize("optimizer", [adam, sgd, momentum, fused])
def test_attaching_in_mid_run_raises_no_alarm(optimizer):
    loop = Loop(optimizer=optimizer).train(12)
    loop.trajectory = []
    loop.attach().train(3).assert_averaged()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
@pytest.mark.parametrize("order", ["mob", "bmo", "obm"])
def test_a_whole_resume_raises_no_alarm(dtype, order):
    before, loop = Loop().attach().train(5), Loop(seed=1).attach()
    weights = {name: tensor.to(dtype) for name, tensor in before.model.state_dict().items()}
    parts = {
        "m": (loop.model, weights),
        "o": (loop.optimizer, before.optimizer.state_dict()),
        "b": (loop.bema, before.bema.state_dict()),
    }
    for target, state in map(parts.get, order):
        target.load_state_dict(through_disk(state))
    loop.trajectory = before.trajectory
    loop.train(3).assert_averaged()


@pytest.mark.parametrize(("other", "steps"), [(adam, 0), (adam, 5), (sgd, 6)])
def test_the_state_of_another_step_or_run_stops(other, steps, tmp_path):
    Loop(optimizer=other).attach(POWER).train(steps).bema.save(tmp_path)
    loop = Loop().train(6).attach(POWER)
    loop.bema.load(tmp_path)
    loop.bema.load_state_dict(through_disk(loop.bema.state_dict()))  # which must not make it fit
    assert_stops_until_restart(loop, f"state of step {steps} was saved with other weights")


class FlatEngine(Adapter):
    """Keeps two parameters in one master, as ZeRO and Megatron do."""

    def __init__(self, values):
        super().__init__()
        self.flat, self.modules = torch.tensor(values), [nn.Module()]
        self.shards = [[Shard("a", (2,), (0,), (2,)), Shard("b", (2,), (0,), (2,), start=2)]]

    def masters(self):
        return [self.flat]

    working = masters

    def unaveraged(self):
        return []

    def connect(self, listener):
        self.listener = listener

    def step(self):
        self.listener.before_step()
        self.flat += 1
        self.listener.after_step()


def test_a_state_that_is_saved_again_without_its_weights_still_fits_them(tmp_path):
    trained = FlatEngine([1.0, 2.0, 3.0, 4.0])
    bema = attach(trained, POWER)
    trained.step()
    bema.save(tmp_path / "first")
    converter = attach(FlatEngine([0.0] * 4), POWER)
    converter.load(tmp_path / "first")
    converter.save(tmp_path / "again")
    bema.load(tmp_path / "again")
    trained.step()
    assert (bema.step, bema.progress.origin) == (2, 0)


def test_a_dcp_job_takes_over_a_run_that_had_no_state(tmp_path):
    before, loop = Loop().train(5), Loop(seed=1).attach(POWER)
    dcp.save({"model": before.model}, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"bema": loop.bema, "model": loop.model}, checkpoint_id=tmp_path, planner=planner)
    loop.optimizer.load_state_dict(before.optimizer.state_dict())
    loop.train(4).assert_power_averaged()


@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("frozen_in", ["saved", "resumed"])
def test_a_resume_may_differ_in_what_is_frozen(frozen_in, through_dcp, tmp_path):
    before, loop = Loop(optimizer=sgd), Loop(1, sgd)
    (before if frozen_in == "saved" else loop).model[0].requires_grad_(False)
    before.attach().train(5)
    loop.attach().model.load_state_dict(before.model.state_dict())
    if through_dcp:
        dcp.save({"bema": before.bema}, checkpoint_id=tmp_path)
        dcp.load({"bema": loop.bema}, checkpoint_id=tmp_path)
    else:
        before.bema.save(tmp_path)
        loop.bema.load(tmp_path)
    loop.model.requires_grad_()
    loop.trajectory = before.trajectory
    loop.train(4).assert_averaged()


def test_restart_after_a_nan():
    loop = Loop().attach(BEMAConfig(method="power", gamma=2)).train(4)
    good = copy.deepcopy(loop.model.state_dict())
    loop.bema.state_dict()["tensors"]["power"]["0.weight"][3, 3] = torch.nan
    with pytest.raises(NonFiniteError, match=r"bema.restart\(\)"), loop.bema.swapped():
        pass
    loop.train(2).model.load_state_dict(good)
    loop.bema.restart()
    loop.trajectory = []
    loop.train(5)
    assert loop.bema.step == 11
    with loop.bema.swapped():
        assert_close(loop.weights(), oracle.power(loop.trajectory, gamma=2))


def test_a_load_that_fails_while_copying_leaves_no_mixed_average(tmp_path, monkeypatch):
    loop = Loop().attach(POWER).train(3)
    loop.bema.save(tmp_path / "state")
    loop.train(3)
    pending = PendingState.from_folder(loop.bema.listener.average, tmp_path / "state")
    preadv, reads = os.preadv, itertools.count()

    def fail_after_one_read(*args):
        if next(reads):
            raise OSError(errno.EIO, "the disk has failed")
        return preadv(*args)

    monkeypatch.setattr(os, "preadv", fail_after_one_read)
    with pytest.raises(CheckpointError, match=r"the disk has failed.* starts again"):
        pending.apply()
    with pytest.warns(UserWarning, match="no update yet"), loop.bema.swapped():
        assert_same(loop.weights(), loop.trajectory[-1])
