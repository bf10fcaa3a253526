"""The callback under a real Trainer in one process."""

import inspect
import os

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer

from scale_bema import BEMACallback
from scale_bema.errors import InputError, UnsupportedError, UsageError
from tests import oracle
from tests.contract.suite import SCHEDULES, arrays, assert_close, assert_same
from tests.integrations.transformers.trainers import (
    Recorder,
    arguments,
    assert_model_has,
    assert_tuned,
    assert_untuned,
    callback,
    loss_with,
    names_in,
    record_in,
    rows,
    standard,
    tiny_model,
    trainer,
    weights_in,
)

FIRST_IS_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_strategy": "steps",
    "save_steps": 4,
    "load_best_model_at_end": True,
    "greater_is_better": True,  # of a loss that falls
}


@pytest.mark.slow
def test_arguments_are_those_of_trl():
    from trl.experimental.bema_for_ref_model import BEMACallback as Theirs

    def positional(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(BEMACallback) == positional(Theirs)


@pytest.mark.slow
@pytest.mark.parametrize("values", [(2,), (3, 0.3, 0.7, 4, 3, 0.5, 0.55, "cpu")])
@pytest.mark.parametrize("settings", [{}, FIRST_IS_BEST], ids=["last", "best"])
def test_equals_trl_on_an_update_step(values, settings, tmp_path):
    import trl

    callbacks = BEMACallback(*values, method="bema", tune=False), trl.BEMACallback(*values)
    for name, each in zip(("ours", "theirs"), callbacks, strict=True):
        made = trainer(tmp_path / name, [each], gradient_accumulation_steps=2, **settings)
        made.train()
        assert made.state.best_global_step == (4 if settings else None)
    ours, theirs = (weights_in(tmp_path / name / "bema") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    assert_close(ours, theirs)
    assert max(np.abs(ours[name] - theirs[name]).max() for name in ours) < 1e-6


def test_a_last_step_between_updates_counts(tmp_path):
    record = Recorder()
    trainer(tmp_path, [standard(), record]).train()  # updates at steps 3 and 5 of 6
    assert_model_has(AutoModelForCausalLM.from_pretrained(tmp_path / "bema"), record.average())


def test_another_method_with_a_constant_decay(tmp_path):
    record, settings = Recorder(), {"method": "dema", "decay": 0.6}
    with pytest.raises(ValueError, match="decay replaces the schedule that ema_power"):
        BEMACallback(400, 0.5, **settings)
    trainer(tmp_path, [standard(**settings), record]).train()
    expected = record.average(**settings)
    assert_model_has(AutoModelForCausalLM.from_pretrained(tmp_path / "bema"), expected)


def test_bf16_is_averaged_in_fp32_and_exported_as_it_came(tmp_path):
    record, ours = Recorder(), standard(update_freq=1)
    trainer(tmp_path, [ours, record], tiny_model(torch.bfloat16), max_steps=12).train()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "bema")
    assert loaded.dtype == torch.bfloat16
    assert loaded.generation_config.temperature == 0.3
    assert_model_has(loaded, record.average(update_freq=1), torch.bfloat16)


def test_a_run_too_short_for_standard_bema_gives_live_weights(tmp_path):
    record, ours = Recorder(), BEMACallback(method="bema", tune=False)
    with pytest.warns(UserWarning, match="update_freq=400"):
        trainer(tmp_path, [ours, record], max_steps=2).train()
    assert_same(weights_in(tmp_path / "bema"), record.trajectory[-1])


def test_evaluation_reports_both_and_leaves_training_alone(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 3}
    record, without = Recorder(), Recorder()
    trainer(tmp_path, [without], tiny_model(attention_dropout=0.3), **settings).train()
    ours = trainer(tmp_path, [record, callback()], tiny_model(attention_dropout=0.3), **settings)
    ours.train()
    assert_same(record.trajectory[-1], without.trajectory[-1])
    logged = [entry for entry in ours.state.log_history if "eval_loss" in entry]
    for step, seen, plain, entry in zip(
        (3, 6), record.evaluations, without.evaluations, logged, strict=True
    ):
        expected = pytest.approx(loss_with(record.power(step), ours.eval_dataset))
        assert seen["eval_bema_loss"] == entry["eval_bema_loss"] == expected
        assert seen["eval_loss"] == entry["eval_loss"] == plain["eval_loss"] != expected

    assert_tuned(tmp_path, record)  # later evaluations are of what was shipped
    held_out = {"a": rows(4, seed=3), "b": rows(4, seed=4)}
    metrics = ours.evaluate(held_out, metric_key_prefix="test")
    for name, dataset in held_out.items():
        expected = pytest.approx(loss_with(weights_in(tmp_path / "bema"), dataset))
        assert metrics[f"test_bema_{name}_loss"] == expected


def test_an_evaluation_takes_two_passes_and_shows_the_progress_of_both(tmp_path, capsys):
    ours = trainer(tmp_path, [callback(tune=False)], max_steps=3, disable_tqdm=False)
    ours.train()
    capsys.readouterr()
    passes = []
    ours.model.register_forward_hook(lambda *_: passes.append(1))
    ours.evaluate()
    assert len(passes) == capsys.readouterr().err.count(" 0/1 ") == 2


def test_the_second_pass_can_be_turned_off(tmp_path):
    ours = trainer(tmp_path, [callback(evaluate=False)], max_steps=3)
    ours.train()
    assert not [key for key in ours.evaluate() if "bema" in key]


@pytest.mark.parametrize("method", ["auto", "bema"])
def test_only_trls_mode_ships_the_last_step_and_not_the_best(method, tmp_path):
    record = Recorder()
    callbacks = [EarlyStoppingCallback(1), callback(method=method, tune=False), record]
    settings = {"max_steps": 20, "save_total_limit": 1, "metric_for_best_model": "bema_loss"}
    ours = trainer(tmp_path, callbacks, **FIRST_IS_BEST | settings)
    ours.train()
    assert (ours.state.best_global_step, ours.state.global_step) == (4, 8)
    expected = record.average(8) if method == "bema" else record.power(4)
    assert_close(weights_in(tmp_path / "bema"), expected)
    assert names_in(tmp_path) == ["bema", "checkpoint-4"]
    assert_model_has(ours.model, record.trajectory[4])
    assert ours.evaluate()["eval_bema_loss"] == ours.state.best_metric


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 3), nn.BatchNorm1d(3)

    def forward(self, input_ids, labels):
        return {"loss": (self.norm(self.linear(input_ids.float())) - labels[:, :3]).square().mean()}


