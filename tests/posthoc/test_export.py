"""`scale-bema export` on a checkpoint that the first release wrote."""

import json

import pytest
from transformers import AutoTokenizer

from scale_bema.averaging.choice import Choice
from scale_bema.posthoc.export import export_checkpoint
from tests import SAMPLES


@pytest.mark.slow
def test_a_base_model_that_trained_on_chats_stops_at_the_end_of_a_turn(tmp_path):
    checkpoint = SAMPLES / "chat-run-v1/run/checkpoints/step-00000002"
    with pytest.warns(UserWarning, match=r"also has <\|user\|>, <\|tool\|>"):
        export_checkpoint(checkpoint, tmp_path, Choice("bema"))
    ids = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    tokens = AutoTokenizer.from_pretrained(tmp_path).convert_ids_to_tokens(ids)
    assert tokens == ["<|endoftext|>", "<|user|>", "<|tool|>"]
