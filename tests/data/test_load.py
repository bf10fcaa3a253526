import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data import DataConfig, load_data
from scale_bema.data.embedded import EOS, embedded_texts, embedded_tokenizer
from scale_bema.errors import InputError
from tests.data.helpers import BYTES, load, marked, read, tokenizer_with, write_jsonl

WITH_BOS = tokenizer_with(wraps="<s> $A")


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, {}, "a\n«b$»"),
        ({"prompt": "a:", "completion": " b"}, {}, "a:« b$»"),
        ({"prompt": "a\n", "completion": "b" + EOS}, {}, "a\n«b$»"),
        ({"question": "é", "answer": 0}, {}, "é\n«0$»"),
        ({"instruction": "a", "input": "b", "output": "c"}, {}, "a\n\nb\n«c$»"),
        ({"instruction": "a", "input": "", "output": "c"}, {}, "a\n«c$»"),
        ({"prompt": "a", "response": "b", "text": "cd"}, {}, "a\n«b$»"),
        ({"prompt": "a", "response": "b", "text": "cd"}, {"text_key": "text"}, "c«d$»"),
        ({"My Q": "a", "answer": "b"}, {"prompt_key": "my_q"}, "a\n«b$»"),
        ({"A": "x", "a": "y"}, {"prompt_key": "a", "response_key": "A"}, "y\n«x$»"),
    ],
)
def test_keys_and_joining(file, row, settings, expected):
    assert read(file(row), **settings) == [expected]


def test_each_row_has_its_own_optional_columns(file):
    row = {"instruction": "a", "output": "c"}
    rows = row, row | {"input": "b"}, row | {"loss_mask": 0}, row | {"loss_mask": "[0 1]"}
    assert read(file(*rows)) == ["a\n«c$»", "a\n\nb\n«c$»", "a\n«c$»"]


def test_a_key_that_was_given_is_never_replaced_by_a_guess(file):
    with pytest.raises(InputError, match=r"no key 'q' \(data.prompt_key\). Keys found: 'prompt'"):
        load(file({"prompt": "a", "response": "b"}), prompt_key="q")


@pytest.mark.parametrize(
    ("wraps", "bos"), [(None, ""), ("<s> $A", "<s>"), (f"<s> $A {EOS}", "<s>")]
)
def test_bos_is_added_as_the_tokenizer_does_and_neither_end_is_doubled(file, wraps, bos):
    rows = file({"prompt": "a", "response": "b"}, {"prompt": "<s>a", "response": "b"})
    assert read(rows, tokenizer_with(wraps=wraps)) == [bos + "a\n«b$»", "<s>a\n«b$»"]


def test_a_token_that_spans_the_boundary_belongs_to_the_response(file):
    tokenizer = tokenizer_with(added=[" 42"])
    assert read(file({"prompt": "a: ", "response": "42"}), tokenizer) == ["a:« 42$»"]


def test_a_tokenizer_that_gives_no_offsets(file):
    from transformers import ByT5Tokenizer

    assert read(file({"prompt": "é?", "response": "à"}), ByT5Tokenizer()) == ["é?\n«à</s>»"]


def test_a_tokenizer_without_eos_is_refused(file):
    tokenizer = embedded_tokenizer()
    tokenizer.eos_token = None
    with pytest.raises(InputError, match="no EOS token"):
        load(file({"text": "ab"}), tokenizer)


def test_cut_and_dropped_rows_are_counted_and_located(file):
    pairs = [("a", "bcd"), ("a", "bcdefg"), ("abcde", "f"), ("a", " "), ("", "ab")]
    path = file(*({"prompt": prompt, "response": response} for prompt, response in pairs))
    data = load(path, max_length=6)
    assert [marked(example) for example in data.train] == ["a\n«bcd$»", "a\n«bcde»", "a«b$»"]
    for what, line in [
        ("truncated to 6 tokens (data.max_length), losing 3 response tokens", 2),
        ("dropped because the prompt alone fills 6 tokens (data.max_length)", 3),
        ("dropped for an empty text or response, or no assistant turn", 4),
        ("kept although the prompt is empty", 5),
    ]:
        assert f"train: 1 of 5 rows {what}; the first is {path}, line {line}." in data.notes


@given(st.text("abc é", min_size=1, max_size=40).filter(str.strip), st.integers(2, 12))
@pytest.mark.parametrize("tokenizer", [BYTES, WITH_BOS], ids=["no bos", "bos"])
def test_long_text_has_each_token_predicted_once(tmp_path_factory, tokenizer, text, limit):
    path = write_jsonl(tmp_path_factory.getbasetemp() / "long.jsonl", [{"text": text}])
    pieces = load(path, tokenizer, max_length=limit).train
    whole = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert [token for piece in pieces for token in piece.tokens[1:]] == whole[1:]
    assert all(len(p.tokens) <= limit and p.prompt_len == 1 and p.loss_mask.all() for p in pieces)
    if tokenizer is WITH_BOS:
        assert {piece.tokens[0] for piece in pieces} == {tokenizer.bos_token_id}


LONG = {"prompt": "a", "response": "b" * 2000}
LONG_CHAT = {"messages": [{"role": role, "content": "abc"} for role in ("user", "assistant") * 99]}


@pytest.mark.parametrize("positions", [None, 2003])
def test_by_default_a_row_is_as_long_as_the_model_allows(file, positions):
    (example,) = load(file(LONG), max_positions=positions).train
    assert marked(example) == f"a\n«{'b' * 2000}$»"


