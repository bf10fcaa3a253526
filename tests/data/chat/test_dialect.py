"""Tool calls, roles and reasoning. The oracle is Transformers' rendering of the usual layout."""

import json

import pytest

from scale_bema.errors import InputError
from tests.data.helpers import (
    load,
    marked,
    published,
    read,
    tokenizer_with,
    trained_parts,
    write_jsonl,
)

CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
KNOWN = "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
CLOSED = KNOWN + "<open>{{ m.role }}:{{ m.content }}" + CALLS + "<end>{% endfor %}"
UNCLOSED = KNOWN + "<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}"
FIRST_CALL_ONLY = CLOSED.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
ADDED = ["<open>", "<end>", "</call>", "<user>", "<assistant>", "<tool>", "</think>"]
FUNCTION = {"name": "dim", "arguments": {"room": "é", "level": 3}}
WRITTEN = 'dim{"room": "é", "level": 3}</call>'


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(*functions):
    return turn("assistant", tool_calls=[{"type": "function", "function": f} for f in functions])


ASK, RESULT, ANSWER = turn("user", "Q"), turn("tool", "RESULT"), turn("assistant", "A")
CHAT = [ASK, calling(FUNCTION), RESULT, ANSWER]


@pytest.fixture
def encode(tmp_path):
    def encode(messages, template=CLOSED, added=ADDED, **row):
        """The marked examples, the tokens that stop generation, and the notes."""
        tokenizer = tokenizer_with(template, added)
        data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, **row}]), tokenizer)
        stops = tokenizer.convert_ids_to_tokens(data.stop_ids[1:])
        text = " | ".join(marked(example, tokenizer) for example in data.train)
        return text, stops, "\n".join(data.notes)

    return encode


def test_the_token_after_a_call_gets_loss_when_it_is_not_eos(encode):
    text, stops, _ = encode(CHAT)
    assert (trained_parts(text), stops) == ([WRITTEN + "<end>", "A<end>"], ["<end>"])


def test_where_no_turn_is_closed_the_next_speakers_token_ends_it(encode):
    thought = turn("assistant", "A</think>")
    text, stops, _ = encode([*CHAT[:3], thought, ASK, calling(FUNCTION)], UNCLOSED)
    assert trained_parts(text) == [WRITTEN + "<tool>", "A</think><user>", WRITTEN + "<tool>"]
    assert stops == ["<user>", "<tool>"]
    assert trained_parts(encode([ASK, thought], UNCLOSED)[0]) == ["A</think>$"]


@pytest.mark.parametrize(
    ("name", "stops", "others"),
    [
        ("glm4moe", ["<|user|>", "<|observation|>"], ["</tool_call>", "<tool_response>"]),
        ("glm4moe_training", ["<|user|>", "<|observation|>"], ["</tool_call>", "<tool_response>"]),
        ("gptoss", ["<|return|>", "<|call|>"], ["<|start|>", "<|end|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"], ["<tool_call|>", '<|"|>']),
        ("qwen2_5_base", ["<|im_end|>"], ["</tool_call>", "<|im_start|>"]),
        ("deepseekv3", ["<｜end▁of▁sentence｜>"], ["<｜tool▁outputs▁begin｜>"]),
    ],
)
def test_published_templates_end_a_call_where_the_model_stops(encode, name, stops, others):
    chat = [*CHAT, ASK, calling(FUNCTION)]
    text, found, _ = encode(chat, published(name), stops + others)
    first, _, last = trained_parts(text)
    assert first.endswith(stops[-1]) and last.endswith(stops[-1]) and found == stops
    assert '"level": 3' in first or "3</arg_value>" in first or "level:3" in first


AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
SPELLINGS = {
    "text": [calling(AS_TEXT), RESULT],
    "twice": [calling(FUNCTION | {"arguments": json.dumps(AS_TEXT["arguments"])}), RESULT],
    "python": [calling(FUNCTION | {"arguments": repr(FUNCTION["arguments"])}), RESULT],
    "flat": [turn("assistant", tool_calls=[FUNCTION]), RESULT],
    "all text": [turn("assistant", tool_calls=json.dumps([{"function": AS_TEXT}])), RESULT],
    "older": [turn("assistant", None, function_call=AS_TEXT), turn("function", "RESULT")],
    "sharegpt": [turn("function_call", json.dumps(FUNCTION)), turn("observation", "RESULT")],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_a_call(encode, spelling):
    text, _, _ = encode([turn("developer", "S"), ASK, *SPELLINGS[spelling], ANSWER])
    usual = tokenizer_with(CLOSED).apply_chat_template([turn("system", "S"), *CHAT], tokenize=False)
    assert text.replace("«", "").replace("»", "") == usual
    assert trained_parts(text) == [WRITTEN + "<end>", "A<end>"]


@pytest.mark.parametrize(
    "change",
    [
        ("c.function.arguments | tojson", "c.function.arguments"),
        ("c.function.arguments | tojson", "'' + c.function.arguments"),
        ("c.function.", "c."),
    ],
)
def test_a_template_gets_calls_in_the_form_that_it_expects(encode, change):
    assert trained_parts(encode(CHAT, CLOSED.replace(*change))[0])[0] == WRITTEN + "<end>"


def test_a_role_that_the_template_names_is_kept(encode):
    template = CLOSED.replace("'system'", "'system', 'developer'")
    assert encode([turn("developer", "S"), ASK, ANSWER], template)[0].startswith("<open>developer")


def test_without_tools_in_the_template_a_sharegpt_call_is_the_answer(encode):
    text, _, _ = encode([ASK, turn("function_call", "{f}")], CLOSED.replace(CALLS, ""))
    assert trained_parts(text) == ["{f}<end>"]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([ASK, turn("narrator", "Q"), ANSWER], CLOSED, "message 2, whose role is 'narrator'"),
        ([turn("critic", "Q"), ANSWER], "{{ raise_exception('No.') }}", "No.*'critic'"),
        (CHAT, CLOSED.replace(", 'tool'", ""), "message 3, whose role is 'tool'"),
        ([ASK, calling(FUNCTION, FUNCTION)], FIRST_CALL_ONLY, "a call of the tool 'dim'"),
        ([ASK, turn("function_call", "dim()")], CLOSED, "message 2: a tool call needs a 'name'"),
    ],
)
def test_a_turn_or_call_that_would_vanish_is_refused(encode, messages, template, message):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1.*{message}"):
        encode(messages, template)


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "qwen3", "qwen3_8", "qwen3_5_nothink_training"]
)
@pytest.mark.parametrize(
    "answer",
    [turn("assistant", "<think>\nWHY\n</think>\n\nA"), turn("assistant", "A", thinking="WHY")],
    ids=["inline", "beside"],
)
def test_the_last_answers_reasoning_gets_loss(encode, name, answer):
    text, _, _ = encode([ASK, answer], published(name))
    assert "WHY\n</think>\n\nA" in trained_parts(text)[0]
    assert text.count("</think>") == 1


@pytest.mark.parametrize(
    ("messages", "name", "row", "lost"),
    [
        ([ASK, ANSWER | {"reasoning_content": "WHY"}], "llama3", {}, "the reasoning of message 2"),
        ([ASK, calling(FUNCTION) | {"content": "TEXT"}], "llama3_1", {}, "the text beside"),
        ([ASK, ANSWER, turn("system", "S"), ASK, ANSWER], "gptoss", {}, "message 3, whose role"),
        ([ASK, ANSWER], "llama3", {"tools": [{"name": "dim"}]}, "the 'tools'"),
    ],
)
def test_what_no_example_could_hold_is_refused(encode, messages, name, row, lost):
    with pytest.raises(InputError, match=f"line 1: the chat template leaves out {lost}"):
        encode(messages, published(name), **row)


