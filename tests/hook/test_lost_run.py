"""The hook follows the run or says that it has lost it. Any other warning fails these tests."""

import copy
import io
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from scale_bema import BEMAConfig, NonFiniteError, UsageError, attach
from tests import oracle
from tests.contract.suite import assert_close
from tests.hook.loops import CONFIG, Loop, adam

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

sgd = partial(torch.optim.SGD, lr=0.05)
momentum = partial(sgd, momentum=0.9)
fused = partial(torch.optim.Adam, fused=True)


def through_disk(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


def dummy_by_torch(loop):
    loop.backward()  # as a check before training does
    loop.model.zero_grad()
    model_state, optimizer_state = get_state_dict(loop.model, loop.optimizer)
    set_state_dict(
        loop.model, loop.optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state
    )


def dummy_by_hand(loop):
    for parameter in loop.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    set_rate(loop.optimizer, 0)
    loop.optimizer.step()
    set_rate(loop.optimizer, 0.03)


@pytest.mark.parametrize("dummy", [dummy_by_torch, dummy_by_hand])
@pytest.mark.parametrize("optimizer", [adam, sgd])
def test_a_dummy_step_does_not_count(dummy, optimizer):
    loop = Loop(optimizer=optimizer).attach()
    dummy(loop)
    loop.model.load_state_dict(Loop(seed=1).model.state_dict())
    dummy_by_torch(loop.train(3))
    loop.train(3).assert_averaged()


@pytest.mark.parametrize("gradients", ["backward", "closure", "assigned", "masked", "none"])
def test_a_real_step_at_a_rate_of_zero_counts(gradients):
    loop = Loop().attach().train(0)
    set_rate(loop.optimizer, 0.0)
    if gradients in ("backward", "masked"):
        loop.backward()
    for parameter in loop.model.parameters() if gradients in ("assigned", "masked") else ():
        parameter.grad = torch.full_like(parameter, gradients == "assigned")
    loop.optimizer.step(loop.backward if gradients == "closure" else None)
    loop.trajectory.append(loop.weights())
    set_rate(loop.optimizer, 0.03)
    loop.train(4).assert_averaged()


SUCCESSORS = {
    "all weights": lambda model: [sgd(model.parameters())],
    "the head": lambda model: [adam(model[2].parameters())],
    "two optimizers": lambda model: [adam(model[0].parameters()), sgd(model[2].parameters())],
}


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from([*SUCCESSORS]), st.integers(2, 4)), min_size=1, max_size=3)
)
def test_the_average_follows_each_new_optimizer(phases):
    loop = Loop().attach().train(2)
    for name, steps in phases:
        loop.train(steps, *SUCCESSORS[name](loop.model)).assert_averaged()
    loop.train(1).assert_averaged()


def test_an_optimizer_may_be_replaced_at_every_step():
    loop = Loop().attach().train(3)
    for _ in range(5):
        loop.train(1, sgd(loop.model.parameters()))
    loop.assert_averaged()


def test_phases_may_alternate():
    loop = Loop().attach()
    for optimizer in [loop.optimizer, sgd(loop.model.parameters())] * 3:
        loop.train(3, optimizer).assert_averaged()


@pytest.mark.parametrize("before", [0, 1])
def test_a_replacement_at_the_very_start_is_named(before):
    loop = Loop().attach().train(before)
    loop.train(5, sgd(loop.model.parameters()))
    with pytest.warns(UserWarning, match="Another optimizer has made 5 steps"):
        loop.bema.state_dict()


@pytest.mark.parametrize("shared", [slice(0, 2), slice(None)])
def test_an_inner_loop_on_the_same_weights_is_part_of_the_step(shared):
    loop = Loop().attach().train(0)
    for _ in range(6):
        start, inner = (
            copy.deepcopy(loop.model.state_dict()),
            sgd([*loop.model.parameters()][shared]),
        )
        for _ in range(3):
            loop.backward()
            inner.step()
        loop.model.load_state_dict(start)
        loop.train(1)
    loop.assert_averaged()


def test_both_of_a_gans_optimizers_may_be_rebuilt():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2])).attach()
    for generator in (loop.optimizer, adam(loop.model[0].parameters())):
        critic = adam(loop.model[2].parameters())
        loop.train(4, critic, critic, generator).assert_averaged()


class Shrinking:
    """A wrapper that is no `Optimizer`, and moves the weights after the inner step."""

    def __init__(self, parameters):
        self.inner = adam(parameters)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.9)


def test_a_wrapper_is_followed_and_can_be_copied():
    loop = Loop(optimizer=Shrinking).attach().train(5)
    copy.deepcopy(loop).train(3).assert_averaged()
    loop.assert_averaged()


def test_a_second_phase_may_train_other_weights():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2])).attach().train(3)
    loop.train(4, adam(loop.model[2].parameters())).assert_averaged()


