"""Runs a tokenizer's chat template, and finds the tokens with which it ends a turn.

A template is a program that declares nothing about itself. So all that is known about one comes
from rendering the sample messages below and looking at the result.
"""

import inspect
import re
from datetime import datetime
from typing import Any

from scale_bema.data.chat.messages import REASONING_KEYS, Message
from scale_bema.data.rows import show_keys
from scale_bema.data.tokenization import Span, stop_tokens
from scale_bema.errors import InputError

Tools = list[Any] | None
TextAndSpans = tuple[str, list[Span]]
"""A text, and the parts of it that get a loss."""

FALLBACK_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %} {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endgeneration %}"
    "{% else %} {{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
)

# Marks and sample messages. Their text is in no dataset, and a template passes it through as it is.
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
    """Whether a template can read the date in a way that `DATE_CALL` does not match."""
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
        # Each {% generation %} tag is made to print a mark, which shows where its text is.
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
        """What the template writes after the content of a last answer."""
        asked, prompted = self.try_render([QUESTION]), self.try_render([QUESTION], prompted=True)
        self.writes_after_prompt = bool(before) and prompted not in (asked, before)
        """Whether the model must write something before an answer's content, such as `<think>`."""

    def render(self, messages: list[Message], tools: Tools = None, prompted: bool = False) -> str:
        """The rendered text. `prompted` is Transformers' `add_generation_prompt`."""
        return self._apply(messages, tools, prompted).replace(TAG_MARK, "")

    def try_render(
        self, messages: list[Message], tools: Tools = None, prompted: bool = False
    ) -> str:
        """Like `render`, but "" if the template refuses the messages."""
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
            if prompted:  # A template written only for training may demand an answer.
                answered = self._apply([*messages, ANSWER], tools, prompted=False)
                return answered.rpartition(ANSWER["content"])[0]
            raise InputError(f"the chat template cannot take this row: {error}") from error

    def _dropped_roles(self) -> list[str] | None:
        """The roles whose content the template leaves out of a sample. None if it raises."""
        # Two exchanges, since some templates treat the first message as the system prompt.
        text = self.try_render([QUESTION, ANSWER] * 2)
        return [m["role"] for m in (QUESTION, ANSWER) if m["content"] not in text] if text else None


class TurnEnds:
    """Finds which added tokens end a turn, as `<|im_end|>` does and `</tool_call>` does not.

    Some templates, such as GLM's, have no such token: the model stops by opening the next turn.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Any, sample_call: Message | None) -> None:
        self._template, self._eos = template, tokenizer.eos_token
        self._added = tuple(sorted(stop_tokens(tokenizer), key=len, reverse=True))
        added = "|".join(map(re.escape, self._added))
        self._token = re.compile(rf"\s*({added})")
        self._next_eos = re.compile(rf"\s*(?:{added})?{re.escape(self._eos)}")

        alone = template.try_render([QUESTION, ANSWER])
        self._unclosed = alone.rstrip().endswith(ANSWER["content"])
        # A last answer and an earlier one may be closed by different tokens.
        last, _ = self._closing(alone)
        earlier, opener = self._closing(template.try_render([QUESTION, ANSWER, QUESTION]))
        self._ends = tuple(filter(None, (self._eos, last, earlier)))
        self._after_call = self._call_end(sample_call, opener) if sample_call else ""
        self._ends += (self._after_call,) if self._after_call else ()

        # gpt-oss closes earlier answers with the token that also closes its reasoning.
        reasoned = template.try_render([QUESTION, ANSWER | dict.fromkeys(REASONING_KEYS, MARK)])
        within = reasoned.partition(MARK)[2].partition(ANSWER["content"])[0]
        self.stop_tokens = [token for token in self._ends if token not in within]
        """The tokens at which generation must stop."""

    def whole_turn(self, text: str, span: Span, calls: bool = False) -> Span:
        """`span` extended through the token that ends its turn, so the model learns to stop."""
        start = span[0]
        end = self._past_token(text, self._past_closing(text, *span))
        following = self._token.match(text, end)
        if following and following[1] in self._ends and not self._is_ended(text[start:end]):
            end = following.end()
        if calls and self._after_call:
            # The text after that token gets no loss: the program that runs the tool writes it.
            before, token, rest = text[start:end].rpartition(self._after_call)
            end = start + len(before + token) if token and rest.strip() else end
        return start, end

    def close(self, text: str, spans: list[Span], calls: bool) -> TextAndSpans:
        """Append a stop token to the last turn, if the template has not closed that turn."""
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
        """The two added tokens at the start of `text`, after white space. "" for a missing one."""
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
        # A token that opens only a tool's result ends the call, unless generation tags decide that.
        if following and (self._unclosed or (following != opener and not self._template.has_tags)):
            return following
        return next((token for token in self._added if alone.endswith(token)), "")
