"""The checks of a model, without an engine around it."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scale_bema.batches import Example, GlobalBatch, MicroBatch, PackedBatch
from scale_bema.errors import UnsupportedError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.deepspeed import probes
from scale_bema.train.backends.deepspeed.forward import Forward

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 1, "max_position_embeddings": 64}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONGROPE = {
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, **FACTORS},
    "original_max_position_embeddings": 32,
}
LLAMA4 = {
    "head_dim": 8,
    "intermediate_size_mlp": 24,
    "num_local_experts": 2,
    "attention_chunk_size": 9,
}
CONV = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
INDEXED = {"kv_lora_rank": 8, "q_lora_rank": 8, "index_n_heads": 2, "index_topk": 2048}
EXAMPLES = [Example([(n * n + 7 * i) % 39 + 1 for i in range(n)], n // 3) for n in (30, 4, 25, 19)]


class Caller:
    device = torch.device("cpu")

    def __init__(self, module):
        self.module = module

    def __call__(self, **inputs):
        return self.module(**inputs)


def build(kind, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def gradients(model, loss):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_as_one_at_a_time(model, loss):
    expected = 0
    for example in EXAMPLES:
        tokens, start = torch.tensor(example.tokens), example.prompt_len
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, start - 1 : -1]
        expected += torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum")
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(gradients(model, x) for x in (loss, expected)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "kernel"),
    [
        ("gpt2", {}, "sdpa"),
        ("mixtral", {"num_local_experts": 3, "sliding_window": 9}, "sdpa"),
        ("gemma2", {"head_dim": 8, "sliding_window": 9}, "eager"),
        ("granite", {"logits_scaling": 3.0}, "sdpa"),
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 4, "sliding_window": 9}, "eager"),
        ("llama4_text", {**LLAMA4, "attn_temperature_tuning": False}, "sdpa"),
        ("phi3", LONGROPE, "sdpa"),
    ],
)
def test_a_packed_row_gives_what_its_examples_give_alone(kind, changes, kernel):
    changes = changes | {"attn_implementation": kernel}
    model = build(kind, **changes)
    with torch.no_grad():
        forward = probes.with_chunked_logits(Forward(Caller(model)), [])
        assert probes.packing_obstacle(forward, 32) is None
        rounding = Forward(Caller(build(kind, torch.bfloat16, **changes)))
        assert probes.packing_obstacle(rounding, 32) is None
    row = PackedBatch.of(GlobalBatch.collate(EXAMPLES, 0), Layout(), 128)
    assert_as_one_at_a_time(model, row.loss_sum(forward(row)[0]))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("phi3", LONGROPE, "a long example"),
        ("llama4_text", LLAMA4, "temperature"),
        ("lfm2", CONV, "it has conv layers"),
        ("bloom", {}, "AttentionInterface"),
        ("doge", {}, "outside the attention kernel"),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, "its place"),
    ],
)
def test_what_cannot_be_packed(kind, changes, reason):
    with torch.no_grad():
        forward = Forward(Caller(build(kind, torch.bfloat16, **changes)))
        assert reason in probes.packing_obstacle(forward, 33)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("lfm2", CONV, "the one before it"),
        ("deepseek_v32", INDEXED, "outside the attention kernel"),
    ],
)
def test_a_layer_is_found_out_even_if_the_config_does_not_name_it(
    kind, changes, reason, monkeypatch
):
    monkeypatch.setattr(probes, "_obstacle_in_config", lambda *_: None)
    with torch.no_grad():
        assert reason in probes.packing_obstacle(Forward(Caller(build(kind, **changes))), 33)


def test_keys_that_are_chosen_only_in_long_rows_stop_the_run():
    def choose(module, args, kwargs):
        width = kwargs["hidden_states"].shape[1]
        return args, kwargs | {"block_indices": torch.zeros(width) if width > 64 else None}

    forward = Forward(Caller(model := build("llama")))
    model.model.layers[0].self_attn.register_forward_pre_hook(choose, with_kwargs=True)
    assert probes.packing_obstacle(forward, 30) is None
    with pytest.raises(UnsupportedError, match="LlamaAttention cannot be packed"):
        forward(PackedBatch.of(GlobalBatch.collate(EXAMPLES, 0), Layout()))


@pytest.mark.parametrize("window", [None, 9])
def test_a_layer_keeps_no_more_for_backward_than_in_a_batch_without_padding(window):
    def kept_bytes(layers, micro):
        model, kept = build("mistral", num_hidden_layers=layers, sliding_window=window), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            Forward(Caller(model))(micro)
        return sum(
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}.values()
        )

    batch = GlobalBatch.collate(EXAMPLES[:1] * 6, 0)
    packed, padded = (
        kept_bytes(2, micro) - kept_bytes(1, micro)
        for micro in (PackedBatch.of(batch, Layout()), MicroBatch.concatenate([batch]))
    )
    assert 0 < packed <= padded


def test_inside_pefts_wrapper_with_a_frozen_head():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(build("cohere"), config).eval()
    with torch.no_grad():
        forward = probes.with_chunked_logits(Forward(Caller(model)), notes := [])
        assert probes.packing_obstacle(forward, 64) is None
    assert (forward.transform.scale, notes) == (0.0625, [])
    row = PackedBatch.of(GlobalBatch.collate(EXAMPLES, 0), Layout())
    assert_as_one_at_a_time(model, row.loss_sum(forward(row)[0]))


def test_logits_that_are_changed_in_another_way_are_left_to_the_model():
    def ban_a_token(module, args, output):
        output.logits = output.logits.index_fill(2, torch.tensor([0]), -50.0)

    model = build("llama")
    model.register_forward_hook(ban_a_token)
    with torch.no_grad():
        forward = probes.with_chunked_logits(Forward(Caller(model)), notes := [])
    assert "computed whole" in notes[0]
    micro = MicroBatch.concatenate([GlobalBatch.collate(EXAMPLES, 0)])
    assert_as_one_at_a_time(model, micro.score(forward(micro)[0]).loss_sum)
