"""Real Trainers on a tiny Llama, and an independent record of the weights they go through."""

import json

import datasets
import numpy as np
import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from scale_bema import BEMACallback
from scale_bema.hook.finish import HeldOut
from tests import oracle
from tests.contract.suite import SCHEDULES, SETTINGS, arrays, assert_close, exported
from tests.engines.torch.jobs import whole

transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()

VOCABULARY = 258
GAMMA = 2
"""Gives the power average a window of several steps, even in these short runs."""


def tiny_config(**changes):
    sizes = {"hidden_size": 8, "intermediate_size": 14, "num_attention_heads": 2}
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return LlamaConfig(**sizes, **settings | changes)


def tiny_model(dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(**changes), dtype=dtype)
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=256)
    return model


def rows(count, seed, length=6):
    tokens = torch.randint(32, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def arguments(folder, kind=TrainingArguments, **changes):
    settings = {
        "max_steps": 6,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def callback(**changes):
    return BEMACallback(**SCHEDULES | {"gamma": GAMMA} | changes)


def standard(**changes):
    """The callback that ships standard BEMA, as TRL's does."""
    return BEMACallback(**SETTINGS | {"tune": False} | changes)


def trainer(folder, callbacks, model=None, eval_dataset=None, **changes):
    return Trainer(
        args=arguments(folder, **changes),
        model=model or tiny_model(),
        train_dataset=rows(64, seed=1),
        eval_dataset=eval_dataset or rows(8, seed=2),
        callbacks=callbacks,
    )


def master(parameter):
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter)
    return whole(parameter)


class Recorder(TrainerCallback):
    """Keeps the whole trained weights after each step, and each evaluation's metrics."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.trained = {
            name.replace("._checkpoint_wrapped_module", ""): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.trajectory, self.evaluations = [], []
        self.on_step_end(args, state, control)

    def on_step_end(self, args, state, control, **kwargs):
        self.trajectory.append(arrays({name: master(p) for name, p in self.trained.items()}))

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.evaluations.append(dict(metrics))

    def power(self, step=None):
        return self.average(step, weights="power", gamma=GAMMA)

    def average(self, step=None, **changes):
        """Standard BEMA."""
        end = None if step is None else step + 1
        return oracle.average(self.trajectory[:end], **SETTINGS | changes)


class Killed(BaseException):
    pass


def kill(*args, **kwargs):
    raise Killed


def weights_in(folder):
    return arrays(exported(folder))


def assert_model_has(model, expected, dtype=torch.float32):
    assert_close(arrays(dict(model.named_parameters())), expected, dtype)


def loss_with(weights, dataset):
    model = LlamaForCausalLM(tiny_config())  # unlike `from_config`, never partitioned by ZeRO-3
    model.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, strict=False)
    tokens = torch.stack([row["input_ids"] for row in dataset])
    return model(tokens, labels=tokens).loss.item()


def record_in(folder):
    return json.loads((folder / "bema" / "scale_bema.json").read_text())


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def split(dataset):
    """Its selection and test examples."""
    splits = HeldOut(len(dataset), None).splits()
    return [dataset[n] for n in splits.selection], [dataset[n] for n in splits.test]


def assert_is_stated(actual, folder, record, **changes):
    """`actual` is what the oracle gives for the weights that `bema/` says it holds."""
    stated, settings = record_in(folder), SCHEDULES | {"gamma": GAMMA} | changes
    trajectory = record.trajectory[: stated["step"] + 1]
    if stated["weights"] == "mix":
        expected = oracle.mix(trajectory, stated["mix"], **settings)
    else:
        name = "bema" if stated["weights"] == "standard" else stated["weights"]
        expected = oracle.average(trajectory, name, **settings)
    # A mix multiplies the fp32 errors of its ingredients.
    size = sum(map(abs, stated.get("mix", {"": 1}).values()))
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, 1e-6 * size, 1e-6 * size, err_msg=name)


def assert_tuned(folder, record, step=None, **changes):
    """`bema/` holds the weights that tuning chose at `step`. Returns the verdict."""
    verdict = record_in(folder)["verdict"]
    assert verdict["why_untuned"] is None
    assert verdict["step"] == record_in(folder)["step"] == (step or len(record.trajectory) - 1)
    assert_is_stated(weights_in(folder / "bema"), folder, record, **changes)
    return verdict


def assert_losses_are_right(folder, record, held_out, step=None):
    """Returns the verdict."""
    verdict, (selection, test) = assert_tuned(folder, record, step), split(held_out)
    shipped, live = weights_in(folder / "bema"), record.trajectory[verdict["step"]]
    trials = dict(verdict["trials"])
    assert trials[verdict["fit"]] == min(trials.values())
    for score, weights, examples in (
        (trials[verdict["weights"]], shipped, selection),
        (trials["the live weights"], live, selection),
        (trials["the power average"], record.power(step), selection),
        (trials["standard BEMA"], record.average(step), selection),
        (verdict["test"]["score"], shipped, test),
        (verdict["test"]["live"], live, test),
    ):
        np.testing.assert_allclose(score, loss_with(weights, examples), 1e-6)
    return verdict


def assert_untuned(folder, record):
    """`bema/` holds the power average. Returns the reason."""
    assert record_in(folder)["weights"] == "power"
    assert_close(weights_in(folder / "bema"), record.power())
    return record_in(folder)["verdict"]["why_untuned"]
