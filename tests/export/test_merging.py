"""`merge_adapter=True` against PEFT's `merge_and_unload` of the swapped model."""

import copy
import json

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from transformers import AutoModelForCausalLM

from scale_bema.errors import InputError, UnsupportedError
from tests.contract.suite import exported, streamed
from tests.export.models import EXPERTS, TOKENS, assert_equal, build, fine_tune, unet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

QV = {"target_modules": ["q_proj", "v_proj"]}


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 5, **QV} | changes)


GPT2 = {"model_type": "gpt2"}
TIED = {"tie_word_embeddings": True}
CASES = {
    "patterns": (lora(rank_pattern={"q_proj": 3}, alpha_pattern={"v_proj": 1}), {}),
    "rslora in bf16": (lora(use_rslora=True), {"dtype": torch.bfloat16}),
    "fan_in_fan_out": (lora(target_modules=["c_attn"], fan_in_fan_out=True, bias="all"), GPT2),
    "dora": (lora(use_dora=True, target_modules=["embed_tokens", "lm_head", "up_proj"]), {}),
    "embeddings": (lora(target_modules=["embed_tokens", "q_proj"]), {}),
    "lora_bias": (lora(lora_bias=True), {"attention_bias": True}),
    "modules_to_save": (lora(modules_to_save=["lm_head", "norm"]), TIED),
    "tied modules_to_save": (
        lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        TIED,
    ),
    "trainable tokens": (lora(trainable_token_indices=TOKENS[0, :3].tolist()), TIED),
    "experts": (
        lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
        {"model_type": "mixtral", **EXPERTS},
    ),
    "adalora": (peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, **QV), {}),
    "ia3": (peft.IA3Config(), {}),
    "loha": (peft.LoHaConfig(r=2, **QV), {}),
    "lokr": (peft.LoKrConfig(r=2, **QV), {}),
    "vera": (peft.VeraConfig(r=2, **QV), {}),
}


def adapted(name):
    config, settings = CASES[name]
    return peft.get_peft_model(build(**settings), copy.deepcopy(config))


@pytest.mark.parametrize("name", CASES)
def test_the_merged_model_is_pefts(name, tmp_path):
    model = adapted(name)
    bema = fine_tune(model)
    before = copy.deepcopy(model.state_dict())
    bema.export(tmp_path / "ours", merge_adapter=True)
    assert_equal(model.state_dict(), before)
    with bema.swapped():
        copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "pefts")
    assert_equal(exported(tmp_path / "ours"), exported(tmp_path / "pefts"))
    assert_equal(streamed(bema.named_tensors(merge_adapter=True)), exported(tmp_path / "pefts"))
    ours, pefts = (AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("ours", "pefts"))
    assert torch.equal(ours(TOKENS).logits, pefts(TOKENS).logits)


def test_an_adapter_on_one_of_two_tied_layers_unties_them(tmp_path):
    """PEFT's own merge would add it to both."""
    model = build(**TIED)
    model.add_adapter(lora(target_modules=["embed_tokens"]))
    bema = fine_tune(model)
    bema.export(tmp_path, merge_adapter=True)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    with bema.swapped():
        found = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits
        torch.testing.assert_close(found, model(TOKENS).logits)


def test_a_diffusers_model_with_convolutions_and_checkpointed_layers(tmp_path):
    model = peft.inject_adapter_in_model(lora(target_modules=["conv1", "to_q"]), unet())
    apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, torch.nn.Conv2d))
    image = torch.ones(1, 3, 4, 4)
    bema = fine_tune(model, lambda model: model(image, 1).sample.square().mean())
    bema.export(tmp_path, merge_adapter=True)
    with bema.swapped():
        found = type(model).from_pretrained(tmp_path)(image, 1).sample
        torch.testing.assert_close(found, model(image, 1).sample, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_merge_into_another_dtype_rounds_once(dtype):
    model = adapted("rslora in bf16")
    bema = fine_tune(model)
    with bema.swapped():
        expected = copy.deepcopy(model).float().merge_and_unload().to(dtype)
    assert_equal(
        streamed(bema.named_tensors(merge_adapter=True, dtype=dtype)), expected.state_dict()
    )


def test_a_merged_model_and_an_adapter_replace_each_other(tmp_path):
    bema = fine_tune(adapted("patterns"))
    for merge, files in (False, "adapter_"), (True, ""), (False, "adapter_"):
        bema.export(tmp_path, merge_adapter=merge)
        names = {path.name for path in tmp_path.iterdir()} - {"generation_config.json", "README.md"}
        assert names == {f"{files}config.json", f"{files}model.safetensors", "scale_bema.json"}


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        (None, InputError, "no PEFT adapter"),
        (peft.FourierFTConfig(n_frequency=4, **QV), UnsupportedError, "FourierFTConfig"),
        (lora(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), UnsupportedError, "alora"),
        (lora(lora_bias=True), UnsupportedError, "q_proj.*has no bias"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(config, error, words, tmp_path):
    model = build() if config is None else peft.get_peft_model(build(), config)
    bema = fine_tune(model, lambda model: sum(p.sum() for p in model.parameters()))
    with pytest.raises(error, match=words):
        bema.export(tmp_path / "out", merge_adapter=True)
    assert not list(tmp_path.iterdir())
