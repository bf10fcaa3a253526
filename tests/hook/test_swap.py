"""A swap leaves no trace and undoes nothing."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from scale_bema import BEMAConfig, UsageError, attach
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.hook.loops import Loop

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stateful(nn.Linear):
    """Counts its tokens as a MoE router does, and grows a table as a rotary embedding does."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("tokens", torch.zeros(()), persistent=False)
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3), persistent=False)
        self.length, self.score = 0, None

    def forward(self, inputs):
        self.tokens += len(inputs)
        if len(inputs) > self.length:
            self.length = len(inputs)
            self.table = torch.linspace(0, 1, self.length)[:, None]
        noise = random.random() + np.random.rand()
        return super().forward(inputs) * self.tokens.cos() + self.table[: len(inputs)] + noise


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_pass_leaves_no_trace(mode):
    results = []
    for evaluates in (False, True):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loop = Loop(model=Stateful()).attach().train(3)
        if evaluates:
            with loop.bema.swapped(), mode():
                loop.model(torch.ones(20, 4))
        results.append(loop.train(3).weights())
    assert_same(*results)


def test_results_that_the_user_keeps_on_the_model_stay():
    loop = Loop(model=Stateful()).attach().train(3)
    with loop.bema.swapped():
        loop.model(torch.ones(8, 4))
        loop.model.score = 0.5
    assert loop.model.score == 0.5


@pytest.mark.parametrize("config", [BEMAConfig(), BEMAConfig(method="bema")])
def test_a_write_inside_a_swap_is_named_and_undone(config):
    loop = Loop().attach(config).train(3)  # standard BEMA has made no update by then
    with pytest.warns(UserWarning) as warned, loop.bema.swapped():
        loop.model[0].weight.data[5, 2] += 0.01
    assert "changed in place" in str(warned[-1].message)
    assert_same(loop.weights(), loop.trajectory[-1])


def test_a_move_and_its_reverse_raise_no_alarm():
    loop = Loop().attach().train(3)
    with loop.bema.swapped():
        loop.model[0].weight.data.add_(0.1).sub_(0.1)
    assert_same(loop.weights(), loop.trajectory[-1])


