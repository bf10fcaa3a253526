"""Models other than Llama, whose weights Transformers ties, fuses or renames as it loads them."""

import pytest

from scale_bema.cli.main import main as cli
from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs
from tests.train.test_training import examples, mean_loss

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA_LIKE = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 1}
MODELS = {
    "gpt2": SIZES,
    "gpt_neox": {**SIZES, "intermediate_size": 24},
    "gemma3_text": {**LLAMA_LIKE, "head_dim": 8},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 3},
}


def write_model(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    from scale_bema.data.embedded import embedded_tokenizer

    tokenizer = embedded_tokenizer()
    ids = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ids, **MODELS[kind])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def loss_in_transformers(inputs, folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return mean_loss(model, examples(inputs, "eval")).item()


@pytest.mark.parametrize("kind", MODELS)
def test_the_export_has_the_loss_that_the_trainer_saw(kind, inputs, tmp_path):
    on_ranks(1, write_model, kind, tmp_path / "source")
    more = ["--model", tmp_path / "source", "--steps", 2, "--activation_checkpointing"]
    more += runs.STANDARD
    held_out = runs.run(2, runs.flags(inputs, tmp_path / "run", *more))
    (loss,) = on_ranks(1, loss_in_transformers, inputs, tmp_path / "run/bema")
    assert held_out["bema"] == pytest.approx(loss, abs=1e-5)
    assert abs(held_out["bema"] - held_out["live"]) > 1e-4
    assert cli(["export", str(tmp_path / "run"), "--output_dir", str(tmp_path / "out")]) == 0
    runs.assert_same_weights(tmp_path / "out", tmp_path / "run/bema")
