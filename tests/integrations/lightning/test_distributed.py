"""Each strategy trains on two ranks, and its checkpoints resume on two, and some on three."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from scale_bema.integrations.lightning import BEMACallback
from tests.integrations.lightning.runs import (
    Module,
    assert_close,
    assert_power,
    assert_shipped,
    exported,
    fit,
    held_out,
    no_warning_of_ours,
    trainer_in,
    verdict,
    weights,
)
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

PRELOAD = "tests.integrations.lightning.preload"


class Sharded(Module):
    def configure_model(self):
        if not hasattr(self.net, "unshard"):
            for layer in (self.net[0], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Without Lightning's check for a GPU."""

    def setup_environment(self):
        import deepspeed

        self.parallel_devices = [torch.device("cpu", 0)] * self.num_processes
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


def zero3():
    partitions = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": partitions}
    return DeepSpeedOnCpu(config=config | {"zero_allow_untested_optimizer": True})


def fsdp2(**settings):
    return ModelParallelStrategy(torch.distributed.get_world_size(), 1, **settings)


SETUPS = {
    "ddp": (Module, DDPStrategy, {}),
    "ddp-split": (Module, DDPStrategy, {"shard_state": True}),
    "fsdp2": (Sharded, fsdp2, {}),
    "fsdp2-file": (Sharded, lambda: fsdp2(save_distributed_checkpoint=False), {}),
    "zero3": (Module, zero3, {}),
}
KEEP_THE_AVERAGE = ["ddp", "ddp-split", "fsdp2", "fsdp2-file"]
"""Under DeepSpeed, only `fit` has the average."""
RESHARDED = ["ddp-split", "fsdp2"]
"""One whose checkpoint is a file, and one whose checkpoint is a folder."""


def build(setup, seed):
    kind, strategy, options = SETUPS[setup]
    settings = {
        "strategy": strategy(),
        "devices": torch.distributed.get_world_size(),
        "plugins": [LightningEnvironment()],
    }
    return kind(seed), BEMACallback(2, **options), settings


def train_and_resume(root):
    results = {}
    for setup in SETUPS:
        folder = root / setup
        module, callback, settings = build(setup, 0)
        savers = [
            ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=True),
            ModelCheckpoint(folder / "newest", "{step}", every_n_train_steps=6),
        ]
        with no_warning_of_ours():
            trainer = fit(folder, module, callback, *savers, **settings)
            result = results[setup] = {"trajectory": module.trajectory, **module.validated}
            result |= {"last": weights(module), "sharded": callback.bema.sharded}
            result["resumed"] = resume(root, "two", setup)
            trainer.test(module, held_out(), verbose=False)
            result["tested"] = module.validated[12]
            if setup in KEEP_THE_AVERAGE:
                module, callback, settings = build(setup, 2)
                trainer = trainer_in(folder, callback, **settings)
                trainer.test(module, held_out(), folder / "step=6.ckpt", verbose=False)
                [result["tested at 6"]] = module.validated.values()
    return results


def resume(root, name, setup):
    module, callback, settings = build(setup, 1)
    checkpoint = root / setup / "step=6.ckpt"
    with no_warning_of_ours():
        fit(root / setup / name, module, callback, ckpt_path=checkpoint, **settings)
    return module.trajectory


def resume_on_three(root):
    return {setup: resume(root, "three", setup) for setup in RESHARDED}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("strategies")


@pytest.fixture(scope="module")
def on_two(root):
    return run_ranks(2, train_and_resume, root, preload=PRELOAD)


@pytest.fixture(scope="module")
def on_three(root, on_two):
    return run_ranks(3, resume_on_three, root, preload=PRELOAD)[0]


@pytest.mark.parametrize("setup", SETUPS)
def test_validation_and_exports(root, on_two, setup):
    for results in on_two:
        result = results[setup]
        trajectory = result["trajectory"]
        assert result["sharded"] == (setup != "ddp")
        assert_power(result[6], trajectory[:7])
        assert_power(result[12], trajectory)
        assert_close(result["last"], trajectory[12], 0)
    assert_shipped(root / setup, trajectory)

    # The two splits are all of the data, so their scores add up to its loss.
    found, live = verdict(root / setup), loaded(trajectory[12])
    assert (found["selection_examples"], found["test"]["examples"]) == (80, 240)
    assert found["rejected"] is None
    scores = dict(found["trials"])
    for module, selection, test in [
        (live, scores["the live weights"], found["test"]["live"]),
        (loaded(exported(root / setup / "bema")), min(scores.values()), found["test"]["score"]),
    ]:
        assert (selection + 3 * test) / 4 == pytest.approx(loss_of(module), 1e-5)


def loaded(arrays):
    module = Module()
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return module


def loss_of(module):
    return module.loss(held_out().dataset[:]).item()


@pytest.mark.parametrize("setup", SETUPS)
def test_a_resume_is_exact_and_old_states_go_with_their_checkpoints(root, on_two, setup):
    result = on_two[0][setup]
    assert_close(result["resumed"][-1], result["last"], 0)
    assert_close(exported(root / setup / "two" / "bema"), exported(root / setup / "bema"), 0)
    assert os.listdir(root / setup / "newest") == ["step=12.ckpt"]  # noqa: PTH208


