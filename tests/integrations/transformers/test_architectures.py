"""Exports of models whose tensors Transformers ties, renames or fuses as it loads them."""

import pytest
import torch
import transformers
from transformers import AutoConfig, Trainer

from tests.contract.suite import exported
from tests.integrations.transformers.trainers import (
    Recorder,
    arguments,
    assert_model_has,
    rows,
    standard,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*no tokenizer")]

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32}
VISION = SIZES | {"image_size": 4, "patch_size": 2}
T5 = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1, "vocab_size": 32}
LLAVA = {
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model"},
}
MODELS = {
    "bert": ("AutoModelForMaskedLM", TEXT),
    "t5": ("AutoModelForSeq2SeqLM", T5 | {"decoder_start_token_id": 0}),
    "gpt_neox": ("AutoModelForCausalLM", TEXT | {"rotary_pct": 0.5}),
    "vit": ("AutoModelForImageClassification", VISION),
    "llava": ("AutoModelForImageTextToText", LLAVA),
    "mixtral": ("AutoModelForCausalLM", TEXT | {"num_key_value_heads": 1}),
}


def images():
    pixels = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": image, "labels": n % 2} for n, image in enumerate(pixels)]


@pytest.mark.parametrize("name", MODELS)
def test_the_export_loads_again_and_has_the_published_names(name, tmp_path):
    loader, sizes = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    loader.from_config(AutoConfig.for_model(name, **sizes)).save_pretrained(tmp_path / "base")
    record = Recorder()
    Trainer(
        loader.from_pretrained(tmp_path / "base"),
        arguments(tmp_path),
        train_dataset=images() if name == "vit" else rows(16, seed=1),
        callbacks=[standard(), record],
    ).train()
    assert_model_has(loader.from_pretrained(tmp_path / "bema"), record.average())
    assert exported(tmp_path / "bema").keys() == exported(tmp_path / "base").keys()
