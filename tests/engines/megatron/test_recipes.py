"""The contract under the optimizers of published recipes, and under unknown ones."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist

from tests import oracle
from tests.contract import suite
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same
from tests.engines.megatron import recipes
from tests.engines.megatron.launch import launch
from tests.engines.megatron.recipes import LayerWiseMuon, Offloaded, PrecisionAware, Recipe, Unknown

pytestmark = pytest.mark.slow

BF16 = Recipe(dtype=torch.bfloat16)
DISTRIBUTED = replace(BF16, distributed=True)
OVERLAP = replace(DISTRIBUTED, overlap=True)
OFFLOAD = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.6}
SLIME = OFFLOAD | {"use_precision_aware_optimizer": True, "overlap_cpu_optimizer_d2h_h2d": True}

# With each, what the one warning must name, or None if the masters are followed.
RECIPES = {
    "offload-precision-aware": (replace(OVERLAP, job=Offloaded, optimizer_options=SLIME), None),
    "precision-aware": (replace(OVERLAP, job=PrecisionAware), "use_precision_aware_optimizer"),
    "unknown": (replace(BF16, job=Unknown, experts=2, ep=2, frozen="router"), "Opaque"),
    "unknown-overlap": (replace(OVERLAP, job=Unknown), "Opaque"),
}


def _contract(recipe, hidden_by, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job = recipe()
        bema = job.attach(CONFIG)
        suite.train(job, range(3))
        with bema.swapped():
            job.evaluate()
    said = [str(each.message) for each in caught if "master weights" in str(each.message)]
    assert [hidden_by in text for text in said] == [True] * bool(hidden_by and not dist.get_rank())
    suite.run_layout(recipe, folder)


@pytest.mark.parametrize("name", RECIPES)
def test_contract(name, tmp_path):
    launch(2, _contract, *RECIPES[name], tmp_path)


@pytest.mark.skipif(not version("megatron-core").startswith("0.16"), reason="0.21 refuses it")
def test_offload_alone_in_an_older_release(tmp_path):
    launch(2, _contract, replace(DISTRIBUTED, optimizer_options=OFFLOAD), None, tmp_path)


def _layer_wise(folder):
    recipe = replace(BF16, job=LayerWiseMuon)
    if not recipes.has_layer_wise_layouts():
        _contract(recipe, None, folder)
        return
    for layout, overlap in (("padded", True), ("compact", False), ("compact", True)):
        options = {"layer_wise_param_layout": layout}
        variant = replace(recipe, overlap=overlap, optimizer_options=options)
        _contract(variant, None, folder / f"{layout}-{overlap}")
        _swap_before_the_step(variant)


def _swap_before_the_step(recipe):
    plain, job = recipe(), recipe()
    bema = job.attach(CONFIG)
    suite.train(plain, range(5))
    suite.train(job, range(3))
    job.backward(3)
    with bema.swapped():
        job.evaluate()
    job.optimizer.step()
    job.step(4)
    assert_same(arrays(job.masters()), arrays(plain.masters()))


def test_layer_wise_muon(tmp_path):
    launch(2, _layer_wise, tmp_path)


def _reload_the_offloaded_optimizer():
    options = SLIME | {"optimizer_offload_fraction": 1.0}
    job = replace(DISTRIBUTED, job=Offloaded, optimizer_options=options)()
    bema = job.attach(CONFIG)
    trajectory = suite.train(job, range(2))
    inner = job.optimizer.chained_optimizers[0].optimizer
    before = list(inner.param_to_inner_param.values())
    inner.load_state_dict(inner.state_dict())
    assert not set(before) & set(inner.param_to_inner_param.values())
    trajectory += suite.train(job, range(2, 5))[1:]
    with bema.swapped():
        assert_close(arrays(job.working()), oracle.average(trajectory, **SETTINGS), job.dtype)


def test_the_average_follows_the_new_masters_that_a_load_makes_under_offload():
    launch(1, _reload_the_offloaded_optimizer)


def _freed_masters(folder):
    job = DISTRIBUTED()
    job.optimizer.config.offload_optimizer_states = True  # only some forks have the option
    with pytest.warns(match="offload_optimizer_states") if not dist.get_rank() else nullcontext():
        bema = job.attach(CONFIG)
    trajectory = [arrays(job.working())]
    for index in range(3):
        job.step(index)
        trajectory.append(arrays(job.working()))
    bema.export(folder)
    assert_close(arrays(suite.exported(folder)), oracle.average(trajectory, **SETTINGS), job.dtype)


def test_an_option_that_frees_the_masters(tmp_path):
    launch(2, _freed_masters, tmp_path / "bema")


def _move_state(folder):
    suite.save_state(RECIPES["unknown-overlap"][0], folder)
    suite.load_state(RECIPES["offload-precision-aware"][0], folder)


def test_state_moves_from_working_weights_to_masters(tmp_path):
    launch(2, _move_state, tmp_path)
