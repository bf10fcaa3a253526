"""Transformers 4.57 and 5 both compute from an export what the swapped model does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, T5Config, T5ForConditionalGeneration

from scale_bema.data.embedded import embedded_tokenizer
from tests.export.models import EXPERTS, TOKENS, build, fine_tune
from tests.posthoc.folders import average

VERSION_4 = Path(sys.prefix, "transformers4")  # from `make setup`

pytestmark = pytest.mark.slow


def rope(rope_type="default", **more):
    return {"rope_parameters": {"rope_theta": 37.0, "rope_type": rope_type, **more}}


ORIGINAL, LONGER = {"original_max_position_embeddings": 8}, {"max_position_embeddings": 32}
FACTORS = {"short_factor": [1.5, 2], "long_factor": [3, 4]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
MODELS = {
    "llama": rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "mixtral": rope() | EXPERTS,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "dbrx": rope()
    | {
        "d_model": 16,
        "ffn_config": {"ffn_hidden_size": 12},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 5.0},
    },
    "qwen2": rope("yarn", factor=4.0, **ORIGINAL) | LONGER,
    "gpt_neox": rope(partial_rotary_factor=0.5),
    "phi3": rope("longrope", partial_rotary_factor=0.5, **FACTORS) | ORIGINAL | LONGER,
    "olmo2": rope("linear", factor=2.0),
    "gemma3_text": SLIDING
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 37.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 5.0},
        }
    },
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
}


def t5_with_its_own_head():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    config = T5Config(vocab_size=260, decoder_start_token_id=0, tie_word_embeddings=False, **sizes)
    model = T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(260, 8))
    return model


@pytest.mark.skipif(not VERSION_4.is_dir(), reason="no Transformers 4.57")
def test_both_versions_compute_the_same(tmp_path):
    tokenizer, expected = embedded_tokenizer(), {}
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|tool|>"]})
    text = tokenizer("a<|end|>b").input_ids, "<|end|>"
    models = {name: build(name, **settings) for name, settings in MODELS.items()}
    for name, model in (models | {"t5": t5_with_its_own_head()}).items():
        folder, bema = tmp_path / "exports" / name, fine_tune(model)
        bema.export(folder, tokenizer=tokenizer)
        with bema.swapped():
            expected[name] = model(TOKENS, labels=TOKENS).logits
        again = type(model).from_pretrained(folder)(TOKENS, labels=TOKENS).logits
        torch.testing.assert_close({name: again}, {name: expected[name]})
    reloaded = AutoTokenizer.from_pretrained(tmp_path / "exports/llama")
    assert reloaded.all_special_tokens == tokenizer.all_special_tokens
    config = AutoConfig.from_pretrained(tmp_path / "exports/llama")
    assert config.rope_parameters == models["llama"].config.rope_parameters

    torch.save(TOKENS, tmp_path / "tokens.pt")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("version4_reader.py"), tmp_path],
        env=os.environ | {"PYTHONPATH": str(VERSION_4)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = torch.load(tmp_path / "results.pt")
    logits = {name: result[0] for name, result in results.items()}
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert all(result[1:] == text for result in results.values())


def test_an_average_names_the_experts_of_a_sub_config_as_version_4_does(tmp_path):
    for name in "ab":
        build().save_pretrained(tmp_path / name)
        config = AutoConfig.for_model("qwen3_vl_moe", text_config={"num_experts": 3})
        config.save_pretrained(tmp_path / name)
    average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", method="mean")
    text = json.loads((tmp_path / "mean/config.json").read_text())["text_config"]
    assert (text["num_experts"], text["num_local_experts"]) == (3, 3)
