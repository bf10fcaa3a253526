"""Renders a conversation with any chat template, and finds the assistant's turns in the result."""

import re
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

from scale_bema.data.encoding import Passage, Span, stop_tokens
from scale_bema.data.messages import Message
from scale_bema.errors import InputError

FALLBACK_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
)

# Text that no dataset holds, and that a template passes through as it is.
MARK = "5b0e7c1d9a3f4e62"
GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")

# Some templates print today's date. The tokens would then differ on resume, or between ranks.
TODAY = datetime(2025, 1, 1)


class ChatFormat:
    """A tokenizer's chat template, or the fallback when it has none."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.is_fallback = not tokenizer.chat_template
        stops = sorted(stop_tokens(tokenizer), key=len, reverse=True)
        self._stops = tuple(stops)
        self._next_stop = re.compile(rf"\s*(?:{'|'.join(map(re.escape, stops))})")

    def passage(
        self, where: str, messages: list[Message], tools: list[Any] | None, context: int = 0
    ) -> Passage:
        """The conversation as text. Turns among the first `context` messages get no loss."""
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        trained = [i for i in turns if i >= context and _says_something(messages[i])]
        if not trained:
            return Passage(where, "", [])
        try:
            if GENERATION_TAG.search(self._template(tools)):
                text, spans = self._tagged(messages, tools)
                if len(spans) == len(turns):
                    spans = [span for i, span in zip(turns, spans, strict=True) if i in trained]
            else:
                text = self._render(messages, tools)
                located = (self._locate(text, messages, tools, turn) for turn in trained)
                spans = [span for span in located if span]
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"{where}: the chat template refuses this row: {error}") from error
        spans = [(start, self._through_stop(text, start, end)) for start, end in spans]
        return Passage(where, text, spans, templated=not self.is_fallback)

    def _template(self, tools: list[Any] | None) -> str:
        if self.is_fallback:
            return FALLBACK_TEMPLATE
        return self._tokenizer.get_chat_template(tools=tools)

    def _render(self, messages: list[Message], tools: list[Any] | None, **options: Any) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, strftime_now=TODAY.strftime, **options
        )

    def _tagged(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, list[Span]]:
        """The text, and the parts of it that the template wraps in generation tags."""
        template = GENERATION_TAG.sub(rf"\1 print '{MARK}' \2", self._template(tools))
        pieces = self._render(messages, tools, chat_template=template).split(MARK)
        spans, position = [], 0
        for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
            start = position + len(outside)
            position = start + len(inside)
            spans.append((start, position))
        return "".join(pieces), spans

    def _locate(
        self, text: str, messages: list[Message], tools: list[Any] | None, turn: int
    ) -> Span | None:
        """The part of `text` that changes when one turn is replaced by a mark.

        Rendering ever longer prefixes would not do: templates treat the last turn differently,
        move the system prompt and strip earlier reasoning. Nor would searching for the content,
        which the user's turn may hold too.
        """
        marked = [*messages[:turn], {"role": "assistant", "content": MARK}, *messages[turn + 1 :]]
        before, found, after = self._render(marked, tools).partition(MARK)
        if not found:
            return None
        start = _shared_length(before, text)
        end = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if turn and self._writes_after_prompt:
            prompt = self._render(messages[:turn], tools, add_generation_prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, end

    def _through_stop(self, text: str, start: int, end: int) -> int:
        """`end`, moved past the end-of-turn marker: the model has to learn to stop."""
        if text[start:end].rstrip().endswith(self._stops):
            return end
        if stop := self._next_stop.match(text, end):
            return stop.end()
        closing = self._sample[1].rstrip()
        return end + len(closing) if text.startswith(closing, end) else end

    @cached_property
    def _sample(self) -> tuple[str, str, str, str]:
        """For a bare exchange: the text before the answer and after it, and the question without
        and with the generation prompt."""
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}
        options = {"chat_template": self._template(None)}
        try:
            before, _, after = self._render([question, answer], None, **options).partition(MARK)
            asked = self._render([question], None, **options)
            prompted = self._render([question], None, add_generation_prompt=True, **options)
        except Exception:  # It wants more, such as a system prompt. Rows do without the sample.
            return "", "", "", ""
        return before, after, asked, prompted

    @property
    def _writes_after_prompt(self) -> bool:
        """Whether the model itself must write something before the content, such as `<think>`."""
        before, _, asked, prompted = self._sample
        return prompted not in (asked, before)


def _says_something(message: Message) -> bool:
    """False for an empty turn, and for one that the data excludes with `"weight": 0`."""
    has_content = message["content"].strip() or message.get("tool_calls")
    return bool(has_content) and message.get("weight") != 0


def _shared_length(part: str, text: str) -> int:
    return len(part) if text.startswith(part) else len(commonprefix([part, text]))