@pytest.mark.parametrize("row", [LONG, LONG_CHAT, {"prompt": "a" * 2003, "response": "b"}])
def test_a_longer_row_is_cut_only_on_request(file, row):
    path = file(row)
    with pytest.raises(InputError, match=r"line 1: .* 2,002 positions.*--data.max_length 2002"):
        load(path, max_positions=2002)
    if row in (LONG, LONG_CHAT):
        data = load(path, max_positions=2002, max_length=4096)
        assert 1900 < data.longest <= 2002 and "1 of 1 rows truncated" in " ".join(data.notes)
        assert "lowered from 4,096 to the model's 2,002 positions" in data.notes[0]


def test_plain_text_is_split_at_the_models_positions(file):
    data = load(file({"text": "abcdefg"}), max_positions=4)
    assert list(map(marked, data.train)) == ["a«bcd»", "d«efg»", "g«$»"]


def test_several_sources_are_all_read_each_with_its_own_keys(file, tmp_path):
    (tmp_path / "b.csv").write_text("question,answer\nc,d\n")
    sources = [file({"text": "ab"}), str(tmp_path / "b.csv")]
    data = load_data(DataConfig(train=sources, eval=sources[::-1]), BYTES)
    assert list(map(marked, data.train)) == ["a«b$»", "c\n«d$»"]
    assert list(map(marked, data.eval)) == ["c\n«d$»", "a«b$»"]
    with pytest.raises(InputError, match=r"a\.jsonl \(data.train\) has no usable row"):
        load_data(DataConfig(train=[sources[1], file({"text": ""})]), BYTES)


def test_a_bad_eval_file_is_found_before_the_training_set_is_read(file, tmp_path):
    config = DataConfig(train=file({"text": "ab"}, {}), eval=str(tmp_path / "eval.jsonl"))
    with pytest.raises(InputError, match=r"no file or folder .*eval\.jsonl"):
        load_data(config, BYTES)
    write_jsonl(tmp_path / "eval.jsonl", [{"body": "ab"}])
    with pytest.raises(InputError, match=r"eval\.jsonl, line 1: cannot tell what to train on"):
        load_data(config, BYTES)


def test_the_fingerprint_follows_tokens_masks_and_order_but_not_the_file(file, tmp_path):
    one, two = {"prompt": "a ", "response": "b c"}, {"prompt": "d", "response": "e"}
    same_tokens = {"prompt": "a b ", "response": "c"}
    versions = [(one, two), (two, one), (one,), (same_tokens, two)]
    prints = [load(file(*rows)).fingerprint for rows in versions]
    assert len(set(prints)) == 4
    (tmp_path / "b.csv").write_text("Prompt;Response\na ;b c\nd;e\n")
    assert load(tmp_path / "b.csv").fingerprint == prints[0]
    # Checkpoints store it, so a change to how it is computed needs a new version number.
    assert prints[0] == "1-20d0e927bfe9b302f5f5e15b48e0ec99"


def test_the_default_is_short_passages_of_pythons_help():
    data = load_data(DataConfig(), BYTES)
    lengths = [len(example.tokens) for example in data.train]
    assert len(lengths) > 1000 and 110 < sum(lengths) / len(lengths) <= 128 and max(lengths) <= 128
    assert len(data.eval) > 50
    assert "Assert statements are a convenient way" in " ".join(embedded_texts())


@given(st.text())
def test_the_embedded_tokenizer_has_one_token_a_byte(text):
    ids = BYTES(text)["input_ids"]
    assert len(ids) == len(text.encode())
    assert BYTES.decode(ids) == text


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [None, "llama", "qwen2"])
def test_the_embedded_tokenizer_survives_saving_beside_a_model(tmp_path, model_type):
    from transformers import AutoConfig, AutoTokenizer

    embedded_tokenizer().save_pretrained(tmp_path)
    if model_type:
        AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    text = f"Naïve  text , isn't it?\n{EOS}"
    assert loaded(text)["input_ids"] == BYTES(text)["input_ids"]
    assert loaded.decode(loaded(text)["input_ids"]) == text
    assert (len(loaded), loaded.eos_token_id, loaded.pad_token_id) == (258, 256, 257)


@pytest.mark.slow
def test_another_process_gets_the_same_data_and_imports_only_what_it_needs():
    script = (
        "import sys; from scale_bema.data import DataConfig\n"
        "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)\n"
        "from scale_bema.data import embedded, load_data\n"
        "print(load_data(DataConfig(), embedded.embedded_tokenizer()).fingerprint)\n"
        "assert 'datasets' not in sys.modules"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)
    assert output.decode().strip() == load_data(DataConfig(), BYTES).fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 1}, "data.max_length must be a whole number of at least 2"),
        ({"max_length": 8.5}, "data.max_length"),
        ({"encoding": "utf-9"}, "data.encoding is 'utf-9', which is no text encoding"),
        ({"encoding": "rot13"}, "no text encoding"),
        ({"max_eval_examples": 0}, "data.max_eval_examples"),
        ({"max_eval_examples": True}, "data.max_eval_examples"),
        ({"train": ""}, "data.train must be a non-empty string"),
        ({"train": []}, "data.train must be a non-empty string"),
        ({"eval": ["a", " "]}, "data.eval must be a non-empty string"),
        ({"text_key": "t"}, "data.train names no data"),
        ({"train": "a", "text_key": "t", "response_key": "r"}, "different kinds of row"),
        ({"train": "a", "prompt_key": "t", "response_key": "t"}, "are both 't'"),
    ],
)
def test_bad_settings_are_refused_when_built(settings, message):
    with pytest.raises(InputError, match=message):
        DataConfig(**settings)
