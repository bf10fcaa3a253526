"""What each rank runs in the tests of distributed Trainers."""

import copy
import json

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers import AutoModelForCausalLM, Trainer
from transformers.distributed import DistributedConfig

from scale_bema import attach
from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError
from scale_bema.parallel.ranks import StoreBarrier
from tests import oracle
from tests.contract.suite import CONFIG, SETTINGS, arrays, assert_close, assert_same
from tests.integrations.transformers import preference
from tests.integrations.transformers.test_peft import base_in, lora
from tests.integrations.transformers.trainers import (
    Recorder,
    assert_losses_are_right,
    assert_model_has,
    assert_tuned,
    assert_untuned,
    callback,
    loss_with,
    master,
    names_in,
    rows,
    standard,
    tiny_model,
    trainer,
    weights_in,
)


def zero(stage):
    partitioning = {
        "stage": stage,
        "stage3_param_persistence_threshold": 8,
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 10_000,
        "allgather_bucket_size": 10_000,
    }
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {"zero_optimization": partitioning, **dict.fromkeys(automatic, "auto")}


def allow_fsdp_on_cpu():
    """Accelerate ignores its FSDP plugin unless the ranks have accelerators."""
    initialise = AcceleratorState.__init__

    def patched(self, *args, fsdp_plugin=None, **kwargs):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = patched


def settings_for(engine, checkpointing=True):
    if engine == "fsdp":
        allow_fsdp_on_cpu()
        return {"fsdp": True, "fsdp_config": {"activation_checkpointing": checkpointing}}
    return {"deepspeed": zero(int(engine[-1]))} if engine.startswith("zero") else {}


def shared_base(folder):
    if dist.get_rank() == 0:
        base_in(folder / "base")
    dist.barrier()
    return folder / "base"


