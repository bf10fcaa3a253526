import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_model

from scale_bema.errors import CheckpointError, InputError
from scale_bema.integrations.lightning import BEMACallback
from tests.integrations.lightning.runs import (
    STEPS,
    Module,
    Steps,
    assert_average,
    assert_close,
    assert_power,
    assert_shipped,
    exported,
    fit,
    held_out,
    loader,
    no_warning_of_ours,
    standard,
    trainer_in,
    verdict,
    weights,
)

pytestmark = pytest.mark.slow


def every_checkpoint(folder, **settings):
    return ModelCheckpoint(folder, "{step}", **{"save_top_k": -1} | settings)


def test_validation_and_the_export_have_the_average_and_training_is_untouched(tmp_path):
    plain, module, callback = Module(), Module(), BEMACallback()
    fit(tmp_path / "plain", plain, val_check_interval=2)
    with no_warning_of_ours():
        fit(tmp_path, module, callback, val_check_interval=2)
    assert callback.bema.config.update_freq == 3  # a quarter of the run
    assert [*module.validated] == [0, 2, 4, 6, 8, 10, 12]
    for step, seen in module.validated.items():
        assert_average(seen, module.trajectory[: step + 1], "power", gamma=17)
    assert_shipped(tmp_path, module.trajectory, update_freq=3)
    assert_close(weights(module), weights(plain), 0)


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({"update_freq": 3}, "power"),
        ({"tune": False}, "power"),
        ({"method": "bema"}, "bema"),
        ({"evaluate": "standard"}, "bema"),
        ({"method": "dema"}, "dema"),
        ({"evaluate": "ema"}, "ema"),
        ({"evaluate": False}, "live"),
    ],
)
def test_validation_on_other_weights(tmp_path, settings, seen):
    module = Module()
    fit(tmp_path, module, BEMACallback(**settings))
    assert_average(module.validated[12], module.trajectory, seen, update_freq=3, gamma=17)


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[i].parameters(), lr=0.1) for i in (0, 2)]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()


@pytest.mark.parametrize(
    ("kind", "settings", "steps", "tolerance"),
    [
        (Module, {"accumulate_grad_batches": 4}, 4, 2e-6),
        (Module, {"precision": "bf16-mixed"}, 12, 2e-6),
        (Module, {"precision": "bf16-true"}, 12, 2**-7),
        (TwoOptimizers, {}, 12, 2e-6),
    ],
)
def test_kinds_of_steps(tmp_path, kind, settings, steps, tolerance):
    module, callback = kind(), standard()
    with no_warning_of_ours():
        trainer = fit(tmp_path, module, callback, **settings)
    assert callback.bema.step == steps
    for got in (module.validated[trainer.global_step], exported(tmp_path / "bema")):
        assert_average(got, module.trajectory, tolerance=tolerance)


