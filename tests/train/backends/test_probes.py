"""The checks of a model, without an engine around it."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scale_bema.batches import Example, GlobalBatch, MicroBatch, PackedBatch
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
LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2}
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "changes", "max_length", "reason"),
    [
        ("gpt2", {}, 1024, None),
        ("mixtral", {"num_local_experts": 3}, 1024, None),
        ("phi3", LONGROPE, 32, None),
        ("phi3", LONGROPE, 33, "a long example"),
        ("mamba", {"state_size": 4}, 1024, "the one before it"),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, 1024, "its place"),
        ("llama4_text", LLAMA4, 1024, "temperature"),
    ],
)
def test_what_can_be_packed(kind, changes, max_length, reason, dtype):
    with torch.no_grad():
        found = probes.packing_obstacle(Forward(Caller(build(kind, dtype, **changes))), max_length)
    assert reason in found if reason else found is None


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