def test_batch_norm_statistics_are_averaged(tmp_path):
    model, record = Normed(), Recorder()
    trainer(tmp_path, [BEMACallback(gamma=1, tune=False), record], model).train()
    live, found = arrays(dict(model.named_buffers())), weights_in(tmp_path / "bema")
    assert (found["norm.running_var"] != live["norm.running_var"]).all()
    expected = oracle.power(record.trajectory, 1) | {"norm.num_batches_tracked": 6}
    assert_close(found, expected)


def test_each_train_call_has_its_own_average(tmp_path):
    record, ours = Recorder(), standard()
    first = trainer(tmp_path, [ours, record], max_steps=4)
    first.train()
    size = ours.bema.state_bytes
    first.train()
    assert (ours.bema.step, ours.bema.state_bytes) == (4, size)
    assert_close(weights_in(tmp_path / "bema"), record.average())

    trainer(tmp_path / "next", [standard(), record], first.model).train()
    assert_close(weights_in(tmp_path / "next" / "bema"), record.average())
    assert "eval_bema_loss" not in first.evaluate()


def test_a_removed_callback_stops_acting(tmp_path):
    ours = trainer(tmp_path, [callback()], max_steps=3, save_strategy="steps")
    ours.train()
    ours.remove_callback(BEMACallback)
    ours.args.max_steps = 4
    ours.train()
    assert not (tmp_path / "checkpoint-4" / "bema_state").exists()
    assert "eval_bema_loss" not in ours.evaluate()


def test_two_callbacks_are_refused_before_the_first_step(tmp_path):
    ours = trainer(tmp_path, [callback(), callback(update_freq=3)])
    with pytest.raises(UsageError, match="two BEMACallbacks"):
        ours.train()
    assert ours.state.global_step == 0


