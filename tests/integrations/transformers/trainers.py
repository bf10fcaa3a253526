"""Real Trainers on a tiny Llama, and an independent record of the weights they go through."""

import json

import datasets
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
from tests import oracle
from tests.contract.suite import SETTINGS, arrays, assert_close, exported
from tests.engines.torch.jobs import whole

transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()

VOCABULARY = 258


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
    return BEMACallback(**SETTINGS | changes)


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

    def average(self, step=None, **changes):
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


def tuning_in(folder):
    return json.loads((folder / "tuning.json").read_text())


def expected_for(trial, record, step=None, **changes):
    """The oracle's weights for one trial of `tuning.json`."""
    read = {"weights": trial["weights"], "alpha": trial["alpha"], "shrink": trial["shrink"] or 0}
    return record.average(step, **read | {"gamma": 17} | changes)


def assert_tuned(folder, record, step=None, **changes):
    """`tuned/` holds what the oracle gives for the winner. Returns `tuning.json`."""
    tuning = tuning_in(folder)
    assert_close(
        weights_in(folder / "tuned"), expected_for(tuning["best"], record, step, **changes)
    )
    return tuning


def assert_untuned(folder, record):
    assert_close(weights_in(folder / "bema"), record.average())
    assert_close(weights_in(folder / "power"), record.average(weights="power", gamma=17))