class MergesInEval(nn.Linear):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__(4, 1)
        self.weight.requires_grad_(False)
        self.delta, self.merged = nn.Parameter(torch.zeros(1, 4)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data.add_(self.delta.data, alpha=-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.delta.T)


def with_lora():
    import peft

    return peft.get_peft_model(Loop().model, peft.LoraConfig(target_modules=["0"], r=2))


@pytest.mark.parametrize(("build", "merge"), [(MergesInEval, "eval"), (with_lora, "merge_adapter")])
@pytest.mark.parametrize("merged", ["before", "inside"])
def test_a_merged_adapter_is_the_averaged_one(build, merge, merged):
    loop, inputs = Loop(model=build()).attach().train(9), torch.ones(2, 4)
    with loop.bema.swapped():
        expected = loop.model(inputs)
    assert not torch.allclose(loop.model(inputs), expected)
    merged == "before" and getattr(loop.model, merge)()
    live = loop.weights()
    with loop.bema.swapped():
        merged == "inside" and getattr(loop.model, merge)()
        assert any(getattr(layer, "merged", False) is True for layer in loop.model.modules())
        torch.testing.assert_close(loop.model(inputs), expected)
    (assert_same if merged == "before" else assert_close)(loop.weights(), live)


def test_a_merged_adapter_stays_out_of_an_exports_frozen_weights(tmp_path):
    loop = Loop(model=MergesInEval()).attach().train(9)
    loop.model.eval()
    loop.bema.export(tmp_path)
    assert_close(arrays(exported(tmp_path)), {"weight": loop.trajectory[0]["weight"]})
    assert loop.model.merged


def test_an_adapter_that_cannot_be_unmerged_is_refused():
    loop = Loop().attach().train(3)
    loop.model[0].merged = True
    with pytest.raises(UsageError, match="merged"), loop.bema.swapped():
        pass


class FillsTable(nn.Linear):
    """Keeps a table of its weight from the first pass in eval mode on, as LeViT does."""

    table = None

    def train(self, mode=True):
        self.table = None if mode else self.table
        return super().train(mode)

    def forward(self, inputs):
        if not self.training and self.table is None:
            self.table = self.weight.T.clone()
        return inputs @ (self.weight.T if self.training else self.table)


class BuildsTable(FillsTable):
    """Makes the table in `eval()`, as TinyViT does."""

    def train(self, mode=True):
        self.table = None if mode else self.weight.T.clone()
        return nn.Linear.train(self, mode)


class ComparesWrites(nn.Linear):
    table = writes = None

    def forward(self, inputs):
        if self.writes != self.weight._version:
            self.table, self.writes = self.weight.T.clone(), self.weight._version
        return inputs @ self.table


@pytest.mark.parametrize("layer", [FillsTable, BuildsTable, ComparesWrites])
@pytest.mark.parametrize("weights", [("bema", "live"), ("ema", "bema")])
def test_a_layers_cache_outlives_neither_end_of_a_swap(layer, weights):
    loop = Loop(model=nn.Sequential(layer(4, 1, bias=False))).attach().train(5)

    def assert_fresh():
        assert not loop.model[0].training
        torch.testing.assert_close(loop.model(torch.eye(4)), loop.model[0].weight.T)

    loop.model.eval()
    assert_fresh()
    with loop.bema.swapped(weights[0]):
        assert_fresh()
        with loop.bema.swapped(weights[1]):
            assert_fresh()
        assert_fresh()
    assert_fresh()


class ScheduleFree(torch.optim.SGD):
    """Evaluates halfway between its weights and their start."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.param_groups[0]["train_mode"] = True
        self.starts = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def switch(self, mode, share):
        group = self.param_groups[0]
        if group["train_mode"] != mode:
            group["train_mode"] = mode
            for parameter, start in zip(group["params"], self.starts, strict=True):
                parameter.data.lerp_(start, share)

    def train(self):
        self.switch(True, -1)

    def eval(self):
        self.switch(False, 0.5)


def test_a_schedule_free_resume_may_be_in_the_other_mode():
    before, loop = Loop(optimizer=ScheduleFree).attach().train(4), Loop(1, ScheduleFree)
    loop.model.load_state_dict(before.model.state_dict())
    before.optimizer.eval()
    loop.attach().bema.load_state_dict(before.bema.state_dict())
    loop.trajectory = before.trajectory
    loop.train(2).assert_averaged()


@pytest.mark.parametrize("inside", ["eval", "train", "neither"])
def test_a_schedule_free_switch_holds_for_the_live_weights(inside):
    plain = Loop(optimizer=ScheduleFree).train(30)
    plain.optimizer.eval(), plain.optimizer.train()
    loop = Loop(optimizer=ScheduleFree).attach().train(30)
    if inside != "eval":
        loop.optimizer.eval()
    with loop.bema.swapped():
        averaged = loop.weights()
        getattr(loop.optimizer, inside, lambda: None)()
        assert_same(loop.weights(), averaged)
    loop.optimizer.train()
    assert_same(loop.train(2).weights(), plain.train(2).weights())


@pytest.mark.parametrize("view", [slice(None), slice(2, 5), slice(None, None, 2)])
@pytest.mark.parametrize("weights", ["bema", "standard"])
def test_parameters_that_share_memory_come_back(view, weights):
    memory = torch.arange(6.0)
    model = nn.ParameterDict({"whole": nn.Parameter(memory), "part": nn.Parameter(memory[view])})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    bema = attach(model, BEMAConfig(gamma=0, update_freq=1), optimizer=optimizer)
    for _ in range(3):
        (model.whole.sum() + model.part.sum()).backward()
        optimizer.step()
    live, wanted = memory.clone(), dict(bema.named_tensors(weights))["whole"]
    with bema.swapped(weights):
        assert torch.equal(memory, wanted) and not torch.equal(memory, live)
    assert torch.equal(memory, live)
