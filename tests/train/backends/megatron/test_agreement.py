"""From the same weights and data, every layout trains what one process of plain torch does."""

import pytest
import torch
import transformers

from tests.engines.megatron.launch import launch
from tests.train.backends.megatron import runs

pytestmark = pytest.mark.slow

TP2, PP2 = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
CP2, SEQUENCE = {"context_parallel_size": 2}, {"sequence_parallel": True}
VIRTUAL = {"virtual_pipeline_model_parallel_size": 2}
DISTRIBUTED = {"use_distributed_optimizer": True}
OVERLAP = DISTRIBUTED | {"overlap_grad_reduce": True, "overlap_param_gather": True}

LAYOUTS = {
    "tp2-pp2": (4, TP2 | PP2),
    "tp2-dp2-distributed": (4, TP2 | DISTRIBUTED),
    "pp2-virtual-dp2-overlap": (4, PP2 | VIRTUAL | OVERLAP | {"activation_checkpointing": True}),
    # The second tensor rank has nothing but padding for a vocabulary.
    "tp2-sequence-cp2": (4, TP2 | SEQUENCE | CP2 | {"make_vocab_size_divisible_by": 512}),
}


def assert_agrees(output, reference):
    found = runs.differences(runs.outcome(output), reference)
    print("Largest differences:", {kind: f"{gap:.1e}" for kind, gap in found.items()})
    assert all(gap < 1e-5 for gap in found.values()), found


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name, llama, data, reference, tmp_path):
    world_size, settings = LAYOUTS[name]
    launch(world_size, runs.train, runs.flags(llama, data, tmp_path, **settings))
    assert min(reference["grad_norm"]) > runs.CLIP
    assert_agrees(tmp_path, reference)


def _timeout_of_megatrons_groups(argv):
    from megatron.core import parallel_state

    runs.train(argv)
    backend = parallel_state.get_tensor_model_parallel_group()._get_backend(torch.device("cpu"))
    return backend.options._timeout.total_seconds()


def test_one_rank_whose_groups_wait_as_long_as_the_run_says(llama, data, reference, tmp_path):
    settings = {"make_vocab_size_divisible_by": 1, "recompute_granularity": "selective"}
    argv = runs.flags(llama, data, tmp_path, distributed_timeout_minutes=1.5, **settings)
    assert launch(1, _timeout_of_megatrons_groups, argv) == [90]
    assert_agrees(tmp_path, reference)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 8.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
SPACE = runs.embedded_tokenizer().encode(" ", add_special_tokens=False)[0]

MODELS = {
    "qwen2": (
        {"kind": "qwen2", "tie_word_embeddings": False, "max_shard_size": "40KB"},
        TP2 | DISTRIBUTED,
    ),
    "qwen3": ({"kind": "qwen3", "head_dim": 8, "attention_bias": True}, TP2 | SEQUENCE),
    "llama3-rope": ({"head_dim": 16, "rope_parameters": LLAMA3_ROPE, "mlp_bias": True}, CP2),
    "llama-biases-pad-token": (
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": LINEAR_ROPE,
            "pad_token_id": SPACE,
        },
        TP2 | SEQUENCE,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_architecture(name, data, tmp_path):
    options, settings = MODELS[name]
    source, output = runs.write_model(tmp_path / "source", **options), tmp_path / "run"
    launch(2, runs.train, runs.flags(source, data, output, **settings))
    assert_agrees(output, runs.plain_torch(source, data))

    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    for export in ("bema", "model"):
        model, report = type(original).from_pretrained(output / export, output_loading_info=True)
        assert not any(report.values())
        assert model.config.to_diff_dict() == original.config.to_diff_dict()
        assert model.generation_config.eos_token_id == original.generation_config.eos_token_id
