"""The callback under the Trainer's FSDP1, on two real ranks."""

import json
from contextlib import nullcontext

import peft
import pytest
import torch
from accelerate import Accelerator
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers import AutoModelForCausalLM

from scale_bema.sharding.names import plain_name
from tests.contract.suite import arrays
from tests.integrations.transformers import distributed
from tests.integrations.transformers.test_distributed import on_two_ranks
from tests.integrations.transformers.test_peft import lora
from tests.integrations.transformers.trainers import (
    Recorder,
    assert_model_has,
    assert_tuned,
    callback,
    loss_with,
    standard,
    tiny_model,
    trainer,
)

pytestmark = pytest.mark.slow


class Summoner(Recorder):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.model = model
        super().on_train_begin(args, state, control, torch.nn.Module())

    def on_step_end(self, args, state, control, **kwargs):
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            named = self.model.named_parameters()
            self.trajectory.append(arrays({plain_name(k): p for k, p in named if p.requires_grad}))


def settings(orig):
    distributed.allow_fsdp_on_cpu()
    Accelerator.device = torch.device("cpu")  # FSDP1 takes Accelerate's "cpu:0" for another device
    # For a checkpoint, FSDP1 would move gathered weights to where they are, and then free them.
    FlatParamHandle.to_cpu = lambda handle: nullcontext()
    # `sync_module_states` needs a GPU.
    config = {"version": 1, "use_orig_params": orig, "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config}


def train_evaluate_and_resume(folder):
    schedule = {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 8}
    schedule |= {"save_strategy": "steps", "save_steps": 4}

    def build(name, *others):
        own = settings(orig=True) | schedule
        return trainer(folder / name, [callback(), *others], tiny_model(), **own)

    record = Summoner()
    whole = build("whole", record)
    whole.train()
    assert len(FullyShardedDataParallel.fsdp_modules(whole.model_wrapped)) > 1
    for step, metrics in zip((4, 8), record.evaluations, strict=True):
        expected = loss_with(record.power(step), whole.eval_dataset)
        assert metrics["eval_bema_loss"] == pytest.approx(expected)
    assert_tuned(folder / "whole", record)
    config = json.loads((folder / "whole" / "bema" / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]

    again = Summoner()
    build("resumed", again).train(str(folder / "whole" / "checkpoint-4"))
    # Under `use_orig_params` the resumed run takes other steps, also without the callback.
    record.trajectory[5:] = again.trajectory[1:]
    assert_tuned(folder / "resumed", record)


def test_train_evaluate_and_resume(tmp_path):
    on_two_ranks(train_evaluate_and_resume, tmp_path)


def train_an_adapter(folder):
    model = AutoModelForCausalLM.from_pretrained(distributed.shared_base(folder))
    record = Summoner()
    trainer(
        folder, [standard(), record], peft.get_peft_model(model, lora()), **settings(orig=False)
    ).train()
    return record.average()


def test_lora(tmp_path):
    expected, _ = on_two_ranks(train_an_adapter, tmp_path)
    assert_model_has(peft.AutoPeftModel.from_pretrained(tmp_path / "bema"), expected)
