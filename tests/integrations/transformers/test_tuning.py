"""What the callback ships at the end of a run, and the jobs that it must not break."""

import io
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from scale_bema import BEMACallback, BEMAConfig
from scale_bema.errors import CheckpointError, InputError
from tests import oracle
from tests.contract.suite import arrays, assert_close, assert_same
from tests.integrations.transformers.trainers import (
    Recorder,
    arguments,
    assert_model_has,
    assert_tuned,
    assert_untuned,
    callback,
    expected_for,
    loss_with,
    rows,
    tiny_model,
    trainer,
    tuning_in,
    weights_in,
)

pytestmark = pytest.mark.slow

HELD_OUT = rows(32, seed=2, length=48)
NOISY = {"max_steps": 24, "learning_rate": 0.3}
"""Steps so large that an average beats the last one."""
SAVING = {"save_strategy": "steps", "save_steps": 4}


def run(folder, eval_dataset=HELD_OUT, kind=Trainer, ours=None, given=None, **changes):
    record = Recorder()
    made = kind(
        tiny_model(),
        arguments(folder, **changes),
        train_dataset=rows(64, seed=1),
        eval_dataset=eval_dataset,
        callbacks=[ours or callback(), record],
        **given or {},
    )
    made.train()
    return made, record


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(HELD_OUT)

    def __getitem__(self, index):
        return HELD_OUT[index] | {"note": "unused"}


def table():
    return datasets.Dataset.from_list([row | {"note": "unused"} for row in HELD_OUT])


@pytest.mark.parametrize("dataset", [lambda: HELD_OUT, Rows, table], ids=["list", "torch", "table"])
def test_the_last_quarter_chooses_and_the_rest_checks(dataset, tmp_path, capsys):
    _, record = run(tmp_path, dataset(), **NOISY)
    tuning = assert_tuned(tmp_path, record)
    assert_close(weights_in(tmp_path / "bema"), record.average())
    assert not (tmp_path / "power").exists()
    assert tuning["examples"] == 8
    assert len(tuning["trials"]) <= 12
    assert {trial["weights"] for trial in tuning["trials"]} == {"live", "ema", "bema", "power"}
    for trial in tuning["trials"]:
        assert trial["loss"] == pytest.approx(loss_with(expected_for(trial, record), HELD_OUT[24:]))
    assert tuning["best"] == min(tuning["trials"], key=lambda trial: trial["loss"])
    weights = {"live": record.trajectory[-1], "bema": record.average()}
    weights["tuned"] = weights_in(tmp_path / "tuned")
    unseen = {name: loss_with(each, HELD_OUT[:24]) for name, each in weights.items()}
    assert tuning["unseen"] == pytest.approx(unseen)

    assert unseen["tuned"] < unseen["live"] < unseen["bema"]
    first, *_, warning, advice, gain = capsys.readouterr().out.splitlines()
    assert "adds 4 bytes" in first
    assert warning.startswith(f"Warning: {tmp_path / 'bema'} is worse")
    assert f"{unseen['bema']:.4f} against {unseen['live']:.4f}" in warning
    assert advice.startswith(f"Ship {tmp_path / 'tuned'}")
    assert gain.startswith("On the 24 held-out")
    assert gain.endswith(f"a gain of {unseen['live'] - unseen['tuned']:.4f}.")


def test_a_large_eval_dataset_costs_a_bounded_number_of_examples(tmp_path):
    read = []

    class Large(Rows):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            read.append(index)
            return HELD_OUT[index % 32]

    run(tmp_path, Large(), per_device_eval_batch_size=256)
    assert set(read) == {*range(1024), *range(10**6 - 256, 10**6)}
    assert len(read) <= 12 * 256 + 3 * 1024


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []
        for event in filter(lambda name: name.startswith("on_"), dir(CallbackHandler)):
            setattr(self, event, lambda *args, event=event, **kwargs: self.seen.append(event))


def test_tuning_leaves_no_trace_and_can_be_turned_off(tmp_path, capsys):
    def collate(batch):
        random.random(), np.random.rand(), torch.rand(1)
        return torch.utils.data.default_collate(batch)

    def observe(tune):
        ours, events, stopping = callback(tune=tune), Events(), EarlyStoppingCallback(9)
        settings = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
        made = trainer(tmp_path / str(tune), [ours, events, stopping], **settings)
        made.data_collator = collate
        metrics = made.train().metrics
        history = [
            {k: v for k, v in entry.items() if not k.endswith(("runtime", "per_second"))}
            for entry in made.state.log_history
        ]
        seen = [events.seen, history, [*metrics], made.state.best_metric, vars(made.control)]
        seen += [stopping.early_stopping_patience_counter, made.model.training]
        seen += [random.random(), np.random.rand(), torch.rand(1).item()]
        elements = sum(p.numel() for p in made.model.parameters())
        return seen, arrays(dict(made.model.named_parameters())), ours.bema.state_bytes / elements

    plain, plain_weights, plain_bytes = observe(False)
    assert "BEMA" not in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "False").iterdir()] == ["bema"]
    tuned, tuned_weights, tuned_bytes = observe(True)
    assert tuning_in(tmp_path / "True")["trials"]
    assert tuned == plain
    assert_same(tuned_weights, plain_weights)
    assert_same(weights_in(tmp_path / "True" / "bema"), weights_in(tmp_path / "False" / "bema"))
    assert (plain_bytes, tuned_bytes) == (8, 12)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("eval_strategy", ["no", "steps"])
