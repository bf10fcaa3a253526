"""A run on chats, stopped at step 2 of 6, whose release got the tokens of tool calls wrong."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from scale_bema.cli.main import main
from tests import SAMPLES
from tests.engines.deepspeed.launch import on_ranks
from tests.train.runs import curve, launch, run

SAMPLE = SAMPLES / "chat-run-v1"


@pytest.mark.slow
def test_it_is_told_how_to_go_on_does_so_and_its_exports_stop(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    flags, rows = ["--config", "run/config.yaml"], copy / "train.jsonl"
    # Every seventh row has a role that the template leaves out, for which it is now refused.
    lines = rows.read_text().splitlines(keepends=True)
    assert "--resume_from" in str(on_ranks(1, launch, flags, copy)[0])
    rows.write_text("".join(line for number, line in enumerate(lines) if number % 7 != 6))
    assert "give --resume_from" in str(on_ranks(1, launch, flags, copy)[0])

    run(1, [*flags, "--resume_from", "run", "--output_dir", "next", "--exit_after_steps", 9], copy)
    assert list(curve(copy / "next", "train/loss")) == [3, 4, 5, 6]

    assert main(["export", str(copy / "run"), "--output_dir", str(copy / "out")]) == 0
    tokenizer = AutoTokenizer.from_pretrained(copy / "model")
    for folder in ("next/model", "next/bema", "out"):
        ids = json.loads((copy / folder / "generation_config.json").read_text())["eos_token_id"]
        assert tokenizer.convert_ids_to_tokens(ids) == ["<|endoftext|>", "<|user|>", "<|tool|>"]
