"""A parameter is followed by identity, whatever a loop does to the model around it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from scale_bema import attach
from scale_bema.errors import UsageError
from tests import oracle
from tests.contract import suite
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same, train
from tests.engines.torch.jobs import FSDP, PRELOAD, Plain, SplitDDP
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error:.*starts again")


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Unchanged(Doubled):
    def right_inverse(self, weight):
        return weight.clone()


class Halved(Doubled):
    def right_inverse(self, weight):
        return weight / 2


def parametrized(kind, model):
    parametrize.register_parametrization(model.block.up, "weight", kind())


def pruned(model):
    prune.l1_unstructured(model.block.up, "weight", amount=0.5)


def wrapped(model):
    model.block.up = nn.Sequential(nn.Identity(), model.block.up)


def exchanged(model):
    model.block.up, model.block.down = model.block.down, model.block.up
    model.block.forward = lambda x: x + model.block.up(model.block.down(x).tanh())


ORIGINAL = "block.up.parametrizations.weight.original"
RENAMES = {
    "prune": (pruned, "block.up.weight_orig"),
    "parametrize": (partial(parametrized, Doubled), ORIGINAL),
    "right inverse that changes nothing": (partial(parametrized, Unchanged), ORIGINAL),
    "spectral norm": (lambda model: parametrizations.spectral_norm(model.block.up), ORIGINAL),
    "old spectral norm": (lambda m: nn.utils.spectral_norm(m.block.up), "block.up.weight_orig"),
    "wrap": (wrapped, "block.up.1.weight"),
    "exchange two layers": (exchanged, "block.down.weight"),
}


def assert_swaps_in(bema, job, expected):
    with bema.swapped():
        assert_close(arrays(job.working()), expected)


@pytest.mark.parametrize("case", RENAMES)
def test_a_renamed_parameter_keeps_its_average(case, tmp_path):
    change, name = RENAMES[case]
    job = Plain()
    bema = job.attach(CONFIG)
    trajectory = train(job, range(3))
    change(job.module)
    trajectory += train(job, range(3, 6))[1:]
    expected = oracle.average(trajectory, **SETTINGS)
    assert_swaps_in(bema, job, expected)
    bema.export(tmp_path / "export")
    exported = arrays(suite.exported(tmp_path / "export"))
    assert exported.keys() == job.module.state_dict().keys() - {"head.weight"}
    assert_close(exported, {name: expected["block.up.weight"]})
    bema.save(tmp_path / "state")

    resumed = Plain()
    bema = resumed.attach(CONFIG)
    change(resumed.module)
    resumed.module.load_state_dict(job.module.state_dict())
    bema.load(tmp_path / "state")
    trajectory += train(resumed, range(6, 8))[1:]
    assert_swaps_in(bema, resumed, oracle.average(trajectory, **SETTINGS))


def prune_for_good(build, steps_between):
    job = build()
    bema = job.attach(CONFIG)
    trajectory = train(job, range(4))
    layer = job.module.block.up
    for _ in range(2):
        prune.l1_unstructured(layer, "weight", amount=0.3)
        trajectory += train(job, range(steps_between))[1:]
    mask = layer.weight_mask.cpu().numpy()
    prune.remove(layer, "weight")
    for step in trajectory:
        step["block.up.weight"] *= mask
    exported = arrays(dict(bema.named_tensors()))
    assert_close(exported, oracle.average(trajectory, **SETTINGS))
    assert ((exported["block.up.weight"] == 0) == (mask == 0)).all()
    trajectory += train(job, range(4, 7))[1:]
    assert_swaps_in(bema, job, oracle.average(trajectory, **SETTINGS))


@pytest.mark.parametrize("steps_between", [0, 2])
def test_permanent_pruning_masks_the_average(steps_between):
    prune_for_good(Plain, steps_between)


@pytest.mark.slow
def test_permanent_pruning_masks_each_ranks_rows():
    run_ranks(2, prune_for_good, SplitDDP, 1, preload=PRELOAD)


def test_pruning_a_copy_leaves_the_original_alone():
    job = Plain()
    bema = job.attach(CONFIG)
    expected = oracle.average(train(job, range(4)), **SETTINGS)
    model, _, twin = copy.deepcopy((job.module, job.optimizer, bema))
    pruned(model)
    prune.remove(model.block.up, "weight")
    assert (dict(twin.named_tensors())["block.up.weight"] == 0).sum() == 35
    assert_swaps_in(bema, job, expected)


def baked(model):
    parametrized(Doubled, model)
    parametrize.remove_parametrizations(model.block.up, "weight")


@pytest.mark.parametrize(
    "change",
    [baked, partial(parametrized, Halved), lambda m: parametrizations.orthogonal(m.block.up)],
)
def test_the_average_starts_again_when_a_parameter_changes_meaning(change):
    job = Plain()
    bema = job.attach(CONFIG)
    train(job, range(4))
    with pytest.warns(UserWarning, match=r"starts again at step 4.*block\.up\."):
        change(job.module)
    trajectory = train(job, range(4, 8))
    from_step_4 = [trajectory[0]] * 4 + trajectory
    assert_swaps_in(bema, job, oracle.average(from_step_4, **SETTINGS | {"update_after": 4}))


def test_assigning_to_or_dropping_a_parametrization_keeps_the_average():
    job = Plain()
    parametrized(Halved, job.module)
    layer, bema = job.module.block.up, job.attach(CONFIG)
    trajectory = train(job, range(3))
    layer.weight = layer.weight.clamp(-0.35, 0.35)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    trajectory += train(job, range(3, 6))[1:]
    assert_swaps_in(bema, job, oracle.average(trajectory, **SETTINGS))


def test_changes_that_a_swap_would_undo_are_refused():
    job = Plain()
    bema = job.attach(CONFIG)
    pruned(job.module)
    live = train(job, range(4))[-1]
    with bema.swapped():
        with pytest.raises(UsageError, match=r"prune\.remove\(\) was called inside"):
            prune.remove(job.module.block.up, "weight")
        with pytest.raises(UsageError, match=r"rewrites gate\.weight was called inside"):
            parametrize.register_parametrization(job.module.gate, "weight", Halved())
        job.module.gate = nn.Sequential(job.module.gate)
        with pytest.raises(UsageError, match=r"gate\.weight was renamed inside"):
            bema.named_tensors()
    assert_same(arrays(job.masters()), live)


REPLACEMENTS = {
    "parameter": lambda model: setattr(model.gate, "weight", nn.Parameter(torch.ones(1, 7))),
    "layer": lambda model: setattr(model, "gate", nn.Linear(7, 1)),
    "weight norm": lambda model: parametrizations.weight_norm(model.gate),
    "assigning load": lambda model: model.gate.load_state_dict(model.gate.state_dict(), True, True),
}


@pytest.mark.parametrize("case", REPLACEMENTS)
def test_a_replaced_parameter_stops_the_next_step(case):
    job = Plain()
    job.attach(CONFIG)
    live = train(job, range(3))[-1]
    REPLACEMENTS[case](job.module)
    with pytest.raises(UsageError, match=r"gate\.weight was replaced"):
        job.step(3)
    assert_same(arrays(job.masters()), live)


def count_scans(build):
    job, scans = build(), []
    job.attach(CONFIG)
    job.module.register_state_dict_pre_hook(lambda *_: scans.append(1))
    for index in range(3):
        job.loss(index).backward()
        job.evaluate()  # which leaves FSDP2's root gathered
        job.optimizer.step()
    assert not scans


@pytest.mark.slow
def test_an_ordinary_step_does_not_walk_the_model():
    run_ranks(2, count_scans, FSDP, preload=PRELOAD)


def resume_before_unfreezing(build, folder):
    job = build()
    job.data_rank = 0  # DDP does not reduce the gradients of a layer that was frozen
    layer = job.module.frozen
    job.trained["frozen.weight"] = layer.weight
    bema = job.attach(CONFIG)
    trajectory = train(job, range(2))
    layer.requires_grad_()
    trajectory += train(job, range(2, 5))[1:]
    bema.save(folder)
    bema.detach()
    layer.requires_grad_(False)
    bema = job.attach(CONFIG)
    bema.load(folder)
    assert not layer.weight.requires_grad
    assert_swaps_in(bema, job, oracle.average(trajectory, **SETTINGS))
    layer.requires_grad_()
    trajectory += train(job, range(5, 8))[1:]
    assert_swaps_in(bema, job, oracle.average(trajectory, **SETTINGS))


def test_a_state_may_name_parameters_that_are_still_frozen(tmp_path):
    resume_before_unfreezing(Plain, tmp_path / "state")


@pytest.mark.slow
@pytest.mark.parametrize("build", [SplitDDP, FSDP])
def test_so_may_a_sharded_state(build, tmp_path):
    run_ranks(2, resume_before_unfreezing, build, tmp_path / "state", preload=PRELOAD)


def test_an_optimizer_of_frozen_parameters_is_accepted():
    job = Plain()
    optimizers = [
        torch.optim.SGD(job.trained.values()),
        torch.optim.SGD(job.module.frozen.parameters()),
    ]
    assert attach(job.model, optimizer=optimizers).step == 0
