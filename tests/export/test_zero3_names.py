"""A model that was partitioned as it loaded is exported under its source's names."""

import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from scale_bema.data.embedded import embedded_tokenizer
from tests.contract.suite import exported
from tests.engines.deepspeed.launch import on_ranks
from tests.export.models import EXPERTS, assert_equal, build
from tests.train import runs

pytestmark = pytest.mark.slow

ROBERTA = {"is_decoder": True, "pad_token_id": 1}


def as_it_is(name):
    return name


def legacy(name):
    return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


# The model's type and settings, whether its file has the original layout, and how it spells names.
SOURCES = {
    "weight and bias": ("roberta", ROBERTA, True, as_it_is),
    "gamma and beta": ("roberta", ROBERTA, True, legacy),
    "separate experts": ("mixtral", EXPERTS, True, as_it_is),
    "fused experts": ("mixtral", EXPERTS, False, as_it_is),
    "renamed head": ("gpt_neox", {}, True, as_it_is),
    "head as in memory": ("gpt_neox", {}, False, as_it_is),
}


def publish(name, folder):
    model_type, settings, original, spell = SOURCES[name]
    build(model_type, **settings).save_pretrained(folder, save_original_format=original)
    embedded_tokenizer().save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file({spell(k): t.clone() for k, t in load_file(file).items()}, file, {"format": "pt"})


def export_untrained(source, target):
    from transformers import AutoModelForCausalLM
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    from tests.export.sharded import zero3

    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}
    partitioning = HfDeepSpeedConfig(config)  # noqa: F841 (it acts for as long as it lives)
    model = AutoModelForCausalLM.from_pretrained(source)
    assert not any(parameter.numel() for parameter in model.parameters())
    bema, _ = zero3(model)
    bema.export(target, "live")
    dist.barrier()
    assert_equal(bema.named_tensors("live"), exported(target))


@pytest.mark.parametrize("name", SOURCES)
def test_an_untrained_models_export_is_its_source(name, tmp_path):
    publish(name, tmp_path / "source")
    on_ranks(2, export_untrained, tmp_path / "source", tmp_path / "export")
    assert_equal(exported(tmp_path / "export"), exported(tmp_path / "source"))


def test_the_trainer_and_its_checkpoints_keep_the_names(tmp_path):
    publish("weight and bias", tmp_path / "model")
    runs.write_sums(tmp_path / "train.jsonl", 5)
    runs.write_sums(tmp_path / "test.jsonl", 5, start=100)
    run = tmp_path / "run"
    runs.run(1, runs.flags(tmp_path, run, "--steps", 2, "--zero_stage", 3, *runs.STANDARD))
    for folder in (run / "model", run / "bema", runs.export(run, tmp_path / "again")):
        assert exported(folder).keys() == exported(tmp_path / "model").keys()


def train_with_the_callback(source, folder):
    from transformers import AutoModelForCausalLM, Trainer

    from tests.integrations.transformers.trainers import arguments, rows, standard

    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}}
    args = arguments(folder, deepspeed=config | {"gradient_accumulation_steps": "auto"})
    model = AutoModelForCausalLM.from_pretrained(source)
    assert not any(parameter.numel() for parameter in model.parameters())
    Trainer(model, args, train_dataset=rows(16, 1), callbacks=[standard()]).train()


def test_the_callback_keeps_the_names(tmp_path):
    publish("weight and bias", tmp_path / "source")
    on_ranks(2, train_with_the_callback, tmp_path / "source", tmp_path / "run")
    assert exported(tmp_path / "run/bema").keys() == exported(tmp_path / "source").keys()