def test_what_the_model_does_not_miss_may_be_left_out(encode):
    unlearned = ANSWER | {"reasoning_content": "WHY", "weight": 0}
    chat = [turn("system", "You can call dim."), ASK, unlearned, ASK, ANSWER]
    text, _, _ = encode(chat, published("llama3"), ["<|eot_id|>"], tools=[{"name": "dim"}])
    assert trained_parts(text) == ["A<|eot_id|>"]


def harmony(name, thought=""):
    """What gpt-oss writes after `<|start|>assistant` to call a tool."""
    analysis = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
    call = f' to=functions.{name}<|channel|>commentary json<|message|>{{"x": 1}}<|call|>'
    return analysis + call if thought else call


@pytest.mark.parametrize(("name", "key"), [("get_weather", "thinking"), ("message", "content")])
def test_gpt_oss_learns_each_call_with_its_reasoning(encode, name, key):
    step = [calling({"name": name, "arguments": {"x": 1}}) | {key: "WHY"}, RESULT]
    chat = [ASK, *step, *step, ANSWER, ASK, *step, *step]
    added = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
    text, _, _ = encode(chat, published("gptoss"), added)
    calls, answer = [harmony(name, "WHY")] * 2, "<|channel|>final<|message|>A<|return|>"
    assert list(map(trained_parts, text.split(" | "))) == [[*calls, answer], calls]


def test_a_lost_call_is_refused_even_if_its_name_is_in_the_text(encode):
    with pytest.raises(InputError, match="a call of the tool 'room'"):
        encode([ASK, calling(FUNCTION, FUNCTION | {"name": "room"})], FIRST_CALL_ONLY)


def test_text_that_gemma_4_writes_after_the_result_gets_loss(encode):
    chat = [ASK, calling(FUNCTION) | {"content": "TEXT"}, RESULT, ASK, ANSWER]
    text, _, _ = encode(chat, published("gemma4"), ["<turn|>", "<|tool_response>"])
    call, *others = trained_parts(text)
    assert call.endswith("<|tool_response>") and others == ["TEXT<turn|>", "A<turn|>"]


TEXT, LONE_CALL = turn("assistant", "T"), turn("tool_call", json.dumps(FUNCTION))


def test_calls_in_messages_of_their_own_join_the_turn_before(encode):
    chat = [ASK, TEXT, LONE_CALL, LONE_CALL, RESULT, RESULT, ANSWER]
    assert trained_parts(encode(chat)[0]) == [f"T{WRITTEN * 2}<end>", "A<end>"]
    no_tools = CLOSED.replace(CALLS, "")
    assert trained_parts(encode(chat[:3], no_tools)[0]) == [f"T\n{LONE_CALL['content']}<end>"]
    unweighted = [ASK, TEXT | {"weight": 0}, LONE_CALL]
    assert trained_parts(encode(unweighted)[0]) == [WRITTEN + "<end>"]
    with pytest.raises(InputError, match="message 4, whose role is 'narrator'"):
        encode([*chat[:3], turn("narrator", "N"), ANSWER])


def test_joining_calls_leaves_the_loss_on_the_completion_alone(tmp_path):
    row = {"prompt": [ASK, TEXT, LONE_CALL, RESULT, TEXT], "completion": [LONE_CALL, LONE_CALL]}
    (text,) = read(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer_with(CLOSED, ADDED))
    assert trained_parts(text) == [WRITTEN * 2 + "<end>"]


def test_a_turn_of_reasoning_alone_is_learned_or_refused(encode):
    chat = [ASK, ANSWER, ASK, turn("assistant", reasoning_content="WHY")]
    text, _, _ = encode(chat, published("qwen3"), ["<|im_end|>"])
    assert trained_parts(text)[-1] == "<think>\nWHY\n</think>\n\n<|im_end|>"
    with pytest.raises(InputError, match="the reasoning of message 4"):
        encode(chat)


@pytest.mark.parametrize("arguments", ['{"room": ', "print(1)"])
def test_arguments_that_are_not_json_are_reported(encode, arguments):
    text, _, notes = encode([ASK, calling(FUNCTION | {"arguments": arguments})])
    assert json.dumps(arguments) in text and "arguments are not JSON" in notes
