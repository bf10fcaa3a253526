"""The tokens, held-out split and order that commit b974336 gave. Its runs resume only on these."""

import csv
import hashlib
import json
import random

import pytest

from scale_bema.data import DataConfig, load_data
from tests.data.helpers import BYTES, published, tokenizer_with, write_jsonl

WORDS = ["red", "thé", "42", "box,", "falls.", "日本", "a\nb"]
CALL = {"type": "function", "function": {"name": "find", "arguments": {"n": 3}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {}}}
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>"]


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    rng = random.Random(0)

    def text(most=8):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def chat(exchanges):
        return [{"role": role, "content": text()} for role in ("user", "assistant") * exchanges]

    def with_call():
        question, answer = chat(1)
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        return [question, calling, {"role": "tool", "content": text()}, answer]

    monkeypatch.chdir(tmp_path)
    pairs = [{"question": text(), "answer": text(20)} for _ in range(600)]
    write_jsonl(tmp_path / "pairs.jsonl", pairs + pairs[:50])
    write_jsonl(tmp_path / "text.jsonl", [{"text": text(60)} for _ in range(40)])
    system = [{"role": "system", "content": "Be brief."}]
    chats = [{"messages": system * (n % 2) + chat(1 + n % 3)} for n in range(40)]
    write_jsonl(tmp_path / "chats.jsonl", chats)
    calls = [{"messages": with_call(), "tools": [TOOL]} for _ in range(20)]
    write_jsonl(tmp_path / "calls.jsonl", calls)
    with (tmp_path / "alpaca.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[text(), text() * (n % 2), text()] for n in range(40)]
        csv.writer(file, delimiter=";").writerows([["instruction", "input", "output"], *rows])


CASES = {
    "pairs": (None, {"train": "pairs.jsonl"}),
    "cut": (None, {"train": "pairs.jsonl", "max_length": 40, "max_eval_examples": 9}),
    "split": (None, {"train": "text.jsonl", "max_length": 50}),
    "pooled": (None, {"train": ["alpaca.csv", "chats.jsonl"], "eval": "text.jsonl"}),
    "weighted": (None, {"train": ["alpaca.csv", "pairs.jsonl"], "weights": "0.3,0.7"}),
    "llama": ("llama3_2", {"train": "chats.jsonl"}),
    "gemma": ("gemma3", {"train": "chats.jsonl", "max_length": 150}),
    "qwen": ("qwen3", {"train": "chats.jsonl"}),
    "tagged": ("qwen3_training", {"train": "chats.jsonl"}),
    "calls": ("qwen2_5", {"train": "calls.jsonl"}),
}
RECORDED = {
    "pairs": "10dd6f142a6ffdb7",
    "cut": "6da8b7f26b103742",
    "split": "0b8fab1f6bb9fa25",
    "pooled": "78e6295052f206d0",
    "weighted": "1b7df68da44a9a61",
    "llama": "8b3558027c6efc08",
    "gemma": "2bd57557f3ea7779",
    "qwen": "d9356456dad39333",
    "tagged": "691cbc676bbcbe48",
    "calls": "21a01ec418fbbd8a",
}


@pytest.mark.parametrize("case", CASES)
def test_tokens_split_and_order_are_as_recorded(case):
    template, settings = CASES[case]
    tokenizer = tokenizer_with(published(template), TURN_ENDS) if template else BYTES
    data = load_data(DataConfig(**settings), tokenizer)
    stream = [data.train[i] for i in data.order(seed=3).take(5, 2 * len(data.train))]
    examples = [
        (e.tokens.tolist(), e.prompt_len, e.loss_mask.tolist()) for e in (*stream, *data.eval)
    ]
    digest = hashlib.sha256(json.dumps([examples, data.fingerprint]).encode()).hexdigest()
    assert digest[:16] == RECORDED[case]
