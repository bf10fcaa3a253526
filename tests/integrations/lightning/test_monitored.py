"""A ModelCheckpoint's score describes the weights in its checkpoint."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from scale_bema.errors import CheckpointError
from scale_bema.integrations.lightning import BEMACallback
from tests.integrations.lightning.runs import (
    Module,
    assert_average,
    assert_close,
    assert_power,
    exported,
    fit,
    held_out,
    no_warning_of_ours,
    trainer_in,
    weights,
)

pytestmark = pytest.mark.slow


def monitoring(folder, **settings):
    return ModelCheckpoint(folder, "{step}", "val_loss", **settings)


def loss_of(module):
    return module.eval().loss(held_out().dataset[:]).item()


@pytest.mark.parametrize(
    ("callback", "saver", "settings"),
    [
        ({}, {}, {"val_check_interval": 2}),
        ({}, {"save_weights_only": True}, {"val_check_interval": 2}),
        ({}, {"save_on_train_epoch_end": True}, {}),
        ({}, {"save_on_train_epoch_end": False}, {}),
        ({}, {}, {"val_check_interval": 3, "accumulate_grad_batches": 2}),
        ({"evaluate": "standard"}, {}, {"val_check_interval": 2}),
        ({"evaluate": False}, {}, {"val_check_interval": 2}),
    ],
)
def test_the_best_checkpoint_loads_with_the_best_score(tmp_path, callback, saver, settings):
    plain, module, best = Module(), Module(), monitoring(tmp_path, **saver)
    fit(tmp_path / "plain", plain, **settings)
    with no_warning_of_ours():
        fit(tmp_path, module, BEMACallback(2, **callback), best, **settings)
    assert_close(weights(module), weights(plain), 0)

    loaded = Module.load_from_checkpoint(best.best_model_path)
    assert loss_of(loaded) == pytest.approx(best.best_model_score.item(), 1e-6)
    step = torch.load(best.best_model_path, weights_only=True)["global_step"]
    seen = {None: "power", "standard": "bema", False: "live"}[callback.get("evaluate")]
    assert_average(weights(loaded), module.trajectory[: step + 1], seen, gamma=17)


class Tied(Module):
    def __init__(self, seed=0):
        super().__init__(seed)
        layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1)]
        layers[2].weight = layers[0].weight
        self.net = nn.Sequential(*layers)


class Frozen(Module):
    """One tensor from the start, and one in mid-run."""

    def on_train_batch_start(self, *_):
        self.net[2].weight.requires_grad_(self.global_step < 5)

    def setup(self, stage):
        self.net[0].weight.requires_grad_(False)


class Normed(Module):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.net.insert(1, nn.BatchNorm1d(5))


class Renaming(Module):
    """Its checkpoints have other names than its parameters."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_state_dict_post_hook(lambda _, state, *__: rename(state, "net.", "old."))
        self.register_load_state_dict_pre_hook(lambda _, state, *__: rename(state, "old.", "net."))


def rename(state, old, new):
    for key in [*state]:
        state[key.replace(old, new)] = state.pop(key)


@pytest.mark.parametrize("kind", [Module, Tied, Frozen, Normed, Renaming])
def test_a_monitored_checkpoint_resumes_bit_for_bit_and_validates(tmp_path, kind):
    whole, saver = kind(), monitoring(tmp_path, save_top_k=-1, save_last=True)
    fit(tmp_path, whole, BEMACallback(2), saver)
    path, again = tmp_path / "step=6.ckpt", tmp_path / "again"
    score = saver.best_k_models[str(path)].item()
    assert loss_of(kind.load_from_checkpoint(path)) == pytest.approx(score, 1e-6)
    last = kind.load_from_checkpoint(saver.last_model_path)
    assert_power(weights(last), whole.trajectory)

    resumed, validated = kind(seed=1), kind(seed=2)
    with no_warning_of_ours():
        fit(again, resumed, BEMACallback(2), ckpt_path=path)
        [result] = trainer_in(again, BEMACallback(2)).validate(validated, held_out(), path, False)
        fit(tmp_path / "last", kind(seed=3), BEMACallback(2), ckpt_path=saver.last_model_path)
    assert_close(resumed.trajectory[0], whole.trajectory[6], 0)
    assert_close(weights(resumed), weights(whole), 0)
    for run in (again, tmp_path / "last"):
        assert_close(exported(run / "bema"), exported(tmp_path / "bema"), 0)
    assert result["val_loss"] == score
    assert_close(weights(validated), whole.trajectory[6], 0)


def test_a_step_without_validation_is_saved_live(tmp_path):
    module = Module()
    others = ModelCheckpoint(tmp_path / "all", "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = fit(tmp_path, module, BEMACallback(2), monitoring(tmp_path), others)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for name, step in [("all/step=7.ckpt", 7), ("after.ckpt", 12)]:
        loaded = Module.load_from_checkpoint(tmp_path / name)
        assert_close(weights(loaded), module.trajectory[step], 0)


def test_a_strategy_that_cannot_put_the_live_weights_back_refuses(tmp_path):
    best = monitoring(tmp_path)
    fit(tmp_path, Module(), BEMACallback(2), best, max_epochs=1)

    class Rewrapping(Trainer):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.strategy.strategy_name = "fsdp"  # the real one needs a GPU

    with pytest.raises(CheckpointError, match="cannot put back"):
        fit(tmp_path, Module(), BEMACallback(2), kind=Rewrapping, ckpt_path=best.best_model_path)
