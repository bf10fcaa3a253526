"""The FLOPs behind MFU, against torch's own count of a forward and a backward pass."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scale_bema.data import Order
from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs
from tests.train.test_training import examples

pytestmark = pytest.mark.slow

LENGTH, WITH_LOSS = 13, 5
BASE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
GQA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 6, "pad_token_id": 0}
MOE = {**GQA, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {**GQA, "tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 24},
    "mistral": {**GQA, "sliding_window": 4},
    "qwen2": {**GQA, "sliding_window": 4},  # which it does not use
    "gemma3_text": {**GQA, **MIXED},
    "mixtral": {**GQA, "num_local_experts": 5},
    "qwen2_moe": {**MOE, "num_experts": 5, "shared_expert_intermediate_size": 12},
    "gpt_oss": {**MOE, **MIXED, "num_local_experts": 5},
    "deepseek_v3": {
        **{"intermediate_size": 24, "num_key_value_heads": 4, "first_k_dense_replace": 1},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
        **{"q_lora_rank": 6, "kv_lora_rank": 4, "moe_intermediate_size": 8},
        **{"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 10},
    },
}


def compare(kind, lora=False):
    """Ours and torch's count, with all pairs of tokens as eager attention has; and real pairs."""
    from peft import LoraConfig
    from transformers import AutoConfig, AutoModelForCausalLM

    from scale_bema.train.flops import Flops

    config = AutoConfig.for_model(kind, **BASE, **MODELS[kind])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **eager).eval()
    if lora:
        model.add_adapter(LoraConfig(r=3, target_modules="all-linear"))
        model.enable_input_require_grads()  # the first layer is counted like the others
    with FlopCounterMode(display=False) as counter:
        output = model(torch.arange(LENGTH)[None], logits_to_keep=WITH_LOSS, output_attentions=True)
        output.logits.sum().backward()
    # The rotary angles are one small product for all layers.
    angles = sum(
        sum(counts.values())
        for name, counts in counter.get_flop_counts().items()
        if name.endswith("rotary_emb")
    )
    flops = Flops.of(model)
    square = replace(flops, pairs=dict.fromkeys(flops.pairs, lambda length: length**2))
    masked = sum(int((layer[0, 0] == 0).sum()) for layer in output.attentions)
    per_pair = sum(flops.per_pair.values()) // len(output.attentions)
    counted = counter.get_total_flops() - angles
    return {
        "all pairs": (square.step([LENGTH], WITH_LOSS), counted),
        "real pairs": (flops.step([LENGTH], WITH_LOSS), counted - masked * per_pair),
    }


def compare_all():
    return {kind: compare(kind) for kind in MODELS} | {"lora": compare("llama", lora=True)}


def test_each_architecture_has_the_flops_that_torch_counts():
    (found,) = on_ranks(1, compare_all)
    assert not {
        (kind, name): pair
        for kind, pairs in found.items()
        for name, pair in pairs.items()
        if pair[0] != pair[1]
    }


def test_pairs_against_the_masks():
    from scale_bema.train.flops import causal_pairs, chunked_pairs

    for length, size in itertools.product(range(1, 9), repeat=2):
        causal = [(query, key) for query in range(length) for key in range(query + 1)]
        assert causal_pairs(length, size) == sum(query - key < size for query, key in causal)
        assert chunked_pairs(length, size) == sum(q // size == k // size for q, k in causal)


def lengths(inputs):
    return [(len(row.tokens), row.response_len) for row in examples(inputs, "train")]


def test_the_logged_rate_is_that_of_the_steps_examples(inputs, whole):
    (rows,) = on_ranks(1, lengths, inputs)
    batch = [rows[row] for row in Order(len(rows), 0).take(0, 5)]
    tokens = sum(length for length, _ in batch)
    hidden, columns, vocabulary = (
        20,
        26,
        len(runs.weights(whole / "model")["model.embed_tokens.weight"]),
    )
    flops = 6 * tokens * (4 * hidden * hidden + 3 * hidden * columns)
    flops += 6 * hidden * vocabulary * sum(response for _, response in batch)
    flops += 12 * hidden * sum(length * (length + 1) // 2 for length, _ in batch)
    seconds = tokens / runs.curve(whole, "perf/tokens_per_second")[1]
    assert runs.curve(whole, "perf/tflops_per_rank")[1] == pytest.approx(flops / seconds / 2e12)
