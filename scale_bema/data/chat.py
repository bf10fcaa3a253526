"""Renders a conversation with any chat template, and finds the assistant's turns in the result.

Stored runs are recognised by what `ChatFormat` gives (see `resume`), so corrections to it belong
in `turns` and `conversation`.
"""

import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from scale_bema.data.messages import Message
from scale_bema.data.rows import show
from scale_bema.data.tokenization import RowText, Span, common_prefix_len, stop_tokens
from scale_bema.errors import InputError

Tools = list[Any] | None

FALLBACK_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
)

# Sentinels: text that no dataset holds, and that a template passes through as it is.
SENTINEL = "5b0e7c1d9a3f4e62"
SENTINEL_TURN = {"role": "assistant", "content": SENTINEL}
SAMPLE_CONTENT = {"user": "c83a1f60d7e24b95", "assistant": "e49d06b2a7c15f38"}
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


class ChatFormat:
    """A tokenizer's chat template, or the fallback when it has none."""

    def __init__(self, tokenizer: Any, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self.is_fallback = not tokenizer.chat_template
        template = FALLBACK_TEMPLATE
        if not self.is_fallback:
            template = tokenizer.get_chat_template(tools=[] if with_tools else None)
        template = DATE_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), template)
        self.template, tags = GENERATION_TAG.subn(rf"\1 print '{SENTINEL}' \2", template)
        self.has_tags = tags > 0

        self.stops = tuple(sorted(stop_tokens(tokenizer), key=len, reverse=True))
        stop = f"(?:{'|'.join(map(re.escape, self.stops))})"
        self._next_stop = re.compile(rf"\s*{stop}")
        self._next_eos = re.compile(rf"\s*{stop}?{re.escape(tokenizer.eos_token)}")

        # Templates of models that also take images loop over a content's parts, and render a plain
        # string as nothing.
        dropped = self._dropped_roles(as_parts=False)
        self._as_parts = dropped != [] and self._dropped_roles(as_parts=True) == []
        self._dropped = [] if self._as_parts else dropped
        self._turn_ending, self._writes_after_prompt = self._probe_one_exchange()

    def format(self, where: str, messages: list[Message], tools: Tools, context: int) -> RowText:
        """The conversation as text. Turns among the first `context` messages get no loss."""
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        trained = self.trained_turns(messages, context)
        if not trained:
            return RowText(where, "", [])
        try:
            if self.has_tags:
                text, spans = self._render_tagged(messages, tools)
                spans = _choose_tagged(spans, turns, trained)
            else:
                text = self._render(messages, tools)
                spans = [self._find_turn(text, messages, tools, turn) for turn in trained]
            if self._dropped:
                raise ValueError(f"it leaves out the content of the {self._dropped[0]}'s turns.")
            _require_tool_calls(text, [messages[turn] for turn in trained])
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"{where}: the chat template cannot take this row: {error}") from error
        spans = [(start, self._extend_to_stop(text, start, end)) for start, end in spans]
        return RowText(where, text, spans, templated=not self.is_fallback)

    def trained_turns(self, messages: list[Message], context: int) -> list[int]:
        """The places of the assistant's turns that get a loss.

        The first `context` messages get none, nor does an empty turn or one with `"weight": 0`.
        """
        turns = (i for i, m in enumerate(messages) if m["role"] == "assistant" and i >= context)
        return [
            i for i in turns if self._has_content(messages[i]) and messages[i].get("weight") != 0
        ]

    def try_render(self, messages: list[Message], tools: Tools = None) -> str:
        """The text, or "" if the template refuses the messages."""
        template = self.template.replace(f"print '{SENTINEL}'", "print ''")
        try:
            return self._render(messages, tools, chat_template=template)
        except Exception:
            return ""

    def _has_content(self, message: Message) -> bool:
        return bool(message.get("tool_calls") or message["content"].strip())

    def _render(self, messages: list[Message], tools: Tools, **options: Any) -> str:
        return self._apply(messages, self._as_parts, tools=tools, **options)

    def _apply(self, messages: list[Message], as_parts: bool, **options: Any) -> str:
        if as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        options.setdefault("chat_template", self.template)
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _dropped_roles(self, as_parts: bool) -> list[str] | None:
        """The roles whose content the template leaves out of a sample. None if it raises."""
        exchange = [{"role": role, "content": text} for role, text in SAMPLE_CONTENT.items()]
        try:
            # Twice, for a template that takes the first message to be the system's.
            text = self._apply(exchange * 2, as_parts)
        except Exception:
            return None
        return [role for role, content in SAMPLE_CONTENT.items() if content not in text]

    def _render_tagged(self, messages: list[Message], tools: Tools) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the template wraps in generation tags."""
        pieces = self._render(messages, tools).split(SENTINEL)
        spans, position = [], 0
        for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
            start = position + len(outside)
            position = start + len(inside)
            spans.append((start, position))
        return "".join(pieces), spans

    def _find_turn(self, text: str, messages: list[Message], tools: Tools, turn: int) -> Span:
        """The part of `text` that changes when one turn is replaced by a sentinel.

        Rendering ever longer prefixes would not do: templates treat the last turn differently,
        move the system prompt and strip earlier reasoning. Nor would searching for the content,
        which the user's turn may hold too.
        """
        earlier, later = messages[:turn], messages[turn + 1 :]
        try:
            marked = [*earlier, SENTINEL_TURN, *later]
            before, found, after = self._render(marked, tools).partition(SENTINEL)
            start = common_prefix_len(before, text)
            end = len(text) - common_prefix_len(after[::-1], text[start:][::-1])
        except TemplateError:  # Some refuse a tool's result that follows no tool call.
            before, found, _ = self._render([*earlier, SENTINEL_TURN], tools).partition(SENTINEL)
            start = common_prefix_len(before, text)
            end = common_prefix_len(self._render(messages[: turn + 1], tools), text)
        if not found:
            raise ValueError(f"it leaves out the content of message {turn + 1}.")
        if later and later[0]["role"] == "tool":
            # Some templates write a tool's result inside the turn that called the tool.
            marked = [*messages[: turn + 1], later[0] | {"content": SENTINEL}]
            call, found, _ = self._render(marked, tools).partition(SENTINEL)
            end = min(end, len(call)) if found and text.startswith(call) else end
        if earlier and self._writes_after_prompt:
            prompt = self._render(earlier, tools, add_generation_prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, end

    def _extend_to_stop(self, text: str, start: int, end: int) -> int:
        """`end`, moved past the end-of-turn marker: the model has to learn to stop."""
        if eos := self._next_eos.match(text, end):
            return eos.end()
        if text[start:end].rstrip().endswith(self.stops):
            return end
        if stop := self._next_stop.match(text, end):
            return stop.end()
        closing = "" if self.has_tags else self._turn_ending
        return end + len(closing) if text.startswith(closing, end) else end

    def _probe_one_exchange(self) -> tuple[str, bool]:
        """The text that ends an answer, and whether the model must write something between the
        generation prompt and the content, such as `<think>`."""
        question = {"role": "user", "content": "?"}
        try:
            before, _, after = self._render([question, SENTINEL_TURN], None).partition(SENTINEL)
            asked = self._render([question], None)
            prompted = self._render([question], None, add_generation_prompt=True)
        except Exception:  # The template needs more, such as a system prompt.
            return "", False
        return after.rstrip(), prompted not in (asked, before)


def _choose_tagged(spans: list[Span], turns: list[int], trained: list[int]) -> list[Span]:
    """Those of a template's tagged parts that belong to the `trained` turns."""
    if trained == turns:
        return spans
    if len(spans) != len(turns):
        raise ValueError(
            f"it tags {len(spans)} parts for {len(turns)} assistant turns, so it is not clear "
            "which belong to the turns that get no loss."
        )
    return [span for turn, span in zip(turns, spans, strict=True) if turn in trained]


def _require_tool_calls(text: str, turns: list[Message]) -> None:
    """A template that knows no tools drops their calls, and would train an empty turn."""
    for turn in turns:
        for call in turn.get("tool_calls") or []:
            name = (call.get("function") or call).get("name")
            if name and name not in text:
                raise ValueError(f"it leaves out the call of the tool {show(name)}.")