def test_a_step_that_the_loss_scaler_skips_is_not_counted(tmp_path):
    class Overflowing(Module):
        def training_step(self, batch):
            return self.loss(batch) * (float("inf") if self.global_step == 4 else 1)

    module, scaler = Overflowing(), torch.amp.GradScaler("cpu", 4)
    fit(tmp_path, module, standard(), plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert_close(module.trajectory.pop(5), module.trajectory[4], 0)
    assert_average(exported(tmp_path / "bema"), module.trajectory)


class SavesInValidation(Callback):
    def on_validation_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/inside-{trainer.global_step}.ckpt")


@pytest.mark.parametrize("on_epoch_end", [True, False])
def test_unmonitored_checkpoints_hold_the_live_weights_and_resume_bit_for_bit(
    tmp_path, on_epoch_end
):
    whole, saver = Module(), every_checkpoint(tmp_path, save_on_train_epoch_end=on_epoch_end)
    fit(tmp_path, whole, BEMACallback(), SavesInValidation(), saver)
    for name in ("step=6.ckpt", "inside-6.ckpt"):
        stored = torch.load(tmp_path / name, weights_only=True)["state_dict"]
        assert_close(stored, whole.trajectory[6], 0)
    assert_power(whole.validated[6], whole.trajectory[:7])
    resumed = Module(seed=1)
    with no_warning_of_ours():
        fit(tmp_path / "again", resumed, BEMACallback(), ckpt_path=tmp_path / "step=6.ckpt")
    assert_close(weights(resumed), weights(whole), 0)
    assert_close(resumed.validated[12], whole.validated[12], 0)
    assert_close(exported(tmp_path / "again" / "bema"), exported(tmp_path / "bema"), 0)


def test_an_exception_in_validation_saves_the_live_weights(tmp_path):
    failed, resumed = Module(fail_in_validation_at=6), Module(seed=1)
    with pytest.raises(RuntimeError, match="a bad batch"):
        fit(tmp_path, failed, standard(), OnExceptionCheckpoint(tmp_path, "failed"))
    assert_close(weights(failed), failed.trajectory[6], 0)
    with no_warning_of_ours():
        fit(tmp_path, resumed, standard(), ckpt_path=tmp_path / "failed.ckpt")
    assert_close(resumed.trajectory[0], failed.trajectory[6], 0)
    assert_average(exported(tmp_path / "bema"), failed.trajectory + resumed.trajectory[1:])


def test_resuming_a_finished_run_writes_its_weights(tmp_path):
    fit(tmp_path, Module(), BEMACallback(), every_checkpoint(tmp_path))
    again, last = tmp_path / "again", tmp_path / "step=12.ckpt"
    with no_warning_of_ours():
        fit(again, Module(seed=1), BEMACallback(), ckpt_path=last, num_sanity_val_steps=0)
    assert_close(exported(again / "bema"), exported(tmp_path / "bema"), 0)


def test_a_checkpoint_loads_whichever_layers_are_frozen_at_the_start(tmp_path):
    class Thawing(Module):
        def setup(self, stage):
            self.net[0].requires_grad_(False)
            self.net[2].bias.requires_grad_(stage != "fit")

        def on_train_batch_start(self, *_):
            self.net[0].requires_grad_(self.global_step >= 3)

    whole = Thawing()
    fit(tmp_path, whole, standard(), every_checkpoint(tmp_path))
    fit(tmp_path / "again", Thawing(seed=1), standard(), ckpt_path=tmp_path / "step=6.ckpt")
    assert_average(exported(tmp_path / "again" / "bema"), whole.trajectory)
    tested = Thawing(seed=2)
    trainer_in(tmp_path, standard()).test(tested, held_out(), tmp_path / "step=12.ckpt")
    assert_average(*tested.validated.values(), whole.trajectory)


def test_a_checkpoint_without_state_says_so(tmp_path):
    first, resumed, path = Module(), Module(seed=1), tmp_path / "step=6.ckpt"
    fit(tmp_path, first, every_checkpoint(tmp_path))
    with pytest.warns(UserWarning, match="step=6.ckpt has no BEMA state, so the average starts"):
        trainer = fit(tmp_path, resumed, standard(), ckpt_path=path)
    assert_average(exported(tmp_path / "bema"), first.trajectory, update_after=6)
    with pytest.warns(UserWarning, match="no BEMA state, so its own weights are used"):
        trainer.test(resumed, held_out(), ckpt_path=path)
    assert_close(resumed.validated[trainer.global_step], first.trajectory[6], 0)


def test_a_resume_with_other_settings_is_refused(tmp_path):
    fit(tmp_path, Module(), standard(), every_checkpoint(tmp_path))
    with pytest.raises(CheckpointError, match="update_freq was 2 and is now 3"):
        fit(tmp_path, Module(), standard(3), ckpt_path=tmp_path / "step=6.ckpt")


def test_evaluation_after_fit(tmp_path, capsys):
    module = Module()
    best = every_checkpoint(tmp_path, monitor="val_loss", mode="max", save_top_k=1)
    trainer = fit(tmp_path, module, standard(), best)
    with no_warning_of_ours():
        for run in (trainer.validate, trainer.test, trainer.predict):
            module.validated.clear()
            run(module, held_out())
            assert_average(module.validated[12], module.trajectory)
            assert_close(weights(module), module.trajectory[12], 0)

        load_model(module, tmp_path / "bema" / "model.safetensors")
        trainer.test(module, held_out())
        assert_close(module.validated[12], exported(tmp_path / "bema"), 0)
        assert "no average of these weights" in capsys.readouterr().err

        # The monitored score is that of the checkpoint's average, also for a new Trainer.
        for each, model in [(trainer, module), (trainer_in(tmp_path, standard()), Module(1))]:
            [result] = each.test(model, held_out(), ckpt_path=best.best_model_path)
            assert result["val_loss"] == best.best_model_score.item()


def test_a_second_fit_goes_on_and_a_new_trainer_starts_again(tmp_path):
    module = Module()
    trainer = fit(tmp_path, module, standard(), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    with no_warning_of_ours():
        trainer.fit(module, loader(4 * STEPS), held_out())
        assert_average(exported(tmp_path / "bema"), module.trajectory)
    with pytest.warns(UserWarning, match="another run"):
        fit(tmp_path, module, standard(), max_epochs=1)
    assert_average(exported(tmp_path / "bema"), module.trajectory[12:])


def test_the_pytorch_lightning_package(tmp_path):
    import pytorch_lightning

    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    first, resumed, kind = Older(), Older(seed=1), pytorch_lightning.Trainer
    trainer = fit(tmp_path, first, BEMACallback(2), kind=kind, max_epochs=1)
    path = trainer.checkpoint_callback.best_model_path
    fit(tmp_path, resumed, BEMACallback(2), kind=kind, ckpt_path=path)
    assert_power(resumed.validated[12], first.trajectory + resumed.trajectory[1:])
    assert_shipped(tmp_path, first.trajectory + resumed.trajectory[1:])
    assert verdict(tmp_path)["trials"]


def test_what_would_fail_at_the_end_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "bema").mkdir()
    (tmp_path / "bema" / "model.bin").write_bytes(b"\0mine")
    for folder, message in [
        (tmp_path, "no earlier export wrote"),
        ("memory://run", "local `output_dir`"),
    ]:
        module = Module()
        with pytest.raises(InputError, match=message):
            fit(tmp_path, module, BEMACallback(output_dir=folder))
        assert not module.trajectory


@pytest.mark.parametrize(
    "settings",
    [
        {"update_freq": "often"},
        {"evaluate": "best"},
        {"evaluate": "power", "method": "bema"},
        {"tune": "no"},
        {"mode": "max"},
        {"offload": "disk"},
    ],
)
def test_bad_arguments(settings):
    with pytest.raises(InputError, match=r"update_freq|weights to read|tune|mode|offload"):
        BEMACallback(**settings)
