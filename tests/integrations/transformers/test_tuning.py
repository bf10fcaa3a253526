"""What the callback ships at the end of a run, and the jobs that it must not break."""

import io
import random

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
    GAMMA,
    Recorder,
    arguments,
    assert_losses_are_right,
    assert_model_has,
    assert_tuned,
    assert_untuned,
    callback,
    loss_with,
    names_in,
    record_in,
    rows,
    split,
    tiny_model,
    trainer,
    weights_in,
)

pytestmark = pytest.mark.slow

HELD_OUT = rows(32, seed=2, length=48)
SELECTION, TEST = split(HELD_OUT)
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


def live_trial(folder):
    return dict(record_in(folder)["verdict"]["trials"])["the live weights"]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(HELD_OUT)

    def __getitem__(self, index):
        return HELD_OUT[index] | {"note": "unused"}


def table():
    return datasets.Dataset.from_list([row | {"note": "unused"} for row in HELD_OUT])


@pytest.mark.parametrize("dataset", [lambda: HELD_OUT, Rows, table], ids=["list", "torch", "table"])
def test_a_quarter_fits_the_mix_and_the_rest_tests_it(dataset, tmp_path, capsys):
    # At NOISY's rate training is chaotic, and the winner depends on the CPU's rounding.
    made, record = run(tmp_path, dataset(), max_steps=24, learning_rate=0.05)
    verdict = assert_losses_are_right(tmp_path, record, HELD_OUT)
    assert names_in(tmp_path) == ["bema"]
    assert_same(arrays(dict(made.model.named_parameters())), record.trajectory[-1])
    test = verdict["test"]
    assert (verdict["selection_examples"], test["examples"]) == (8, 24)
    assert len(verdict["trials"]) <= 16
    assert test["gain"] == test["live"] - test["score"] > 0
    ship, content, gain = capsys.readouterr().out.splitlines()[-3:]
    assert ship == f"Ship {tmp_path / 'bema'}"
    assert content.startswith("It holds the mix ")
    assert gain.startswith("On 24 held-out")
    assert f"a gain of {test['gain']:.4f} ± {test['standard_error']:.4f}" in gain


