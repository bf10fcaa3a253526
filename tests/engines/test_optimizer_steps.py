"""Which calls of which optimizers make a step. A warning fails these tests."""

import copy
import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from scale_bema import UsageError, attach
from tests.hook.loops import CONFIG, POWER, Loop, adam

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

sgd = partial(torch.optim.SGD, lr=0.05)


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


@pytest.mark.parametrize("gradients", ["backward", "closure", "assigned", "masked"])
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


@pytest.mark.parametrize("rate", [0, 0.03])
def test_a_step_without_gradients_takes_no_theta0(rate):
    loop = Loop().attach(POWER)
    set_rate(loop.optimizer, rate)
    loop.optimizer.step()  # as a script does to quieten its scheduler
    set_rate(loop.optimizer, 0.03)
    for parameter, values in zip(loop.model.parameters(), Loop(1).model.parameters(), strict=True):
        parameter.data.copy_(values)
    loop.train(5).assert_power_averaged()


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
    with pytest.raises(UsageError, match="have made 5 steps"), loop.bema.swapped():
        pass


def test_an_optimizer_with_more_weights_takes_over_at_once():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][2:])).attach()
    loop.train(5, adam(loop.model.parameters())).assert_averaged()  # as after unfreezing


def test_a_critic_may_warm_up_before_the_first_step():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2])).attach()
    loop.train(5, sgd(loop.model[2].parameters()))
    with loop.bema.swapped("live"):
        assert loop.bema.step == 0


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("repeats", [1, 5])
def test_the_order_of_a_list_changes_nothing(order, repeats):
    loop = Loop()
    parameters = [*loop.model.parameters()]
    first, second, third = sgd(parameters[:1]), adam(parameters[1:3]), sgd(parameters[2:])
    loop.bema = attach(loop.model, CONFIG, optimizer=[(first, second, third)[i] for i in order])
    loop.train(7, *[first] * repeats, second, third).assert_averaged()


def test_a_listed_optimizer_may_start_late():
    loop = Loop(optimizer=lambda parameters: adam([*parameters][:2]))
    critic = sgd(loop.model[2].parameters())
    loop.bema = attach(loop.model, POWER, optimizer=[loop.optimizer, critic])
    del loop.train(50).trajectory[1:20]  # the first step waited for the critic
    loop.assert_power_averaged()
    assert loop.train(10, critic, loop.optimizer).bema.step == 41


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
    """A wrapper that is no `Optimizer`, and moves the weights around the inner step."""

    def __init__(self, parameters):
        self.inner = adam(parameters)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.shrink(0.99 if self.inner.state else 1)
        self.inner.step()
        self.shrink(0.9)

    def shrink(self, factor):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(factor)


class WithHooks(Shrinking, torch.optim.Optimizer):
    def __init__(self, parameters):
        parameters = [*parameters]
        torch.optim.Optimizer.__init__(self, parameters, {})
        Shrinking.__init__(self, parameters)


class WithHookDicts(Shrinking, torch.optim.Optimizer):
    """As timm's Lookahead, which has the places for hooks and never calls them."""

    def __init__(self, parameters):
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        Shrinking.__init__(self, parameters)


@pytest.mark.parametrize("wrapper", [Shrinking, WithHooks, WithHookDicts])
@pytest.mark.parametrize("inner", [False, True])
def test_a_wrapper_and_its_inner_optimizer_give_one_average(wrapper, inner):
    loop = Loop(optimizer=wrapper)
    given_one = loop.optimizer.inner if inner else loop.optimizer
    loop.bema = attach(loop.model, CONFIG, optimizer=given_one)
    loop.train(4).assert_averaged()
    loop.train(3).assert_averaged()


def test_a_given_wrappers_inner_optimizer_may_be_stepped_directly():
    loop = Loop(optimizer=Shrinking).attach()  # as SAM's `second_step` does
    loop.train(5, loop.optimizer.inner).train(2).assert_averaged()


def test_a_wrapper_can_be_copied():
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
    successor = sgd(loop.model.parameters())
    loop.train(2, successor).assert_averaged()
    with loop.bema.swapped(), pytest.raises(UsageError, match="inside"):
        loop.train(1, successor)


def test_a_deep_copy_is_a_run_of_its_own():
    loop = Loop().attach().train(3)
    fork = copy.deepcopy(loop)
    set_rate(fork.optimizer, 0.1)
    fork.train(4).assert_averaged()
    with pytest.raises(UsageError, match="already attached"):
        fork.attach()
    fork.bema.detach()
    loop.train(2).assert_averaged()


def test_a_copy_of_the_hook_alone_cannot_swap():
    twin = copy.deepcopy(Loop().attach().train(3).bema)
    with pytest.raises(UsageError, match="deep copy"), twin.swapped():
        pass


def test_a_model_that_holds_its_hook_can_be_copied():
    loop = Loop().attach().train(3)
    loop.model.bema = loop.bema
    assert copy.deepcopy(loop.model).bema.step == 3
    loop.train(2).assert_averaged()
