import pytest
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from tests.export.models import fine_tune, publish


@pytest.mark.parametrize("kind", ["whole", "adapter", "merged"])
def test_a_trainers_settings_for_its_evaluations_are_not_shipped(kind, tmp_path):
    model = publish(tmp_path / "source")
    # What ms-swift does before it trains. Both configs get the stop token of its chat template.
    stops = [257, 258]
    model.origin_generation_config = GenerationConfig(do_sample=True, eos_token_id=stops)
    model.generation_config = GenerationConfig(max_new_tokens=64, eos_token_id=stops)
    if kind != "whole":
        model = get_peft_model(model, LoraConfig())
    fine_tune(model).export(tmp_path / "out", merge_adapter=kind == "merged")
    shipped = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (shipped.do_sample, shipped.max_new_tokens, shipped.eos_token_id) == (True, None, stops)