class Level(torch.nn.Module):
    """Predicts one number for all examples, under a squared error."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": (self.level - labels).square().mean(), "logits": self.level + 0 * labels}


def run_level(folder, held_out, compute_metrics=None, **changes):
    """The level climbs from 0 to about 0.6. Returns that of `bema/`, and the live one."""
    made = Trainer(
        Level(),
        arguments(folder, learning_rate=0.1, **changes),
        train_dataset=[{"labels": 9.0}] * 16,
        eval_dataset=[{"labels": float(value)} for value in held_out],
        compute_metrics=compute_metrics,
        callbacks=[callback()],
    )
    made.train()
    return weights_in(folder / "bema")["level"].item(), made.model.level.item()


def test_a_sorted_eval_dataset_is_fitted_as_a_whole(tmp_path):
    held_out = np.linspace(0, 0.8, 200)  # its last quarter would ask for more than the live level
    shipped, live = run_level(tmp_path, held_out)
    assert live > 0.55
    assert shipped == pytest.approx(held_out.mean(), abs=0.02)


def accuracy(level, labels):
    """Flat in places, with steps between them."""
    return np.mean(np.abs(level - labels) < 0.1)


def worst_case(level, labels):
    """Neither a mean over examples, nor near the mean of its values on groups."""
    return -np.max(np.abs(level - labels))


def undefined_on_few(level, labels):
    if len(labels) < 10:
        raise ValueError("Only one class is present.")
    return accuracy(level, labels)


@pytest.mark.parametrize("metric", [accuracy, worst_case, undefined_on_few])
def test_a_metric_that_is_rough_or_no_mean(metric, tmp_path, capsys):
    held_out = np.random.default_rng(0).normal(0.35, 0.08, 100).astype(np.float32)
    shipped, live = run_level(
        tmp_path,
        held_out,
        lambda given: {"score": metric(given.predictions, given.label_ids)},
        metric_for_best_model="score",
    )
    verdict, (selection, labels) = record_in(tmp_path)["verdict"], map(np.array, split(held_out))
    test, trials = verdict["test"], dict(verdict["trials"])
    assert metric(shipped, selection) == max(trials.values()) > trials["the power average"]
    assert test["score"] == pytest.approx(metric(shipped, labels))
    assert test["live"] == pytest.approx(metric(live, labels))
    assert test["gain"] > 0.1
    assert (test["standard_error"] is None) == (metric is undefined_on_few)
    assert "a gain of" in capsys.readouterr().out.splitlines()[-1]


def test_an_example_without_labels_does_not_decide(tmp_path):
    """Alone in its group of the test split, it gives all weights a loss of NaN."""
    held_out, first = HELD_OUT[:16], split(range(16))[1][0]
    held_out[first] = held_out[first] | {"labels": torch.full((48,), -100)}
    _, record = run(tmp_path, held_out, **NOISY)
    assert assert_tuned(tmp_path, record)["test"]["gain"] > 0


def test_a_large_eval_dataset_costs_a_bounded_number_of_examples(tmp_path):
    read = []

    class Large(Rows):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            read.append(index)
            return HELD_OUT[index % 32]

    run(tmp_path, Large(), per_device_eval_batch_size=256)
    assert len(set(read)) == 256 + 1024
    assert len(read) <= 16 * 256 + 3 * 1024
    assert {index // 10**4 for index in read[:256]} == set(range(100))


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
    assert "Nothing was tuned: the callback has tune=False." in capsys.readouterr().out
    assert names_in(tmp_path / "False") == ["bema"]
    assert record_in(tmp_path / "False")["weights"] == "power"
    tuned, tuned_weights, tuned_bytes = observe(True)
    assert record_in(tmp_path / "True")["verdict"]["trials"]
    assert tuned == plain
    assert_same(tuned_weights, plain_weights)
    assert plain_bytes == tuned_bytes == 12


@pytest.mark.parametrize(("method", "size"), [("bema", 8), ("power", 4)])
def test_another_method_is_tuned_with_the_state_that_it_has(method, size, tmp_path):
    ours = callback(method=method)
    made, record = run(tmp_path, ours=ours, **NOISY)
    assert assert_tuned(tmp_path, record)["test"]["gain"] > 0
    assert ours.bema.state_bytes == size * made.model.num_parameters()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("eval_strategy", ["no", "steps"])
def test_a_loader_with_persistent_workers_is_neither_used_nor_replaced(eval_strategy, tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    made, record = run(tmp_path, eval_strategy=eval_strategy, eval_steps=6, **workers)
    live = record.trajectory[-1]
    assert live_trial(tmp_path) == pytest.approx(loss_with(live, SELECTION))
    assert made.evaluate()["eval_loss"] == pytest.approx(loss_with(live, HELD_OUT))


@pytest.mark.parametrize("examples", [1, 2])
def test_a_split_smaller_than_a_batch_is_not_dropped(examples, tmp_path, capsys):
    run(tmp_path, HELD_OUT[:examples], dataloader_drop_last=True, **NOISY)
    verdict = record_in(tmp_path)["verdict"]
    assert (verdict["selection_examples"], verdict["test"]["examples"]) == (examples - 1, 1)
    assert "too little data" in capsys.readouterr().out.splitlines()[-1]


def confidence(prediction):
    return {"confidence": prediction.predictions.max(-1).mean()}


@pytest.mark.parametrize("name", ["confidence", "eval_confidence", "eval_bema_confidence"])
@pytest.mark.parametrize("maximize", [True, False])
def test_it_tunes_by_the_metric_for_the_best_model(name, maximize, tmp_path):
    settings = {"metric_for_best_model": name, "greater_is_better": maximize}
    made, record = run(tmp_path, given={"compute_metrics": confidence}, **settings)
    verdict = assert_tuned(tmp_path, record)
    assert (verdict["metric"], verdict["maximize"]) == ("confidence", maximize)
    metrics, best = made.evaluate(SELECTION), max if maximize else min
    assert metrics["eval_bema_confidence"] == best(score for _, score in verdict["trials"])
    assert metrics["eval_confidence"] == live_trial(tmp_path)


@pytest.mark.parametrize(
    ("name", "covered"),
    [(None, HELD_OUT), ("a_loss", HELD_OUT[:12]), ("eval_bema_a_b_loss", HELD_OUT[12:])],
)
def test_several_eval_datasets(name, covered, tmp_path):
    held_out = {"a": HELD_OUT[:12], "a_b": HELD_OUT[12:]}
    made, record = run(tmp_path, held_out, metric_for_best_model=name, **NOISY)
    verdict = assert_losses_are_right(tmp_path, record, covered)
    assert verdict["selection_examples"] == len(covered) // 4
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
    "is empty": {"eval_dataset": []},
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
    reason = assert_untuned(tmp_path, record)
    assert why in reason
    assert names_in(tmp_path) == ["bema"]
    assert_same(arrays(dict(made.model.named_parameters())), record.trajectory[-1])
    assert capsys.readouterr().out.splitlines()[-3:] == [
        f"Ship {tmp_path / 'bema'}",
        "It holds the power average at step 6.",
        f"Nothing was tuned: {reason}.",
    ]


def test_the_users_own_files_stay(tmp_path):
    (tmp_path / "tuned").mkdir()
    mine = [tmp_path / "tuned" / "notes.txt", tmp_path / "tuning.json"]
    for path in mine:
        path.write_text("mine")
    _, record = run(tmp_path)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert_tuned(tmp_path, record)


def test_a_failed_write_raises_and_names_nothing_to_ship(tmp_path, capsys):
    class Tokenizer:
        def save_pretrained(self, folder):
            if ours._run and ours.bema.step:
                raise OSError("No space left on device")

    ours = callback()
    with pytest.raises(CheckpointError, match="No space left"):
        run(tmp_path, ours=ours, given={"processing_class": Tokenizer()})
    assert names_in(tmp_path) == []
    assert "Ship" not in capsys.readouterr().out


def test_the_verdict_comes_after_the_progress_bar_on_any_console(tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    for stream in ("sys.stdout", "sys.stderr"):
        monkeypatch.setattr(stream, console)
    run(tmp_path / "θ", disable_tqdm=False, **NOISY)
    printed = console.buffer.getvalue().decode()
    assert "24/24" in printed
    assert printed.splitlines()[-3] == f"Ship {tmp_path}/\\u03b8/bema"


def test_a_second_train_call_is_another_run(tmp_path):
    made, record = run(tmp_path)
    first, made.eval_dataset = weights_in(tmp_path / "bema"), None
    with pytest.warns(UserWarning, match="another run"):
        made.train()
    assert_untuned(tmp_path, record)
    assert_same(weights_in(tmp_path / "bema.old1"), first)


@pytest.mark.parametrize("method", ["auto", "bema"])
def test_after_going_back_to_the_best_model_it_tunes_at_that_step(method, tmp_path, capsys):
    record = Recorder()
    settings = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    callbacks = [callback(method=method), EarlyStoppingCallback(2), record]
    made = trainer(
        tmp_path, callbacks, None, HELD_OUT, **settings | SAVING | NOISY | {"max_steps": 99}
    )
    made.train()
    best = made.state.best_global_step
    assert best + 8 == made.state.global_step
    verdict = assert_tuned(tmp_path, record, best)
    assert_model_has(made.model, record.trajectory[best])
    assert verdict["test"]["live"] == pytest.approx(loss_with(record.trajectory[best], TEST))
    assert capsys.readouterr().out.splitlines()[-2].endswith(f"at step {best}.")
    assert [name for name in names_in(tmp_path) if "checkpoint" not in name] == ["bema"]


def test_a_best_checkpoint_without_averages_leaves_the_last_step_to_tune(tmp_path, capsys):
    settings = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    settings |= SAVING | {"greater_is_better": True}
    trainer(tmp_path, [], max_steps=4, **settings).train()
    record = Recorder()
    with pytest.warns(UserWarning, match="has no BEMA state"):
        trainer(tmp_path, [callback(), record], max_steps=8, **settings).train(True)
    record.trajectory[:0] = [record.trajectory[0]] * 4
    assert_tuned(tmp_path, record, 8, update_after=4)
    assert capsys.readouterr().out.count("Ship ") == 1


@pytest.mark.parametrize(
    ("before", "after"), [("auto", "auto"), ("bema", "auto"), ("auto", "bema")]
)
def test_auto_and_bema_resume_from_each_other(before, after, tmp_path):
    first, second, ours = Recorder(), Recorder(), callback(method=after, tune=False)
    trainer(tmp_path / "a", [callback(method=before), first], max_steps=4, **SAVING).train()
    trainer(tmp_path, [ours, second], max_steps=12).train(str(tmp_path / "a" / "checkpoint-4"))
    first.trajectory += second.trajectory[1:]
    assert_close(arrays(dict(ours.bema.named_tensors("standard"))), first.average())
    power = oracle.power(first.trajectory[1 if before == "auto" else 4 :], GAMMA)
    assert_close(weights_in(tmp_path / "bema"), power if after == "auto" else first.average())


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
    assert live_trial(tmp_path) == pytest.approx(loss_with(record.trajectory[-1], SELECTION))


def test_auto_suits_the_run_and_stays_at_a_resume(tmp_path):
    ours, first, second = callback(update_freq="auto"), Recorder(), Recorder()
    trainer(tmp_path, [ours, first], max_steps=-1, num_train_epochs=0.5, **SAVING).train()
    assert ours.config.update_freq == 3  # a quarter of the 15 steps that follow update_after
    ours = callback(update_freq="auto")
    longer = trainer(tmp_path, [ours, second], max_steps=24)
    longer.train(resume_from_checkpoint=True)
    first.trajectory += second.trajectory[1:]
    assert_tuned(tmp_path, first, update_freq=3)
    longer.train()
    assert ours.config == ours.bema.config == BEMAConfig(5, lag=3, update_after=1, gamma=GAMMA)


def test_auto_counts_only_the_steps_after_a_checkpoint_without_state(tmp_path):
    trainer(tmp_path, [], max_steps=8, **SAVING).train()
    ours = callback(update_freq="auto")
    with pytest.warns(UserWarning, match="starts again"):
        trainer(tmp_path, [ours], max_steps=16).train(resume_from_checkpoint=True)
    assert ours.config.update_freq == 2


@pytest.mark.parametrize("offload", [None, "theta0", "all"])
def test_extra_averages_are_tuned_and_saved(offload, tmp_path):
    extra = {"wide": BEMAConfig(method="power", gamma=1, update_after=1)}
    _, record = run(tmp_path, ours=callback(extra=extra, offload=offload), **SAVING | NOISY)
    trials = dict(record_in(tmp_path)["verdict"]["trials"])
    main, wide = record.power(), record.average(weights="power", gamma=1)
    mix = {name: 0.8 * main[name] + 0.2 * wide[name] for name in main}
    for trial, weights in (
        ("the power average of the average wide", wide),
        ("the mix 0.80·power + 0.20·power[wide]", mix),
    ):
        assert trials[trial] == pytest.approx(loss_with(weights, SELECTION))
    with pytest.raises(CheckpointError, match=r"extra was \['wide'\]"):
        trainer(tmp_path, [callback()]).train(resume_from_checkpoint=True)


@pytest.mark.filterwarnings("error:The average has made no update")
def test_the_defaults_tune_a_run_that_is_too_short_for_bema(tmp_path):
    _, record = run(tmp_path, ours=BEMACallback, **NOISY)
    verdict = assert_tuned(tmp_path, record, update_freq=400, update_after=0, gamma=17)
    assert verdict["test"]["gain"] > 0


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
