"""A run on chats under the first encoding, stopped at step 2 of 6, with a split of its own.

Its rows are of six kinds in turn: plain; a call and its result; arguments as text; two that differ
only in a developer's turn; a ShareGPT call; an unknown role. Each asks "Row N?", and `rows.json`
has the N of the examples that the run trained on and held out.
"""

import json
import shutil
from contextlib import redirect_stdout
from io import StringIO

import pytest
from transformers import AutoTokenizer

from scale_bema.cli.main import main
from tests import SAMPLES
from tests.engines.deepspeed.launch import on_ranks
from tests.train.runs import curve, launch, run

SAMPLE = SAMPLES / "chat-run-v1"


def said_by(argv, cwd):
    with redirect_stdout(StringIO()) as output:
        error = launch(argv, cwd)
    return f"{output.getvalue()}{error}"


@pytest.mark.slow
def test_it_goes_on_twice_refuses_other_data_and_its_exports_stop(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    flags, rows = ["--config", "run/config.yaml"], (copy / "train.jsonl").read_text()

    def attempt(text):
        (copy / "train.jsonl").write_text(text)
        return on_ranks(1, said_by, flags, copy)[0]

    assert "training data differs" in attempt(rows.replace("Row 0?", "Row 0!"))
    said = attempt(rows)
    assert "keeps its order and its held-out" in said and "stopped at step 4" in said
    # The first encoding could not see this change.
    assert "training data differs" in attempt(rows.replace("Be kind", "Be rude"))
    (copy / "train.jsonl").write_text(rows)
    run(1, flags, copy)
    assert list(curve(copy / "run", "train/loss")) == [1, 2, 3, 4, 5, 6]

    assert main(["export", str(copy / "run"), "--output_dir", str(copy / "out")]) == 0
    tokenizer = AutoTokenizer.from_pretrained(copy / "model")
    for folder in ("run/model", "run/bema", "out"):
        ids = json.loads((copy / folder / "generation_config.json").read_text())["eos_token_id"]
        assert tokenizer.convert_ids_to_tokens(ids) == ["<|endoftext|>", "<|user|>", "<|tool|>"]
