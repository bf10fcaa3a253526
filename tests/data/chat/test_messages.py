"""Rows as other trainers take them: loss marks, further columns, and content in parts."""

import csv
import json

import pytest

from scale_bema.errors import InputError
from tests.data.helpers import load, read, tokenizer_with, write_jsonl

TOKENIZER = tokenizer_with(
    "{{ mood if mood is defined }}{% for m in messages %}[{{ m.role[0] }}]"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{{ '[a]' if add_generation_prompt }}"
)
ASK = {"role": "user", "content": "q"}
FIRST_MASKED = "[u]q$[a]no$[u]q$[a]«yes$»"


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def corrected(first):
    return {"messages": [ASK, first, ASK, answer("yes")]}


@pytest.fixture
def texts(tmp_path):
    return lambda *rows: read(write_jsonl(tmp_path / "a.jsonl", rows), TOKENIZER)


def test_each_spelling_of_a_masked_turn(texts):
    keys = ["weight", "loss", "loss_mask", "step_loss_mask", "Loss_Weight", "train", "training"]
    marks = [{key: no} for key in keys for no in (0, 0.0, False, "0", "False")] + [{"masked": True}]
    rows = [corrected(answer("no", **mark)) for mark in marks]
    rows.append(corrected(answer([{"type": "text", "text": "no", "train": False}])))
    rows += [corrected(answer("no")) | {"loss_mask": m} for m in ([0, 0, 0, 1], "[0, 1]")]
    assert texts(*rows) == [FIRST_MASKED] * len(rows)


def test_marks_that_change_nothing(texts):
    question = ASK | {"step_loss_mask": 1, "loss_weight": 0.0}
    row = {"messages": [question, answer("yes", weight=1.0, loss=None, masked=False, train="")]}
    assert texts(row) == ["[u]q$[a]«yes$»"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (corrected(answer("no", weight=0.5)), "message 2: 'weight' must be 0 or 1, not 0.5"),
        (corrected(answer("no", weight=1, loss=False)), "message 2: its marks disagree"),
        (corrected(answer([{"text": "n", "train": 0}, {"text": "o"}])), "marks disagree"),
        (corrected(answer("no", train_detail=[{"train": False}])), "marks parts of a turn"),
        ({"messages": [ASK | {"train": True}, answer("a")]}, "only answers can have"),
        (corrected(answer("no")) | {"loss_mask": [0, 1, 1]}, "each of the 4 messages"),
        (corrected(answer([{"type": "image_url", "value": "a.png"}])), "only text"),
        (corrected(answer("no")) | {"history": [["q"]]}, "'history' must hold pairs"),
        (corrected(answer("no")) | {"chat_template_kwargs": "fast"}, "must be an object"),
        (corrected(answer("no")) | {"chat_template_kwargs": {"tokenize": 1}}, "set 'tokenize'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(texts, row, cause):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1.*{cause}"):
        texts(row)


def test_a_system_column_in_any_row_unless_a_message_overrides_it(texts):
    chat, own = [ASK, answer("a")], {"role": "system", "content": "own"}
    rows = [{"messages": chat}, {"messages": chat, "system": ""}, {"messages": chat, "System": "s"}]
    plain = "[u]q$[a]«a$»"
    expected = [plain, plain, "[s]s$" + plain, "[s]own$" + plain]
    assert texts(*rows, {"messages": [own, *chat], "system": "s"}) == expected


def test_a_system_prompt_or_history_makes_conversations_of_all_pairs(texts, tmp_path):
    empty = {"instruction": "q", "input": "x", "output": "a", "system": "", "history": []}
    assert texts(empty) == ["q\n\nx\n«a$»"]
    filled = empty | {"system": "s", "history": [["h", "i"]]}
    expected = ["[u]q\n\nx$[a]«a$»", "[s]s$[u]h$[a]«i$»[u]q\n\nx$[a]«a$»"]
    assert texts(empty, filled) == expected
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([empty, empty.values(), filled.values()])
    data = load(tmp_path / "a.csv", TOKENIZER)
    assert read(tmp_path / "a.csv", TOKENIZER) == expected
    assert "system prompt from 'system', history from 'history'." in "\n".join(data.notes)


def test_template_variables_are_each_rows_own(texts):
    given = [{"mood": "A"}, {"mood": None}, '{"mood": "B"}', "{'mood': 'C'}", None]
    rows = [corrected(answer("no", weight=0)) | {"chat_template_kwargs": each} for each in given]
    assert texts(*rows) == [mood + FIRST_MASKED for mood in ("A", "", "B", "C", "")]


def test_content_in_parts_as_in_llama_factory_v1(texts):
    call = json.dumps({"name": "f", "arguments": {"x": 1}})
    values = {"reasoning": "why", "text": "so", "tool_call": call}
    parts = [{"type": kind, "value": value, "text": None} for kind, value in values.items()]
    question = ASK | {"content": [{"type": "text", "value": "q"}], "loss_weight": 0.0}
    row = {"messages": [question, answer(parts, loss_weight=1.0)]}
    assert texts(row) == [f"[u]q$[a]«(why)so{call}$»"]


@pytest.mark.parametrize("role", ["asistant", "Assistent", "assitant", "assistant:"])
def test_a_misspelt_assistant_is_not_left_out_of_the_loss(texts, role):
    with pytest.raises(InputError, match=r"line 1.*would get no loss"):
        texts({"messages": [ASK, {"role": role, "content": "a"}, ASK, answer("b")]})
