"""Runs a tokenizer's chat template. Nothing declares a template's ways, so samples show them."""

import inspect
import json
import re
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

from scale_bema.data.chat.messages import (
    CALL_ROLES,
    Message,
    arguments_of,
    function_of,
    is_masked,
    read_calls,
)
from scale_bema.data.rows import show_keys
from scale_bema.data.tokenization import Span, stop_tokens
from scale_bema.errors import InputError

# JOINED data.chat.template:
# Runs a tokenizer's chat template. Nothing declares a template's ways, so samples show them.

Tools = list[Any] | None

FALLBACK_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
)

# Samples, with text that no dataset holds and that a template passes through as it is.
MARK, TAG_MARK = "7f3a9c1e5d2b8064", "5b0e7c1d9a3f4e62"
SYSTEM = {"role": "system", "content": "d84f3b0a"}
QUESTION = {"role": "user", "content": "a51c0e7d"}
ANSWER = {"role": "assistant", "content": "b62d1f8e"}
ARGUMENTS = {"word": MARK}
CALL: dict[str, Any] = {
    "id": "a1b2c3d4e",  # Mistral's template demands nine characters.
    "type": "function",
    "function": {"name": "look_up", "arguments": ARGUMENTS},
}
RESULT = {"role": "tool", "name": "look_up", "tool_call_id": CALL["id"], "content": "c73e2a9f"}
PARAMETERS = {"type": "object", "properties": {}}
TOOL = {"type": "function", "function": {"name": MARK, "description": "", "parameters": PARAMETERS}}

GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")

# Some templates print today's date. The tokens would then differ on resume, or between ranks.
DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DATE = datetime(2025, 1, 1)
DATE_TEST = re.compile(r"\bstrftime_now\s+is\b")


def prints_the_date(tokenizer: Any) -> bool:
    """Whether a template can get at the date in a way that `DATE_CALL` does not catch."""
    given = tokenizer.chat_template or ""
    templates = given.values() if isinstance(given, dict) else [given]
    return any("strftime_now" in DATE_TEST.sub("", DATE_CALL.sub("", t)) for t in templates)


