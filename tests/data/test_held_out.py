"""No held-out example is trained on."""

import re
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.data import DataConfig, load_data
from scale_bema.data.embedded import EOS
from scale_bema.data.held_out import Earlier
from scale_bema.data.loader import Loader
from scale_bema.errors import InputError
from tests.data.helpers import BYTES, marked, tokenizer_with, trained_parts, write_jsonl


def test_held_out_examples_and_their_copies_leave_the_training_set(file):
    path = file(*({"text": f"row {n % 100}"} for n in range(200)))
    data = load_data(DataConfig(train=path), BYTES)
    train, held = [list(map(marked, part)) for part in (data.train, data.eval)]
    assert (len(train), len(held), len({*train, *held})) == (190, 5, 100)
    assert not set(train) & set(held)

    fewer = load_data(DataConfig(train=path, max_eval_examples=2), BYTES)
    assert list(map(marked, fewer.eval)) == held[:2]
    assert fewer.fingerprint == data.fingerprint


def test_one_example_cannot_be_both_trained_on_and_held_out(file):
    with pytest.raises(InputError, match="only one distinct example"):
        load_data(DataConfig(train=file({"text": "ab"}, {"text": "ab"})), BYTES)


def texts(examples):
    return {marked(example) for example in examples}


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=8)] * 2)
def test_no_example_of_data_eval_is_trained_on(tmp_path_factory, trained, held):
    files = {}
    for role, numbers in (("train", trained), ("eval", held)):
        path = tmp_path_factory.getbasetemp() / f"{role}.jsonl"
        files[role] = str(write_jsonl(path, [{"text": f"n{n}"} for n in numbers]))
    if set(trained) == set(held):
        with pytest.raises(InputError, match="also in the training set"):
            load_data(DataConfig(**files), BYTES)
        return
    data = load_data(DataConfig(**files), BYTES)
    trained = [n for n in trained if n not in held] or trained
    assert list(map(marked, data.train)) == [f"n«{n}$»" for n in trained]
    assert list(map(marked, data.eval)) == [f"n«{n}$»" for n in held if n not in trained]


def chat(*contents):
    roles = cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def test_an_answer_that_is_learned_within_another_example_is_not_evaluated(file, tmp_path):
    held = [chat("q", "a"), chat("q", "a", "r", "b"), chat("q", "a", "r", "NEW")]
    rows = [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in held]
    train, held_out = file({"messages": held[1]}), write_jsonl(tmp_path / "eval.jsonl", rows)
    data = load_data(DataConfig(train, str(held_out)), BYTES)
    assert len(data.train) == 1 and [trained_parts(text) for text in texts(data.eval)] == [
        [" NEW$"]
    ]


def test_the_same_chats_are_held_out_whether_or_not_each_makes_several_examples(file):
    path = file(*({"messages": chat(f"<{n}>", "a", "r", "b")} for n in range(60)))
    turns = "{% for m in messages %}{{ m.content }}$,{% endfor %}".replace("$", EOS)
    marks_last = turns.replace("$,", "").replace("{{ m.c", "{{ '!' * loop.last }}{{ m.c")
    found = []
    for template in (turns, marks_last):
        data = load_data(DataConfig(path), tokenizer_with(template))
        train, held = (
            set(re.findall(r"<\d+>", str(texts(part)))) for part in (data.train, data.eval)
        )
        assert not train & held
        found.append((len(data.eval), held))
    assert found == [(3, found[0][1]), (6, found[0][1])]


def test_a_run_that_goes_on_with_changed_rows_holds_out_the_same(file):
    rows = [{"prompt": f"q{n}", "response": "answer"} for n in range(200)]
    before = load_data(DataConfig(file(*rows), max_length=8), BYTES)
    earlier = Earlier(before.fingerprint, before.held_out_rows)
    changed = DataConfig(file({"prompt": "new", "response": "row"}, *rows))
    after = Loader(changed, BYTES, None, earlier).load_in_memory()
    prompts = [{text.split()[0] for text in texts(data.eval)} for data in (before, after)]
    assert len(prompts[0]) == 10 and prompts[0] == prompts[1]


def test_a_glob_may_take_in_the_eval_file(tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    data = load_data(DataConfig(f"{tmp_path}/*.jsonl", f"{tmp_path}/test.jsonl"), BYTES)
    assert (texts(data.train), texts(data.eval)) == ({"t«rain$»"}, {"t«est$»"})


def test_the_same_file_for_both_is_a_request_to_score_the_training_data(file, tmp_path):
    data = load_data(DataConfig(file({"text": "ab"}), f"{tmp_path}/./a.jsonl"), BYTES)
    assert texts(data.train) == texts(data.eval) == {"a«b$»"}
    assert "eval: data.eval is data.train, so nothing is held out." in data.notes
