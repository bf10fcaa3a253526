import json

import pytest

from scale_bema.errors import InputError
from tests.data.helpers import load, published, read, tokenizer_with, trained_parts, write_jsonl


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


# The user says each answer first, so that searching for its text would find the wrong place.
CHAT = turns("say a", "a", "b?", "b")
TURN = "{% for m in messages %}[{{ m.role }}]"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = TURN + "{{ m.content }}<end>{{ '\\n' }}{% endfor %}" + PROMPT
TAGGED = (
    TURN + "{% if m.role == 'assistant' %}\n  {%- generation -%}\n  {{ m.content }}"
    "{% endgeneration %}\n{% else %}{{ m.content }}{% endif %}<end>{{ '\\n' }}{% endfor %}"
)
USUAL = "[user]say a<end>\n[assistant]«a<end>»\n[user]b?<end>\n[assistant]«b<end>»"
CALL = {"type": "function", "function": {"name": "get_time", "arguments": {"zone": "UTC"}}}
TOOL_CHAT = [
    *turns("time?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "name": "get_time", "content": "RESULT"},
    {"role": "assistant", "content": "noon"},
]


@pytest.fixture
def render(tmp_path):
    def render(row, template=PLAIN, added=("<end>",), wraps=None, **settings):
        path = write_jsonl(tmp_path / "a.jsonl", [row if type(row) is dict else {"messages": row}])
        return " | ".join(read(path, tokenizer_with(template, added, wraps), **settings))

    return render


@pytest.mark.parametrize("template", [PLAIN, TAGGED], ids=["plain", "tagged"])
class TestWithAndWithoutTags:
    def test_loss_falls_on_answers_and_their_end_marker(self, render, template):
        assert render(CHAT, template) == USUAL

    def test_a_last_user_turn_is_left_off(self, render, template):
        assert render([*CHAT, *turns("thanks")], template) == USUAL

    def test_a_conversational_prompt_gets_no_loss(self, render, template):
        expected = USUAL.replace("«a<end>»", "a<end>")
        assert render({"prompt": CHAT[:3], "completion": CHAT[3:]}, template) == expected
        assert render({"prompt": CHAT[:3], "completion": "b"}, template) == expected

    def test_a_turn_of_weight_zero_gets_no_loss(self, render, template):
        chat = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
        assert render(chat, template) == USUAL.replace("«a<end>»", "a<end>")

    def test_a_cut_in_a_user_turn_keeps_the_answers_before_it(self, render, template):
        assert render(CHAT, template, max_length=32) == USUAL.split("\n[user]b")[0]


def test_without_a_template_the_stated_fallback_is_used(render, tmp_path):
    expected = "<s>User: say a\nAssistant:« a$»\nUser: b?\nAssistant:« b$»"
    assert render(CHAT, None, wraps="<s> $A") == expected
    assert render({"messages": CHAT, "tools": [{"name": "f"}]}, None).startswith('Tools: [{"name')
    assert any("no chat template" in note for note in load(tmp_path / "a.jsonl").notes)


def test_a_template_places_bos_itself(render):
    assert render(CHAT, "{{ bos_token }}" + PLAIN, wraps="<s> $A") == "<s>" + USUAL


def test_eos_is_added_when_the_template_ends_a_turn_with_ordinary_text(render):
    assert render(CHAT, added=()) == USUAL.removesuffix("»") + "$»"


def test_eos_after_a_closing_marker_gets_loss_too(render):
    template = TURN + "{{ m.content }}<end>{{ eos_token }}{% endfor %}"
    assert render(turns("q", "a", "r", "b"), template).count("<end>$»") == 2


def test_a_template_that_rewrites_earlier_turns(render):
    template = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    chat = turns("say a", "why|a", "b?", "because|b")
    last = USUAL.replace("«a<end>»", "a<end>").replace("«b", "«because|b")
    assert render(chat, template) == "[user]say a<end>\n[assistant]«why|a<end>» | " + last


def test_what_the_model_must_write_after_the_generation_prompt_gets_loss(render):
    template = PLAIN.replace("{{ m.content", "{{ '<ok>' * (m.role == 'assistant') }}{{ m.content")
    assert render(turns("q", "a"), template) == "[user]q<end>\n[assistant]«<ok>a<end>»"


def test_the_date_in_a_template_is_fixed_so_that_tomorrows_resume_matches(render):
    assert render(CHAT, "{{ strftime_now('%d %b %Y') }}" + PLAIN) == "01 Jan 2025" + USUAL


def test_a_second_template_is_used_for_rows_with_tools(render):
    templates = {"default": PLAIN, "tool_use": "{{ tools[0].name }}" + PLAIN}
    assert render({"messages": CHAT}, templates) == USUAL
    assert render({"messages": CHAT, "tools": [{"name": "f"}]}, templates) == "f" + USUAL


@pytest.mark.parametrize(
    "row",
    [
        {"Messages": json.dumps(CHAT)},
        {"messages": [{"Role": m["role"].title(), "Content": m["content"]} for m in CHAT]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {
            "conversations": [
                {"from": ("human", "gpt")[i % 2], "value": m["content"]} for i, m in enumerate(CHAT)
            ]
        },
    ],
)
def test_other_spellings_of_a_conversation(render, row):
    assert render(row) == USUAL


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ("hello", PLAIN, "must be a list of objects"),
        (["hello"], PLAIN, "message 1: expected an object"),
        ([*CHAT, {"role": "user"}], PLAIN, "message 5: there is no 'content'. Keys found: 'role'"),
        (turns([{"type": "image"}], "a"), PLAIN, "only text can be trained on"),
        (turns("hello"), PLAIN, "no assistant turn"),
        (CHAT, "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (CHAT, "{{ messages[0].content }}", "leaves out the content of the assistant"),
        (CHAT, TAGGED.replace("  {{ m.content }}", "."), "content of the assistant's turns"),
        (CHAT, PLAIN.replace("m.content", "m.content if loop.index is even"), "the user's turns"),
        (TOOL_CHAT, PLAIN, "leaves out a call of the tool 'get_time'"),
    ],
)
def test_a_conversation_that_cannot_be_used_is_refused(render, messages, template, message):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1") as caught:
        render({"messages": messages}, template)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("llama3_2", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
    ],
)
def test_published_templates(render, name, end):
    parts = trained_parts(render(CHAT, published(name), [end]))
    assert parts == [f"a{end}", f"b{end}"]


@pytest.mark.parametrize("tags", ["", "_training"], ids=["plain", "tagged"])
@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "llava_next"])
def test_templates_that_take_content_only_as_a_list_of_parts(render, name, tags):
    text = render(turns("QUESTION", "ANSWER"), published(name + tags), ["<end_of_utterance>"])
    (answer,) = trained_parts(text)
    assert "ANSWER" in answer and "QUESTION" in text.partition("«")[0]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4", "gptoss"])
def test_a_tool_call_gets_loss_and_its_result_does_not(render, name):
    call, answer = trained_parts(render(TOOL_CHAT, published(name), max_length=4096))
    assert "get_time" in call and "UTC" in call and "noon" in answer
    assert "RESULT" not in call + answer and "time?" not in call


def test_generation_tags_give_the_mask_that_transformers_gives(tmp_path):
    tokenizer = tokenizer_with(published("qwen3_training"), ["<|im_end|>"])
    (example,) = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer).train
    theirs = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    assert example.tokens.tolist() == theirs["input_ids"]
    assert [0] * example.prompt_len + example.loss_mask.tolist() == theirs["assistant_masks"]
