"""Runs a tokenizer's chat template. Nothing declares a template's ways, so samples show them."""

import inspect
import re
from datetime import datetime
from typing import Any

from scale_bema.data.chat.messages import Message
from scale_bema.data.rows import show_keys
from scale_bema.data.tokenization import Span
from scale_bema.errors import InputError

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