def train_evaluate_and_resume(folder, engine):
    settings = settings_for(engine) | {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
        "save_strategy": "steps",
        "save_steps": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 8,
        "load_best_model_at_end": True,
        "metric_for_best_model": "bema_loss",
        "greater_is_better": True,
        "eval_delay": 4,
    }

    def build(name, *others):
        ours = callback(shard_state=engine == "ddp")
        return ours, trainer(
            folder / name, [ours, *others], tiny_model(), **copy.deepcopy(settings)
        )

    record = Recorder()
    ours, whole = build("whole", record)
    whole.train()
    elements = sum(values.size for values in record.trajectory[0].values())
    assert ours.bema.state_bytes < 0.6 * 12 * elements
    for step, metrics in zip((0, 4, 6, 8), record.evaluations, strict=True):
        expected = loss_with(record.power(step), whole.eval_dataset)
        assert metrics["eval_bema_loss"] == pytest.approx(expected)
    assert_tuned(folder / "whole", record, 4)
    assert names_in(folder / "whole") == ["bema", "checkpoint-4", "checkpoint-8"]
    shipped = loss_with(weights_in(folder / "whole" / "bema"), whole.eval_dataset)
    assert whole.evaluate()["eval_bema_loss"] == pytest.approx(shipped)
    with ours.bema.swapped("power"):
        assert Trainer.evaluate(whole)["eval_loss"] == whole.state.best_metric
    config = json.loads((folder / "whole" / "bema" / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]

    build("resumed")[1].train(str(folder / "whole" / "checkpoint-4"))
    assert_same(weights_in(folder / "resumed" / "bema"), weights_in(folder / "whole" / "bema"))


def tune(folder, engine):
    record, held_out = Recorder(), rows(32, seed=2)
    settings = settings_for(engine) | {"learning_rate": 0.1, "per_device_eval_batch_size": 4}
    trainer(folder, [callback(), record], tiny_model(), held_out, **settings).train()
    assert_losses_are_right(folder, record, held_out)


def keep_the_last_step_as_trl_does(folder, engine):
    record, every = Recorder(), {"eval_steps": 4, "save_steps": 4, "max_steps": 8}
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    settings = settings_for(engine) | every | best
    ours = trainer(
        folder, [standard(), record], eval_strategy="steps", save_strategy="steps", **settings
    )
    ours.train()
    assert_close(weights_in(folder / "bema"), record.average(8))
    expected = loss_with(record.average(4), ours.eval_dataset)
    assert ours.evaluate()["eval_bema_loss"] == pytest.approx(expected)


def skip_tuning(folder, engine):
    """Each fault is one that a single rank would meet. The Trainer stays usable afterwards."""
    good, last = rows(16, seed=2), dist.get_rank() == 1

    def fragile(prediction):
        return {"score": 1 / (not last)}

    bad_token = {"input_ids": torch.full((6,), 999), "labels": good[0]["labels"]}
    faults = {
        "bad example": {"eval_dataset": [*good[:-1], bad_token]},
        "no dataset": {"eval_dataset": None if last else good},
        "other length": {"eval_dataset": good[: 8 if last else 16]},
        "bad metric": {"eval_dataset": good, "compute_metrics": fragile},
    }
    for name, changes in faults.items():
        record, settings = Recorder(), settings_for(engine) | {"per_device_eval_batch_size": 2}
        metric = "score" if "compute_metrics" in changes else None
        ours = trainer(
            folder / name, [callback(), record], metric_for_best_model=metric, **settings
        )
        vars(ours).update(changes)
        ours.train()
        assert_untuned(folder / name, record)
        ours.compute_metrics = None
        metrics = ours.evaluate(good)
        assert metrics["eval_loss"] == pytest.approx(loss_with(record.trajectory[-1], good))
        assert metrics["eval_bema_loss"] == pytest.approx(loss_with(record.power(), good))
        ours.save_model(folder / name / "model")


def fail_alone_while_tuning(folder):
    StoreBarrier.timeout = 1
    ours = trainer(folder, [callback()])
    if dist.get_rank() == 1:
        ours.prediction_step = lambda *args, **kwargs: 1 / 0
    ours.train()


def train_twice(folder, engine):
    ours, record = callback(), Recorder()
    twice = trainer(folder, [ours, record], tiny_model(), max_steps=4, **settings_for(engine))
    for _ in range(2):
        twice.train()
        assert_tuned(folder, record)
        assert "eval_bema_loss" in twice.evaluate()
    assert names_in(folder) == ["bema", "bema.old1"]


def train_in_bf16(folder):
    ours, record = standard(), Recorder()
    config = zero(3) | {"bf16": {"enabled": True}}
    model = tiny_model(torch.bfloat16)
    trainer(folder, [ours, record], model, deepspeed=config, bf16=True).train()
    return record.average()


def train_without_a_shared_folder(folder):
    atomic.VISIBILITY_SECONDS = 0.1
    own = folder / f"machine{dist.get_rank()}"
    saving = trainer(own, [standard()], save_strategy="steps")
    with pytest.raises(CheckpointError, match="do not share a file system"):
        saving.train()
    assert saving.state.global_step == 0

    record = Recorder()
    trainer(own, [standard(), record], save_strategy="steps", save_only_model=True).train()
    assert_close(weights_in(folder / "machine0" / "bema"), record.average())


def train_an_adapter(folder, engine):
    """Returns the expected average, for the test to compare with what PEFT loads."""
    model = AutoModelForCausalLM.from_pretrained(shared_base(folder))
    model = peft.get_peft_model(model, lora(modules_to_save=["norm"]))
    ours, record = callback(tune=False), Recorder()
    trainer(folder, [ours, record], model, **settings_for(engine)).train()
    assert ours.bema.state_bytes <= 16 * sum(v.size for v in record.trajectory[0].values())
    return record.power()


def train_a_model_sharded_at_load(folder):
    config = DistributedConfig(fsdp_size=2)
    model = AutoModelForCausalLM.from_pretrained(shared_base(folder), distributed_config=config)
    record = Recorder()
    trainer(folder, [standard(), record], model, eval_strategy="steps", eval_steps=3).train()
    assert_model_has(AutoModelForCausalLM.from_pretrained(folder / "bema"), record.average())


def loop_under_transformers_tensor_parallelism(folder):
    """Accelerate refuses this set-up on a CPU, so there is no Trainer."""
    config = DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained(shared_base(folder), distributed_config=config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    bema, record = attach(model, CONFIG, optimizer=optimizer), Recorder()
    record.on_train_begin(None, None, None, model)
    for row in rows(6, seed=1):
        model(row["input_ids"][None], labels=row["labels"][None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        record.on_step_end(None, None, None)
    bema.export(folder / "bema")
    assert_model_has(AutoModelForCausalLM.from_pretrained(folder / "bema"), record.average())


def follow_with_a_reference(folder, engine, adapter=False):
    def model():
        return peft.get_peft_model(tiny_model(), lora()) if adapter else None

    preference.check_reference_follows(folder, model, **settings_for(engine, False))


def loop_under_accelerate(folder, engine):
    plugin = DeepSpeedPlugin(hf_ds_config=zero(2)) if engine == "zero2" else None
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    module = tiny_model()
    loader = torch.utils.data.DataLoader(rows(48, seed=1), batch_size=2)
    model, optimizer, loader = accelerator.prepare(
        module, torch.optim.AdamW(module.parameters(), lr=1e-2), loader
    )

    def weights():
        return arrays({name: master(p) for name, p in module.named_parameters()})

    bema, trajectory = attach(model, CONFIG, optimizer=optimizer), [weights()]
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            trajectory.append(weights())
    assert bema.step == 6
    bema.export(folder / "bema")
    assert_close(weights_in(folder / "bema"), oracle.average(trajectory, **SETTINGS))
