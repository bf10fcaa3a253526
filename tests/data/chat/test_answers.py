"""Each answer is trained once, after the prompt that Transformers gives the model in use."""

import json
import random
import re
from itertools import count

import pytest

from scale_bema.data.chat import answers
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.rows import Row, Schema
from scale_bema.data.tokenization import RowTokenizer
from scale_bema.errors import InputError
from tests.data.helpers import published, tokenizer_with

ADDED = ["<end>", "<|im_end|>", "<|end|>", "<|call|>", "<|return|>", "<|user|>", "<|observation|>"]
BODY = "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
LOOP = "{% for m in messages %}[{{ m.role }}]" + BODY + "<end>{% endfor %}"
PLAIN = LOOP + "{{ '[assistant]' if add_generation_prompt }}"
OWN = {
    "plain": PLAIN,
    "numbered": PLAIN.replace("[{{", "{{ loop.index if m.role == 'user' }}[{{"),
    "tagged in two": PLAIN.replace(
        BODY + "<end>",
        "{% if m.role == 'assistant' %}{% generation %}" + BODY + "{% endgeneration %}"
        "{% generation %}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}",
    ),
    # As Mistral's, which also writes a space between the prompt and the answer.
    "system last": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %} " + BODY
        + "<end>{% else %}[INST]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]{% endif %}{% endfor %}"
    ),
    "closed reasoning": LOOP + "{{ '[assistant]<think></think>' if add_generation_prompt }}",
}  # fmt: skip
REASONING = ["qwen3", "qwen3_training", "qwen3_5_think", "gptoss", "glm4moe"]


def tokenizer_for(name):
    return tokenizer_with(OWN.get(name) or published(name), ADDED)


def random_chat(seed, rounds, reasons=False):
    """Each text is a word of its own. Those of answers start with A."""
    rng, numbers = random.Random(seed), count(1000)

    def turn(role, **more):
        if role == "assistant":
            more |= {"weight": 0} if rng.random() < 0.2 else {}
            more |= {"reasoning_content": word("A")} if reasons and rng.random() < 0.5 else {}
        return {"role": role, "content": word(role[0].upper())} | more

    def word(letter):
        return f"{letter}{next(numbers)}"

    chat = [turn("system")]
    for _ in range(rounds):
        chat.append(turn("user"))
        for _ in range(rng.randrange(3)):
            call = {"type": "function", "function": {"name": "f", "arguments": {"x": word("A")}}}
            chat += [turn("assistant", content="", tool_calls=[call]), turn("tool")]
        chat.append(turn("assistant"))
    return chat


def formatter_of(chat, tokenizer, max_length=None):
    row = Row("row", {"messages": chat})
    return RowFormatter(Schema("chat", ("messages",)), tokenizer, lambda: [row], max_length), row


def texts_of(chat, tokenizer, max_length=None):
    formatter, row = formatter_of(chat, tokenizer, max_length)
    return formatter.format(row)


def words(text):
    return re.findall(r"[ASUT]\d{4}", text)


@pytest.mark.parametrize("name", [*OWN, *REASONING])
def test_each_answer_is_trained_once_after_its_own_prompt(name):
    tokenizer, chat = tokenizer_for(name), random_chat(name, 6, reasons=name in REASONING)
    rows = texts_of(chat, tokenizer)
    trained = [(w, row) for row in rows for a, b in row.spans for w in words(row.text[a:b])]
    answers = [i for i, m in enumerate(chat) if m["role"] == "assistant" and "weight" not in m]
    assert sorted(w for w, _ in trained) == sorted(words(json.dumps([chat[i] for i in answers])))
    for turn in answers:
        prompt = tokenizer.apply_chat_template(
            chat[:turn], tokenize=False, add_generation_prompt=True
        )
        text = dict(trained)[words(json.dumps(chat[turn]))[0]].text
        assert undated(text).startswith(undated(prompt))
    assert (len(rows) == 1) == (name in ("plain", "numbered", "tagged in two", "qwen3_training"))


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d", "", text)


def test_an_answer_that_is_joined_to_its_prompt_keeps_its_own_start():
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    (row,) = texts_of(chat, tokenizer_for("system last"))
    assert (row.text, row.spans) == ("[INST]s u[/INST] a<end>", [(17, 23)])


@pytest.mark.parametrize("prompt", ["", "[assistant]<think>\n", "[assistant] "])
def test_a_prompt_that_differs_harmlessly_leaves_a_chat_whole(prompt):
    chat = random_chat(0, 3)
    tokenizer = tokenizer_with(LOOP + "{{ " + repr(prompt) + " if add_generation_prompt }}", ADDED)
    assert texts_of(chat, tokenizer) == texts_of(chat, tokenizer_for("plain"))


@pytest.mark.parametrize("name", ["plain", "system last", "qwen3", "gptoss"])
def test_skipping_turns_keeps_what_cutting_the_whole_would_keep(name):
    tokenizer, chat = tokenizer_for(name), random_chat(1, 8, reasons=name in REASONING)

    def cut(rows, limit):
        encoded = (example for _, example in RowTokenizer(tokenizer).encode(rows))
        ends = ((ids, mask, mask.rfind(1, 0, limit) + 1) for ids, mask in encoded)
        return [(ids[:end], mask[:end]) for ids, mask, end in ends if end]

    whole = texts_of(chat, tokenizer)
    for limit in (30, len(whole[-1].text) // 3):
        rows = texts_of(chat, tokenizer, limit)
        assert rows[-1].skipped and cut(rows, limit) == cut(whole, limit)
    assert texts_of(chat, tokenizer, len(whole[-1].text) * 2) == whole


@pytest.mark.parametrize("name", ["plain", "numbered", "tagged in two"])
def test_the_messages_rendered_grow_linearly_and_not_beyond_the_cut(name, monkeypatch):
    tokenizer, rendered = tokenizer_for(name), []
    apply = type(tokenizer).apply_chat_template

    def counting(self, messages, **options):
        rendered.append(len(messages))
        return apply(self, messages, **options)

    def work(rounds, max_length):
        rendered.clear()
        texts_of(random_chat(0, rounds), tokenizer, max_length)
        return sum(rendered)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counting)
    assert work(60, None) < 4 * work(20, None)
    assert work(60, 200) == work(20, 200)


def test_examples_that_would_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr(answers, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"row: .*more than 1,000 characters"):
        texts_of(random_chat(0, 8), tokenizer_for("system last"))