def test_a_loader_with_persistent_workers_is_neither_used_nor_replaced(eval_strategy, tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    made, record = run(tmp_path, eval_strategy=eval_strategy, eval_steps=6, **workers)
    live = record.trajectory[-1]
    assert tuning_in(tmp_path)["trials"][0]["loss"] == pytest.approx(loss_with(live, HELD_OUT[24:]))
    assert made.evaluate()["eval_loss"] == pytest.approx(loss_with(live, HELD_OUT))


def test_a_slice_smaller_than_a_batch_is_not_dropped(tmp_path, capsys):
    _, record = run(tmp_path, HELD_OUT[:2], dataloader_drop_last=True)
    assert assert_tuned(tmp_path, record)["examples"] == 1
    assert "too few examples to tell" in capsys.readouterr().out.splitlines()[-1]


def confidence(prediction):
    return {"confidence": prediction.predictions.max(-1).mean()}


@pytest.mark.parametrize("name", ["confidence", "eval_confidence", "eval_bema_confidence"])
@pytest.mark.parametrize("maximize", [True, False])
def test_it_tunes_by_the_metric_for_the_best_model(name, maximize, tmp_path):
    settings = {"metric_for_best_model": name, "greater_is_better": maximize}
    made, record = run(tmp_path, given={"compute_metrics": confidence}, **settings)
    tuning = assert_tuned(tmp_path, record)
    scores = [trial["loss"] for trial in tuning["trials"]]
    assert (tuning["metric"], tuning["maximize"]) == ("confidence", maximize)
    assert tuning["best"]["loss"] == (max if maximize else min)(scores)
    assert scores[0] == made.evaluate(HELD_OUT[24:])["eval_confidence"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, HELD_OUT[12:16] + HELD_OUT[28:]),
        ("a_loss", HELD_OUT[12:16]),
        ("eval_bema_a_b_loss", HELD_OUT[28:]),
    ],
)
def test_several_eval_datasets(name, expected, tmp_path):
    held_out = {"a": HELD_OUT[:16], "a_b": HELD_OUT[16:]}
    made, record = run(tmp_path, held_out, metric_for_best_model=name)
    tuning = assert_tuned(tmp_path, record)
    assert tuning["examples"] == len(expected)
    assert tuning["trials"][0]["loss"] == pytest.approx(loss_with(record.trajectory[-1], expected))
    assert made.eval_dataset is held_out


def whole_set_only(prediction):
    return {"accuracy": (prediction.predictions[:, 0].argmax(-1) == np.zeros(32)).mean()}


def test_tuning_by_loss_does_not_call_compute_metrics(tmp_path):
    made, record = run(tmp_path, given={"compute_metrics": whole_set_only})
    assert_tuned(tmp_path, record)
    assert "eval_accuracy" in made.evaluate()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(HELD_OUT)