class ChatTemplate:
    """A tokenizer's chat template, or the fallback, with a row's `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, with_tools: bool, variables: dict[str, Any]) -> None:
        options = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        if taken := sorted(variables.keys() & {*options, "self", "messages", "conversations"}):
            raise InputError(
                f"chat_template_kwargs is for the template's variables, and cannot set "
                f"{show_keys(taken)}."
            )
        self._tokenizer, self._variables = tokenizer, variables
        self.is_fallback = not tokenizer.chat_template
        source = FALLBACK_TEMPLATE
        if not self.is_fallback:
            source = tokenizer.get_chat_template(tools=[] if with_tools else None)
        source = DATE_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source)
        self.source, tags = GENERATION_TAG.subn(rf"\1 print '{TAG_MARK}' \2", source)
        self.has_tags = tags > 0

        # Templates of models that also take images loop over a content's parts, and render a plain
        # string as nothing.
        self._as_parts = False
        self.dropped_roles = self._dropped_roles()
        if self.dropped_roles != []:
            self._as_parts = True
            if self._dropped_roles() == []:
                self.dropped_roles = []
            else:
                self._as_parts = False

        before, _, after = self.try_render([QUESTION, ANSWER]).partition(ANSWER["content"])
        self.answer_ending = after.rstrip()
        asked, prompted = self.try_render([QUESTION]), self.try_render([QUESTION], prompted=True)
        self.writes_after_prompt = bool(before) and prompted not in (asked, before)
        """Whether the model must write something before an answer's content, such as `<think>`."""

    def render(self, messages: list[Message], tools: Tools = None, prompted: bool = False) -> str:
        """The text. With `prompted`, it is the prompt for the answer that comes next."""
        return self._apply(messages, tools, prompted).replace(TAG_MARK, "")

    def try_render(
        self, messages: list[Message], tools: Tools = None, prompted: bool = False
    ) -> str:
        """The same, or "" if the template refuses the messages."""
        try:
            return self.render(messages, tools, prompted)
        except InputError:
            return ""

    def render_tagged(
        self, messages: list[Message], tools: Tools, prompted: bool
    ) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the template wraps in generation tags."""
        pieces = self._apply(messages, tools, prompted).split(TAG_MARK)
        spans, position = [], 0
        for outside, inside in zip(pieces[:-1:2], pieces[1:-1:2], strict=False):
            start = position + len(outside)
            position = start + len(inside)
            spans.append((start, position))
        return "".join(pieces), spans

    def _apply(self, messages: list[Message], tools: Tools, prompted: bool) -> str:
        if not messages:  # A chat may start with an answer.
            return ""
        given = messages
        if self._as_parts:
            given = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._tokenizer.apply_chat_template(
                given,
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=prompted,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            if prompted:  # One that was written only for training may demand an answer.
                answered = self._apply([*messages, ANSWER], tools, prompted=False)
                return answered.rpartition(ANSWER["content"])[0]
            raise InputError(f"the chat template cannot take this row: {error}") from error

    def _dropped_roles(self) -> list[str] | None:
        """The roles whose content the template leaves out of a sample. None if it raises."""
        # Twice, for a template that takes the first message to be the system's.
        text = self.try_render([QUESTION, ANSWER] * 2)
        return [m["role"] for m in (QUESTION, ANSWER) if m["content"] not in text] if text else None


# JOINED data.chat.dialect:
# Rewrites a conversation in the terms that one chat template understands.

RESULT_ROLES = "observation function function_response tool_response tool_result ipython"
STANDARD_ROLES = {"developer": "system"} | dict.fromkeys(RESULT_ROLES.split(), "tool")

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK, END_THINK = "<think>", "</think>"
HIDDEN_END_THINK = "</th\ue000nk>"
"""Stands for `</think>` while a template runs. It is as long, so that no position moves."""


class CallStyle(NamedTuple):
    """One way to hand a template a turn with tool calls."""

    arguments_as_text: bool
    empty_content: str | None
    nested: bool
    """Whether a call's name and arguments are under the key `function`."""

    def write(self, turn: Message) -> Message:
        calls = [self._call(call) for call in turn["tool_calls"]]
        return turn | {"content": turn["content"] or self.empty_content, "tool_calls": calls}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function, arguments = function_of(call), arguments_of(call)
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = function | {"arguments": arguments}
        if not self.nested:
            return {key: call[key] for key in call if key != "function"} | function
        return (call if "function" in call else call | {"type": "function"}) | {
            "function": function
        }


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Templates spell 'function' as a key of calls, not as a role.
        spelled = set(re.findall(r"""["'](\w+)["']""", template.source)) - {"function"}
        self._roles = {role: to for role, to in STANDARD_ROLES.items() if role not in spelled}

        turn = ANSWER | {"content": "", "tool_calls": [CALL]}
        styles = map(CallStyle._make, product((False, True), ("", None), (True, False)))
        self._styles = [style for style in styles if self._writes_as_json(style.write(turn))]
        self.sample_call = self._styles[0].write(turn) if self._styles else None
        """An assistant's turn that calls a tool, if the template can write one."""

        keys = (key for key in REASONING_KEYS if MARK in self._sample(ANSWER | {key: MARK}))
        self._reasoning_key = next(keys, None)
        text = self._sample(ANSWER | {"content": f"{THINK}{MARK}{END_THINK}{ANSWER['content']}"})
        _, _, answer = text.partition(QUESTION["content"])
        strips = bool(answer) and MARK not in answer and END_THINK not in answer
        opens = template.try_render([QUESTION], prompted=True).rstrip().endswith(THINK)
        opens = opens and END_THINK not in self._sample(ANSWER)
        self._reasons_in_content = (strips or opens) and not self._reasoning_key
        self._adds_own_reasoning = answer.count(END_THINK) > 1

    def translate(self, where: str, messages: list[Message]) -> dict[int, Message]:
        """The turns, by the number of the first message of each.

        A call that is a message of its own joins the assistant's turn before it, unless only one
        of them is to get a loss.
        """
        turns: dict[int, Message] = {}
        last = 0
        for number, message in enumerate(messages, 1):
            turn = self._with_known_role(message, f"{where}, message {number}")
            if message["role"] in CALL_ROLES and last and _continues(turns[last], turn):
                turns[last] = _joined(turns[last], turn)
            else:
                last, turns[number] = number, turn
        for number, turn in turns.items():
            if turn["role"] == "assistant":
                turns[number] = self._with_calls(self._with_reasoning(turn))
        return turns

    def with_reasoning_kept(self, answer: Message) -> Message:
        """An example's last answer, for a template that strips even that one's reasoning.

        Its rendering may hold `HIDDEN_END_THINK`. Earlier answers are left to the template: in
        use, the model sees them stripped.
        """
        reasoning, content = separate_reasoning(answer), answer["content"] or ""
        if not (self._reasons_in_content and (reasoning or END_THINK in content)):
            return answer
        if END_THINK not in content:
            content = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"
        elif THINK not in content:  # The generation prompt had it.
            content = f"{THINK}\n{content}"
        return answer | {"content": content.replace(END_THINK, HIDDEN_END_THINK)}

    def _sample(self, answer: Message) -> str:
        return self._template.try_render([QUESTION, answer])

    def _writes_as_json(self, turn: Message) -> bool:
        """False too for a template that expects text, and prints an object as Python does."""
        text = self._sample(turn)
        return MARK in text and repr(ARGUMENTS) not in text

    def _with_known_role(self, message: Message, where: str) -> Message:
        role = message["role"]
        if role not in CALL_ROLES:
            return message | {"role": self._roles.get(role, role)}
        if not self._styles:  # Then the call's JSON is the answer.
            return message | {"role": "assistant"}
        thought, mark, text = message["content"].rpartition(END_THINK)
        calls = [{"type": "function", "function": function_of(c)} for c in read_calls(text, where)]
        return message | {"role": "assistant", "content": thought + mark, "tool_calls": calls}

    def _with_calls(self, turn: Message) -> Message:
        if "tool_calls" not in turn or not self._styles:
            return turn
        best = self._styles[0]
        as_given = best._replace(nested="function" in turn["tool_calls"][0])
        return (as_given if as_given in self._styles else best).write(turn)

    def _with_reasoning(self, turn: Message) -> Message:
        if not self._reasoning_key:
            return turn
        reasoning, content = separate_reasoning(turn), turn["content"]
        if self._adds_own_reasoning and END_THINK in content and not reasoning:
            thought, _, answer = content.partition(END_THINK)
            reasoning, content = thought.replace(THINK, "", 1).strip(), answer.lstrip("\n")
        return turn | {"content": content} | ({self._reasoning_key: reasoning} if reasoning else {})