@pytest.mark.slow
def test_so_is_trls_callback_beside_ours(tmp_path):
    import trl

    with pytest.raises(UsageError, match="two BEMACallbacks"):
        trainer(tmp_path, [callback(), trl.BEMACallback()]).train()


@pytest.mark.parametrize(
    "change",
    [
        lambda ours: setattr(ours, "model", tiny_model(seed=3)),
        lambda ours: ours.model.resize_token_embeddings(260, mean_resizing=False),
    ],
    ids=["exchanged", "resized"],
)
def test_a_model_changed_after_training_is_evaluated_as_it_is(change, tmp_path):
    ours = trainer(tmp_path, [callback()], max_steps=3)
    ours.train()
    change(ours)
    metrics = ours.evaluate()
    assert "eval_bema_loss" not in metrics
    assert metrics["eval_loss"] == Trainer.evaluate(ours)["eval_loss"]


class Serving(Trainer):
    """Sends its weights away once a step, by the rule that TRL's GRPOTrainer has for vLLM."""

    use_vllm, _last_loaded_step = True, -1

    def compute_loss(self, model, *args, **kwargs):
        if self.state.global_step != self._last_loaded_step:
            self.served = model.model.norm.weight.detach().clone()
            self._last_loaded_step = self.state.global_step
        assert torch.equal(self.served, model.model.norm.weight)
        return super().compute_loss(model, *args, **kwargs)


def test_a_generation_server_is_never_left_with_the_other_weights(tmp_path):
    settings = arguments(tmp_path, eval_strategy="steps", eval_steps=3)
    data = {"train_dataset": rows(16, seed=1), "eval_dataset": rows(2, seed=2)}
    ours = Serving(tiny_model(), settings, callbacks=[standard()], **data)
    ours.train()
    metrics = ours.evaluate()
    assert metrics["eval_bema_loss"] != metrics["eval_loss"]


def test_a_folder_from_elsewhere_is_moved_aside(tmp_path):
    tiny_model(seed=5).save_pretrained(tmp_path / "bema")
    earlier, record = weights_in(tmp_path / "bema"), Recorder()
    with pytest.warns(UserWarning, match=r"bema\.old1"):
        trainer(tmp_path, [standard(), record]).train()
    assert_same(weights_in(tmp_path / "bema.old1"), earlier)
    assert_close(weights_in(tmp_path / "bema"), record.average())


@pytest.mark.slow
def test_a_compiled_model(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # where these settings are passed on
    record, settings = Recorder(), {"torch_compile": True, "torch_compile_backend": "eager"}
    ours = trainer(tmp_path, [standard(), record], Normed(), **settings)
    ours.train()
    assert ours.model_wrapped._orig_mod is ours.model
    assert_close(weights_in(tmp_path / "bema"), record.average())


def test_evaluation_that_casts_the_model_after_training(tmp_path):
    record = Recorder()
    ours = trainer(tmp_path, [standard(), record], bf16_full_eval=True)
    ours.train()
    metrics = ours.evaluate()
    expected = loss_with(record.average(), ours.eval_dataset)
    assert abs(metrics["eval_bema_loss"] - expected) < abs(metrics["eval_loss"] - expected) / 5
    assert_model_has(ours.model, record.trajectory[-1], torch.bfloat16)


def test_a_model_from_model_init(tmp_path):
    record = Recorder()
    Trainer(
        model_init=lambda: tiny_model(),
        args=arguments(tmp_path),
        train_dataset=rows(16, seed=1),
        callbacks=[callback(), record],
    ).train()
    assert_untuned(tmp_path, record)
    assert SCHEDULES.items() <= record_in(tmp_path)["bema"].items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update_freq": 0}, "update_freq"),
        ({"device": "disk"}, "device"),
        ({"device": "meta"}, "cannot be kept on device"),
        ({"ref_model_update_freq": 0}, "ref_model_update_freq"),
        ({"ref_model_update_after": 1.5}, "ref_model_update_after"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(InputError, match=message):
        BEMACallback(**settings)


def test_use_outside_a_trainer_is_explained():
    with pytest.raises(UnsupportedError, match=r"scale_bema\.attach"):
        callback().on_train_begin(None, object(), None)
    with pytest.raises(UsageError, match="until `train"):
        callback().bema.export("nowhere")
