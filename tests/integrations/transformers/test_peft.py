"""An export of a PEFT model, loaded by PEFT, computes what the swapped model does."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, Trainer, TrainerCallback

from scale_bema import BEMACallback
from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.errors import CheckpointError, UnsupportedError
from tests.contract.suite import arrays, assert_same
from tests.integrations.transformers.trainers import (
    Recorder,
    assert_is_stated,
    callback,
    names_in,
    record_in,
    rows,
    tiny_model,
    trainer,
    weights_in,
)

pytestmark = pytest.mark.slow


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | changes)


def wrapped(config, **kwargs):
    return lambda model: peft.get_peft_model(model, config, **kwargs)


def added(model):
    model.add_adapter(lora())
    return model


def with_trained_norm(model):
    model = peft.get_peft_model(model, lora())
    model.base_model.model.model.norm.requires_grad_()
    return model


def resized(model):
    model.resize_token_embeddings(260)
    return peft.get_peft_model(model, lora())


ADAPTERS = {
    "get_peft_model": wrapped(lora(task_type="CAUSAL_LM")),
    "add_adapter": added,
    "named": wrapped(lora(), adapter_name="mine"),
    "dora on embeddings": wrapped(lora(use_dora=True, target_modules=["embed_tokens", "q_proj"])),
    "modules_to_save": wrapped(lora(modules_to_save=["lm_head", "norm"])),
    "tied modules_to_save": wrapped(
        lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    ),
    "trainable tokens": wrapped(lora(trainable_token_indices=[1, 2, 3])),
    "a trained base weight": with_trained_norm,
    "resized embeddings": resized,
    "vera": wrapped(peft.VeraConfig(r=2, target_modules=["q_proj", "v_proj"])),
}


def base_in(folder):
    tiny_model().save_pretrained(folder)
    embedded_tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def test_tuning_mixes_in_the_adapters_own_average(tmp_path):
    model, record = ADAPTERS["get_peft_model"](base_in(tmp_path / "base")), Recorder()
    trainer(tmp_path, [callback(), record], model, rows(32, seed=2), learning_rate=0.05).train()
    assert any("power[gamma=3]" in words for words, _ in record_in(tmp_path)["verdict"]["trials"])
    assert (tmp_path / "bema/adapter_model.safetensors").exists()


@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_loads_the_average(name, tmp_path):
    model = ADAPTERS[name](base_in(tmp_path / "base"))
    ours, record = callback(tune=False), Recorder()
    trainer(tmp_path, [ours, record], model, learning_rate=0.05, max_steps=32).train()
    assert ours.bema.state_bytes == 16 * sum(p.numel() for p in record.trained.values())

    tokens = rows(1, seed=7)[0]["input_ids"][None]
    live = model.eval()(tokens).logits
    with ours.bema.swapped():
        assert_is_stated(arrays(dict(model.named_parameters())), tmp_path, record)
        expected = model(tokens).logits
    assert not torch.equal(expected, live)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(model.config.vocab_size)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "bema")
    assert torch.equal(loaded(tokens).logits, expected)
    if name in ("get_peft_model", "add_adapter"):
        automatic = (
            peft.AutoPeftModelForCausalLM if name == "get_peft_model" else peft.AutoPeftModel
        )
        assert torch.equal(automatic.from_pretrained(tmp_path / "bema")(tokens).logits, expected)


def test_an_adapter_resumes(tmp_path):
    def run(folder, checkpoint=None):
        model = ADAPTERS["get_peft_model"](base_in(tmp_path / "base"))
        settings = {"save_strategy": "steps", "save_steps": 4}
        trainer(tmp_path / folder, [callback()], model, **settings).train(checkpoint)
        return weights_in(tmp_path / folder / "bema")

    whole = run("whole")
    assert_same(run("resumed", str(tmp_path / "whole" / "checkpoint-4")), whole)


def test_the_best_adapter_is_the_one_that_is_tuned(tmp_path):
    record = Recorder()
    ours = trainer(
        tmp_path,
        [callback(), record],
        ADAPTERS["get_peft_model"](base_in(tmp_path / "base")),
        max_steps=8,
        eval_strategy="steps",
        eval_steps=4,
        save_strategy="steps",
        save_steps=4,
        load_best_model_at_end=True,
        metric_for_best_model="bema_loss",
    )
    ours.train()
    assert ours.state.best_global_step == 4  # the tokens are random, and the adapter overfits
    assert record_in(tmp_path)["verdict"]["step"] == 4
    assert names_in(tmp_path) == ["base", "bema", "checkpoint-4", "checkpoint-8"]
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "bema")
    assert_is_stated(arrays(dict(loaded.named_parameters())), tmp_path, record)
    with ours.pop_callback(BEMACallback).bema.swapped("power"):
        assert Trainer.evaluate(ours)["eval_loss"] == ours.state.best_metric

    ours.model.merge_and_unload()
    assert "eval_bema_loss" not in ours.evaluate()


def test_an_adapter_that_cannot_be_exported_is_refused_before_training(tmp_path):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ours = trainer(tmp_path, [callback()], peft.get_peft_model(tiny_model(), config))
    with pytest.raises(UnsupportedError, match="PromptEncoderConfig"):
        ours.train()
    assert ours.state.global_step == 0


def test_adalora_is_exported_with_the_ranks_that_it_pruned(tmp_path):
    """They are zero in the live weights, and not in their average."""
    schedule = {"init_r": 4, "target_r": 1, "tinit": 1, "tfinal": 2, "total_step": 6}
    config = peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], **schedule)
    model = peft.get_peft_model(base_in(tmp_path / "base"), config)

    class Prune(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            model.base_model.update_and_allocate(state.global_step)

    ours = callback(tune=False)
    trainer(tmp_path, [Prune(), ours], model, learning_rate=0.05).train()
    assert not any(map(all, config.rank_pattern.values()))
    tokens = rows(1, seed=7)[0]["input_ids"][None]
    loaded = peft.AutoPeftModel.from_pretrained(tmp_path / "bema")
    with ours.bema.swapped():
        assert torch.equal(loaded(tokens).logits, model.eval()(tokens).logits)


@pytest.mark.parametrize("fault", ["generation config", "config", "tokenizer"])
def test_a_file_that_cannot_be_saved_is_refused_before_training(fault, tmp_path):
    ours = trainer(tmp_path, [callback()])
    if fault == "tokenizer":
        ours.processing_class = str.split
    elif fault == "config":
        ours.model.config.top_k = 3
    else:
        ours.model.generation_config.stop = object()
    with pytest.raises(CheckpointError, match="A trial of the final export failed"):
        ours.train()
    assert ours.state.global_step == 0


def test_the_folder_to_ship_stops_at_added_stop_tokens(tmp_path, capsys):
    model, ours = ADAPTERS["get_peft_model"](base_in(tmp_path / "base")), callback(tune=False)
    model.generation_config.eos_token_id = [*range(258)]
    trainer(tmp_path, [ours], model).train()
    assert f"Ship {tmp_path / 'merged'}\n" in capsys.readouterr().out
    assert GenerationConfig.from_pretrained(tmp_path / "bema").eos_token_id == [*range(258)]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.generate(torch.tensor([[1, 2]]), max_new_tokens=9).shape == (1, 3)