class Endless(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return HELD_OUT[0]


class OwnLoader(Trainer):
    def get_eval_dataloader(self, eval_dataset=None):
        return super().get_eval_dataloader(HELD_OUT)


BY_ACCURACY = {"metric_for_best_model": "accuracy"}
UNTUNABLE = {
    "has no eval_dataset": {"eval_dataset": None},
    "is a stream": {"eval_dataset": Stream()},
    "has no length": {"eval_dataset": Endless()},
    "['b'] is a stream": {"eval_dataset": {"a": HELD_OUT, "b": Stream()}},
    "has 1 example(s)": {"eval_dataset": HELD_OUT[:1]},
    "has 0 example(s)": {"eval_dataset": []},
    "raised IndexError": {"eval_dataset": [{"input_ids": [999], "labels": [1]}, *HELD_OUT[:1]]},
    "reports no eval_loss": {"eval_dataset": [{"input_ids": [1, 2]}] * 4},
    "no weights have a finite": {"eval_dataset": [{"input_ids": [1, 2], "labels": [-100] * 2}] * 4},
    "reports no eval_accuracy": BY_ACCURACY,
    "raised ValueError": {"given": {"compute_metrics": whole_set_only}, **BY_ACCURACY},
    "evaluates other examples": {"kind": OwnLoader},
}


@pytest.mark.parametrize("why", UNTUNABLE)
def test_where_it_cannot_tune_it_says_why_and_writes_the_power_average(why, tmp_path, capsys):
    made, record = run(tmp_path, **UNTUNABLE[why])
    assert_untuned(tmp_path, record)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bema", "power"]
    assert_same(arrays(dict(made.model.named_parameters())), record.trajectory[-1])
    skipped, unchecked, advice = capsys.readouterr().out.splitlines()[-3:]
    assert skipped.startswith("Tuning was skipped: ")
    assert why in skipped
    assert f"{tmp_path / 'bema'} was not checked" in unchecked
    assert advice.startswith(f"Ship {tmp_path / 'power'}")


def test_without_tuning_the_runs_own_last_evaluation_checks_bema(tmp_path, capsys):
    _, record = run(tmp_path, Stream(), eval_strategy="steps", eval_steps=24, **NOISY)
    (metrics,), printed = record.evaluations, capsys.readouterr().out
    assert f"{metrics['eval_bema_loss']:.4f} against {metrics['eval_loss']:.4f}" in printed
    assert "not checked" not in printed


@pytest.mark.parametrize("name", ["tuned", "tuned/notes.txt", "tuning.json"])
def test_the_users_own_files_stay(name, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    _, record = run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"
    assert_untuned(tmp_path, record)
    assert f"Tuning was skipped: {tmp_path / name.split('/')[0]}" in capsys.readouterr().out


def test_a_tuned_folder_that_cannot_be_read_is_left_alone(tmp_path, capsys, monkeypatch):
    def list_folder(path, listing=Path.iterdir):
        if path.name == "tuned":
            raise PermissionError("Permission denied")
        return listing(path)

    (tmp_path / "tuned").mkdir()
    monkeypatch.setattr(Path, "iterdir", list_folder)  # file modes do not bind root
    _, record = run(tmp_path)
    assert_untuned(tmp_path, record)
    assert "Permission denied" in capsys.readouterr().out


def test_a_disk_that_fills_after_bema_does_not_end_the_run(tmp_path, capsys):
    class Tokenizer:
        def save_pretrained(self, folder):
            if (tmp_path / "bema").exists():
                raise OSError("No space left on device")

    _, record = run(tmp_path, given={"processing_class": Tokenizer()})
    assert_close(weights_in(tmp_path / "bema"), record.average())
    assert not (tmp_path / "tuned").exists()
    assert "No space left" in capsys.readouterr().out.splitlines()[-1]


def test_the_advice_comes_after_the_progress_bar_on_any_console(tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    for stream in ("sys.stdout", "sys.stderr"):
        monkeypatch.setattr(stream, console)
    run(tmp_path / "θ", disable_tqdm=False, **NOISY)
    printed = console.buffer.getvalue().decode()
    assert "24/24" in printed
    assert printed.splitlines()[-2].startswith(f"Ship {tmp_path}/\\u03b8/tuned")


def test_a_second_train_call_replaces_the_tuned_weights_or_says_they_are_old(tmp_path, capsys):
    made, record = run(tmp_path)
    made.args.max_steps = 8
    made.train()
    assert assert_tuned(tmp_path, record)["step"] == 8
    made.eval_dataset = None
    made.train()
    assert f"{tmp_path / 'tuned'} is left from an earlier run" in capsys.readouterr().out


def test_after_going_back_to_the_best_model_it_tunes_at_that_step(tmp_path, capsys):
    record = Recorder()
    settings = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    callbacks = [callback(bias_power=0), EarlyStoppingCallback(2), record]
    made = trainer(
        tmp_path, callbacks, None, HELD_OUT, **settings | SAVING | NOISY | {"max_steps": 99}
    )
    made.train()
    best = made.state.best_global_step
    assert best + 8 == made.state.global_step
    tuning = assert_tuned(tmp_path, record, best, bias_power=0)
    assert_model_has(made.model, record.trajectory[best])
    assert tuning["step"] == best
    held = loss_with(record.trajectory[best], HELD_OUT[:24])
    assert tuning["unseen"]["live"] == pytest.approx(held)
    printed, last = capsys.readouterr().out, record.evaluations[-1]
    assert f"those of {made.state.best_model_checkpoint}." in printed
    assert f"{last['eval_bema_loss']:.4f} against {last['eval_loss']:.4f}" in printed


def test_a_best_checkpoint_without_averages_is_not_tuned(tmp_path, capsys):
    settings = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    settings |= SAVING | {"greater_is_better": True}
    trainer(tmp_path, [], max_steps=4, **settings).train()
    with pytest.warns(UserWarning, match="has no BEMA state"):
        trainer(tmp_path, [callback()], max_steps=8, **settings).train(True)
    assert "checkpoint-4 has no averages" in capsys.readouterr().out
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize(("before", "after"), [(True, True), (False, True), (True, False)])
def test_tuning_may_be_switched_at_a_resume(before, after, tmp_path):
    first, second = Recorder(), Recorder()
    trainer(tmp_path / "a", [callback(tune=before), first], max_steps=4, **SAVING).train()
    resumed = trainer(tmp_path, [callback(tune=after, gamma=17), second], max_steps=12)
    resumed.eval_dataset = None
    resumed.train(str(tmp_path / "a" / "checkpoint-4"))
    first.trajectory += second.trajectory[1:]
    assert_close(weights_in(tmp_path / "bema"), first.average())
    assert (tmp_path / "power").exists() == after
    if after:
        expected = oracle.power(first.trajectory[1 if before else 4 :], 17)
        assert_close(weights_in(tmp_path / "power"), expected)


class ScheduleFree(torch.optim.AdamW):
    """Keeps other weights in the model while it is evaluated, by schedulefree's protocol."""

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, 2)

    def _switch(self, mode, factor):
        for group in self.param_groups:
            if group.get("train_mode", True) != mode:
                for parameter in group["params"]:
                    parameter.data *= factor
            group["train_mode"] = mode


def test_a_schedule_free_optimizer_is_left_in_its_mode(tmp_path):
    made, record = run(tmp_path, given={"optimizer_cls_and_kwargs": (ScheduleFree, {})})
    assert_same(arrays(dict(made.model.named_parameters())), record.trajectory[-1])
    record.trajectory[-1] = {name: 2 * values for name, values in record.trajectory[-1].items()}
    live = loss_with(record.trajectory[-1], HELD_OUT[:24])
    assert tuning_in(tmp_path)["unseen"]["live"] == pytest.approx(live)


def test_auto_suits_the_run_and_stays_at_a_resume(tmp_path):
    ours, first, second = callback(update_freq="auto"), Recorder(), Recorder()
    trainer(tmp_path, [ours, first], max_steps=-1, num_train_epochs=0.5, **SAVING).train()
    assert ours.config.update_freq == 3  # a quarter of the 15 steps that follow update_after
    ours = callback(update_freq="auto")
    longer = trainer(tmp_path, [ours, second], max_steps=24)
    longer.train(resume_from_checkpoint=True)
    first.trajectory += second.trajectory[1:]
    assert_close(weights_in(tmp_path / "bema"), first.average(update_freq=3))
    longer.train()
    assert ours.config == ours.bema.config == BEMAConfig(5, lag=3, update_after=1)


def test_auto_counts_only_the_steps_after_a_checkpoint_without_state(tmp_path):
    trainer(tmp_path, [], max_steps=8, **SAVING).train()
    ours = callback(update_freq="auto")
    with pytest.warns(UserWarning, match="starts again"):
        trainer(tmp_path, [ours], max_steps=16).train(resume_from_checkpoint=True)
    assert ours.config.update_freq == 2


@pytest.mark.parametrize("offload", [None, "theta0", "all"])
def test_extra_averages_are_tuned_and_saved(offload, tmp_path):
    extra = {"wide": BEMAConfig(method="power", gamma=1, update_after=1)}
    _, record = run(tmp_path, ours=callback(extra=extra, offload=offload, gamma=5), **SAVING)
    trials = tuning_in(tmp_path)["trials"]
    assert {trial["average"] for trial in trials} == {None, "wide"}
    for trial in trials:
        weights = expected_for(trial, record, gamma=1 if trial["average"] else 5)
        assert trial["loss"] == pytest.approx(loss_with(weights, HELD_OUT[24:]))
    with pytest.raises(CheckpointError, match=r"extra was \['wide'\]"):
        trainer(tmp_path, [callback()]).train(resume_from_checkpoint=True)


def test_the_defaults_tune_a_run_that_is_too_short_for_bema(tmp_path):
    with pytest.warns(UserWarning, match="update_freq=400"):
        _, record = run(tmp_path, ours=BEMACallback(), **NOISY)
    tuning = assert_tuned(tmp_path, record, update_freq=400, update_after=0)
    assert tuning["best"]["weights"] == "power"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update_freq": "fast"}, 'steps or "auto"'),
        ({"tune": "false"}, "True or False"),
        ({"gamma": -1}, "gamma"),
        ({"offload": "disk"}, "offload"),
        ({"extra": {"slow": {"update_freq": 50}}}, "BEMAConfig"),
        ({"extra": {"slow": BEMAConfig(update_after=5)}}, "update_after"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(InputError, match=message):
        BEMACallback(**settings)