def _continues(turn: Message, call: Message) -> bool:
    return turn["role"] == "assistant" and is_masked(turn) == is_masked(call)


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    for key in ("content", *REASONING_KEYS):
        if texts := [str(turn[key]) for turn in (first, second) if turn.get(key)]:
            joined[key] = "\n".join(texts)
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined | {"tool_calls": calls} if calls else joined


def separate_reasoning(turn: Message) -> str:
    """The reasoning that a turn holds beside its content."""
    values = (turn.get(key) for key in REASONING_KEYS)
    return next((value for value in values if value and isinstance(value, str)), "")


# JOINED data.chat.turn_ends:
# The tokens with which a model ends its turn under one chat template.

Marked = tuple[str, list[Span]]
"""A text, and the parts of it that get a loss."""


class TurnEnds:
    """Tells an end of turn from other added tokens, such as `</tool_call>`, by rendering samples.

    Some templates, such as GLM's, close no turn: the model stops by opening the next speaker's.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Any, sample_call: Message | None) -> None:
        self._template, self._eos = template, tokenizer.eos_token
        self._added = tuple(sorted(stop_tokens(tokenizer), key=len, reverse=True))
        added = "|".join(map(re.escape, self._added))
        self._token = re.compile(rf"\s*({added})")
        self._next_eos = re.compile(rf"\s*(?:{added})?{re.escape(self._eos)}")

        alone = template.try_render([QUESTION, ANSWER])
        self._unclosed = alone.rstrip().endswith(ANSWER["content"])
        last, _ = self._closing(alone)
        earlier, opener = self._closing(template.try_render([QUESTION, ANSWER, QUESTION]))
        self._ends = tuple(filter(None, (self._eos, last, earlier)))
        self._after_call = self._call_end(sample_call, opener) if sample_call else ""
        self._ends += (self._after_call,) if self._after_call else ()

        # gpt-oss closes earlier answers with the token that also closes its reasoning.
        reasoned = template.try_render([QUESTION, ANSWER | dict.fromkeys(REASONING_KEYS, MARK)])
        within = reasoned.partition(MARK)[2].partition(ANSWER["content"])[0]
        self.stop_tokens = [token for token in self._ends if token not in within]
        """Those at which generation must stop."""

    def whole_turn(self, text: str, span: Span, calls: bool = False) -> Span:
        """`span` up to the token that ends its turn, and no further: the model learns to stop."""
        start = span[0]
        end = self._past_token(text, self._past_closing(text, *span))
        following = self._token.match(text, end)
        if following and following[1] in self._ends and not self._is_ended(text[start:end]):
            end = following.end()
        if calls and self._after_call:
            # What opens the tool's result is written by the program that runs the tool.
            before, token, rest = text[start:end].rpartition(self._after_call)
            end = start + len(before + token) if token and rest.strip() else end
        return start, end

    def close(self, text: str, spans: list[Span], calls: bool) -> Marked:
        """Ends a last turn, which lacks the next speaker's token that might have ended it."""
        start, end = spans[-1]
        closing = self._after_call if calls else ""
        closing = closing or (self._eos if self._unclosed else "")
        if text[end:].strip() or closing in text[start:end] or self._is_ended(text[start:end]):
            return text, spans
        return text[:end] + closing, [*spans[:-1], (start, end + len(closing))]

    def ends_with_token(self, text: str) -> bool:
        return text.rstrip().endswith(self._added)

    def _past_closing(self, text: str, start: int, end: int) -> int:
        """`end`, moved past what the template writes to close an answer."""
        if eos := self._next_eos.match(text, end):
            return eos.end()
        if self.ends_with_token(text[start:end]):
            return end
        if token := self._token.match(text, end):
            return token.end()
        closing = "" if self._template.has_tags else self._template.answer_ending
        return end + len(closing) if text.startswith(closing, end) else end

    def _is_ended(self, turn: str) -> bool:
        return turn.rstrip().endswith(self._ends)

    def _past_token(self, text: str, position: int) -> int:
        """`position`, or the end of the added token that it lies in."""
        reach = len(self._added[0])  # The longest.
        near = self._token.finditer(text, max(position - reach, 0), position + reach)
        return next((t.end() for t in near if t.start(1) < position < t.end()), position)

    def _leading_tokens(self, text: str) -> list[str]:
        """The first two added tokens, if nothing but white space comes before. Else ""."""
        first = self._token.match(text)
        second = first and self._token.match(text, first.end())
        return [found[1] if found else "" for found in (first, second)]

    def _closing(self, sample: str) -> tuple[str, str]:
        """The token that closes a sample's answer, and the one that opens the next turn."""
        first, second = self._leading_tokens(sample.partition(ANSWER["content"])[2])
        return (second, "") if second == self._eos else (first, second)

    def _call_end(self, call: Message, opener: str) -> str:
        """The token after which the tool's result comes."""
        alone = self._template.try_render([QUESTION, call]).partition(MARK)[2].rstrip()
        answered = self._template.try_render([QUESTION, call, RESULT])
        between = answered.partition(MARK)[2].partition(RESULT["content"])[0]
        if usual := [token for token in self._token.findall(between) if token in self._ends]:
            return usual[0]
        following, _ = self._leading_tokens(between.removeprefix(alone))
        # A token that opens only a tool's result hands over to the tool. Tags know better.
        if following and (self._unclosed or (following != opener and not self._template.has_tags)):
            return following
        return next((token for token in self._added if alone.endswith(token)), "")