@pytest.mark.parametrize("setup", RESHARDED)
def test_a_resume_on_three_ranks(root, on_two, on_three, setup):
    trajectory = on_two[0][setup]["trajectory"][:7] + on_three[setup][1:]
    assert len(trajectory) == 13
    assert_shipped(root / setup / "three", trajectory)


@pytest.mark.parametrize("setup", KEEP_THE_AVERAGE)
def test_evaluation_after_fit_and_of_a_checkpoint(root, on_two, setup):
    result = on_two[1][setup]
    assert_close(result["tested"], exported(root / setup / "bema"))
    assert_power(result["tested at 6"], result["trajectory"][:7])


def test_deepspeed_evaluates_the_live_weights_after_fit(on_two):
    assert_close(on_two[1]["zero3"]["tested"], on_two[1]["zero3"]["last"], 0)


MONITORED = ["ddp-split", "fsdp2", "zero3"]


def monitor_and_resume(root):
    results = {}
    for setup in MONITORED:
        module, callback, settings = build(setup, 0)
        best = ModelCheckpoint(root / setup, "{step}", "val_loss", save_top_k=-1)
        with no_warning_of_ours():
            fit(root / setup, module, callback, best, **settings)
        results[setup] = {
            "trajectory": module.trajectory,
            "validated": module.validated,
            "scores": {path: score.item() for path, score in best.best_k_models.items()},
            "resumed": resume(root, "two", setup),
        }
    module, callback, settings = build("fsdp2", 1)
    fit(root / "moved", module, callback, ckpt_path=root / "ddp-split" / "step=6.ckpt", **settings)
    return results | {"moved": module.trajectory}


@pytest.fixture(scope="module")
def monitored(root):
    return run_ranks(2, monitor_and_resume, root / "monitored", preload=PRELOAD)


@pytest.mark.parametrize("setup", MONITORED)
def test_a_monitored_score_is_of_the_weights_in_the_checkpoint(root, monitored, setup):
    for result in (results[setup] for results in monitored):
        trajectory = result["trajectory"]
        if setup == "ddp-split":
            assert_power(result["validated"][6], trajectory[:7])
        else:
            assert_close(result["validated"][6], trajectory[6], 0)
        assert_close(result["resumed"][0], trajectory[6], 0)
        assert_close(result["resumed"][-1], trajectory[12], 0)
    run = root / "monitored" / setup
    assert_shipped(run, trajectory)
    assert_close(exported(run / "two" / "bema"), exported(run / "bema"), 0)
    assert len(result["scores"]) == 2
    for step, (path, score) in zip((6, 12), result["scores"].items(), strict=True):
        in_file = setup == "ddp-split"
        module = Module.load_from_checkpoint(path) if in_file else loaded(trajectory[step])
        assert loss_of(module) == pytest.approx(score, 1e-5)


def test_a_monitored_checkpoint_of_ddp_resumes_under_fsdp2(root, monitored):
    for results in monitored:
        before = results["ddp-split"]["trajectory"][:7]
        assert_close(results["moved"][0], before[6], 0)
    assert_shipped(root / "monitored" / "moved", before + results["moved"][1:])


def fail_and_resume(root):
    module, callback, settings = build("ddp-split", 0)
    module.fail_in_validation_at = 6
    with pytest.raises(RuntimeError, match="a bad batch"):
        fit(root, module, callback, OnExceptionCheckpoint(root / "ddp-split", "step=6"), **settings)
    return module.trajectory + resume(root, "two", "ddp-split")[1:]


def test_an_exception_in_validation_on_all_ranks(tmp_path):
    trajectory, _ = run_ranks(2, fail_and_resume, tmp_path, preload=PRELOAD)
    assert_shipped(tmp_path / "ddp-split" / "two", trajectory)


def save_alone(root):
    """As after an exception on rank 0 only, where Lightning writes before it waits."""
    module, _, settings = build("ddp", 0)
    callback = BEMACallback(2, tune=False)
    trainer = fit(root, module, callback, max_epochs=1, **settings)
    if trainer.is_global_zero:
        trainer.strategy.barrier = lambda *_: None
        trainer.save_checkpoint(root / "alone.ckpt")
    return module.trajectory


def test_under_ddp_a_rank_can_save_without_the_others(tmp_path):
    trajectory, _ = run_ranks(2, save_alone, tmp_path, preload=PRELOAD)
    module = Module(seed=1)
    trainer_in(tmp_path, BEMACallback(2)).validate(module, held_out(), tmp_path / "alone.ckpt")
    assert_power(*module.validated.values(), trajectory)


@pytest.mark.parametrize("setup", ["ddp-split", "fsdp2-file"])
def test_a_single_file_has_the_whole_state(root, on_two, setup, tmp_path):
    module = Module(seed=3)
    trainer = trainer_in(tmp_path, BEMACallback(2))
    trainer.validate(module, held_out(), root / setup / "step=6.ckpt")
    [seen] = module.validated.values()
    assert_power(seen, on_two[0][setup]["trajectory"][:7])