def test_the_last_of_a_list_may_be_replaced():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2]))
    first, second = loop.optimizer, sgd(loop.model[2].parameters())
    loop.bema = attach(loop.model, CONFIG, optimizer=[first, second])
    loop.train(3, first, second).train(4, first, adam(loop.model[2].parameters())).assert_averaged()


def test_optimizers_that_take_turns_make_one_step():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2])).attach()
    critic, auxiliary = sgd(loop.model[2].parameters()), sgd(loop.model[0].parameters())
    loop.train(6, critic, critic, critic, auxiliary, loop.optimizer).assert_averaged()


@pytest.mark.parametrize("given_one", ["inner", "outer"])
def test_an_optimizer_inside_another_makes_one_step(given_one):
    class Outer(torch.optim.SGD):
        def step(self):
            inner.step()

    loop = Loop()
    inner, outer = loop.optimizer, Outer(loop.model.parameters())
    loop.optimizer = outer if given_one == "outer" else inner
    loop.attach().train(6, outer).assert_averaged()


def test_another_models_optimizer_is_left_alone():
    loop = Loop().attach().train(3)
    with loop.bema.swapped():
        Loop().train(3)
    loop.assert_averaged()


def test_only_a_throwaway_optimizer_may_step_inside_a_swap():
    loop = Loop().attach().train(3)
    with pytest.warns(UserWarning, match="undone"), loop.bema.swapped():
        loop.backward()
        sgd(loop.model.parameters()).step()
    loop.train(2, sgd(loop.model.parameters())).assert_averaged()
    with loop.bema.swapped(), pytest.raises(UsageError, match="inside"):
        loop.train(1, sgd(loop.model.parameters()))


def test_a_deep_copy_is_a_run_of_its_own():
    loop = Loop().attach().train(3)
    fork = copy.deepcopy(loop)
    set_rate(fork.optimizer, 0.1)
    fork.train(4).assert_averaged()
    with pytest.raises(UsageError, match="already attached"):
        fork.attach()
    fork.bema.detach()
    loop.train(2).assert_averaged()


def test_a_copy_of_the_hook_alone_is_named():
    twin = copy.deepcopy(Loop().attach().train(3).bema)
    with pytest.warns(UserWarning, match="deep copy"), twin.swapped():
        pass


def test_a_model_that_holds_its_hook_can_be_copied():
    loop = Loop().attach().train(3)
    loop.model.bema = loop.bema
    assert copy.deepcopy(loop.model).bema.step == 3
    loop.train(2).assert_averaged()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("then", ["step", "read"])
@pytest.mark.parametrize("back", [1, 6])
def test_a_rollback_is_named(dtype, then, back):
    loop = Loop().attach().train(4)
    good = [parameter.detach().to(dtype, copy=True) for parameter in loop.model.parameters()]
    loop.train(back)
    for parameter, values in zip(loop.model.parameters(), good, strict=True):
        parameter.data.copy_(values)
    with pytest.warns(UserWarning, match=f"rolled back from step {4 + back} to step 4"):
        loop.train(1) if then == "step" else loop.bema.swapped().__enter__()


def test_foreign_weights_are_named():
    loop = Loop().attach().train(5)
    loop.model.load_state_dict(Loop(seed=1).model.state_dict())
    with pytest.warns(UserWarning, match="overwritten outside the optimizer after step 5"):
        loop.train(1)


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


def test_lookahead_raises_no_alarm():
    loop = Loop(optimizer=partial(torch.optim.AdamW, lr=1e-3)).attach()
    for _ in range(2):
        slow = [parameter.detach().clone() for parameter in loop.model.parameters()]
        for parameter, start in zip(loop.train(30).model.parameters(), slow, strict=True):
            parameter.data.lerp_(start, 0.8)
    assert loop.train(1).bema.step == 61


@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize("optimizer", [adam, momentum, fused])
def test_a_resume_without_the_state_is_named(attach_first, optimizer):
    before, loop = Loop(optimizer=optimizer).train(6), Loop(1, optimizer)
    attach_first and loop.attach()
    loop.model.load_state_dict(through_disk(before.model.state_dict()))
    loop.optimizer.load_state_dict(through_disk(before.optimizer.state_dict()))
    attach_first or loop.attach()
    with pytest.warns(UserWarning, match="no state was loaded"):
        loop.train(1)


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


@pytest.mark.parametrize("other", [adam, sgd])
def test_the_state_of_another_step_or_run_is_named(other, tmp_path):
    Loop(optimizer=other).attach().train(4).bema.save(tmp_path)
    loop = Loop().train(6).attach()
    loop.bema.load(tmp_path)
    with pytest.warns(UserWarning, match="state of step 4 was saved with other weights"):
        loop.train(1)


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
