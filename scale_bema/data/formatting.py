"""Turns a row into text, with the spans of characters that get a loss."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from scale_bema.data.chat import ConversationFormat
from scale_bema.data.chat.messages import (
    Message,
    is_masked,
    masked,
    parse_flag,
    read_history,
    read_messages,
    read_tools,
    with_loss_flags,
)
from scale_bema.data.chat.nested import NormalForm, as_object
from scale_bema.data.rows import TURN_LABELS, Extras, Row, Schema, as_text, required_value, show
from scale_bema.data.tokenization import RowText
from scale_bema.errors import InputError

FIRST_ROWS = 1000
"""If any of these first rows has a system prompt or a history, all rows become conversations."""
MAX_FORMATS = 64
"""The most `ConversationFormat`s to keep. Each row may have different template variables."""

# How a CSV cell holds a list of messages. A prompt in plain text may start with a bracket too.
LIST_OF_OBJECTS = ("[{", "['{")
USER_ROLE = re.compile(r"""["'](role|from)["']: ?["'](user|human)["']""")


class RowFormatter:
    """Turns the rows of one source into text."""

    def __init__(
        self,
        schema: Schema,
        tokenizer: Any,
        rows: Callable[[], Iterable[Row]],
        max_length: int | None,
    ) -> None:
        """`rows()` reads the source from its start. Turns beyond `max_length` may be skipped."""
        self._schema, self._tokenizer, self._rows = schema, tokenizer, rows
        self._max_length = max_length
        self._formats: dict[str, ConversationFormat] = {}
        self.stop_tokens: list[str] = []
        """The tokens that end a turn, under the templates used so far."""

    def format(self, row: Row) -> list[RowText]:
        """A text for each of the row's examples. There is at least one, which may have no loss."""
        if self._schema.kind == "text":
            (key,) = self._schema.keys
            text = as_text(required_value(row, key), key, row.where)
            return [RowText(row.where, text, [(0, len(text))] if text.strip() else [], split=True)]
        if not self._is_conversation(row):
            return [self._pair(row)]
        try:
            return self._conversation(row)
        except RecursionError:
            raise InputError(f"{row.where}: the JSON is nested too deeply to read.") from None

    def needs_normal_form(self, row: Row) -> bool:
        """Whether formatting `row` reads `normal_form`. False for a row that cannot be read."""
        with suppress(InputError, RecursionError):
            if self._schema.kind != "text" and self._is_conversation(row):
                return bool(self._tools(row)) or _has_calls(self._columns(row))
        return False

    @cached_property
    def normal_form(self) -> NormalForm:
        """Normalises this source's tools and tool calls. Building it takes a pass over all rows."""
        form = NormalForm()
        for row in self._rows():
            with suppress(InputError, RecursionError):  # `format` reports a bad row later.
                form.see(_nested_values(self._columns(row), self._tools(row)))
        return form

    def _is_conversation(self, row: Row) -> bool:
        return any(self._holds_messages(row)) or self._adds_turns(row) or self._first_rows_add_turns

    def _adds_turns(self, row: Row) -> bool:
        return not TURN_LABELS.isdisjoint(self._schema.extras(row))

    @cached_property
    def _first_rows_add_turns(self) -> bool:
        with suppress(InputError):  # `format` reports a bad row later.
            return any(map(self._adds_turns, islice(self._rows(), FIRST_ROWS)))
        return False

    def _holds_messages(self, row: Row) -> list[bool]:
        """Whether each of the schema's keys holds a list of messages."""
        if self._schema.kind == "chat":
            return [True]
        prompt, response = (required_value(row, key) for key in self._schema.keys)
        may_be_list = isinstance(prompt, str) and prompt.startswith(LIST_OF_OBJECTS)
        if may_be_list and USER_ROLE.search(prompt):
            return [True, str(response).startswith(LIST_OF_OBJECTS)]
        return [isinstance(prompt, list), isinstance(response, list)]

    def _text(self, row: Row, key: str) -> str:
        """The response, or the prompt followed by its context column."""
        text = as_text(required_value(row, key), key, row.where)
        context = self._schema.extra_keys(row.values).get("context")
        if context and key == self._schema.keys[0] and row.values[context] not in (None, ""):
            text += "\n\n" + as_text(row.values[context], context, row.where)
        return text

    def _pair(self, row: Row) -> RowText:
        prompt, response = (self._text(row, key) for key in self._schema.keys)
        if prompt and not prompt[-1].isspace() and not response[:1].isspace():
            prompt += "\n"
        text = prompt + response
        answer = {"role": "assistant"}
        if flags := self._schema.extras(row).get("loss marks"):
            _, answer = with_loss_flags([{"role": "user"}, answer], *flags, row.where)
        spans = [(len(prompt), len(text))] if response.strip() and not is_masked(answer) else []
        remarks = () if prompt.strip() else ("no prompt",)
        return RowText(row.where, text, spans, remarks=remarks)

    def _conversation(self, row: Row) -> list[RowText]:
        columns, tools, extras = self._columns(row), self._tools(row), self._schema.extras(row)
        if tools or _has_calls(columns):
            normal = self.normal_form.rewrite(_nested_values(columns, tools))
            tools = normal["tools"]
            for column, turns in enumerate(columns):
                for turn, calls in zip(turns, normal[str(column)], strict=True):
                    if calls:
                        turn["tool_calls"] = calls
        # Where a row has a prompt and a completion, the answers within the prompt get no loss.
        messages = [*map(masked, columns[0] if len(columns) == 2 else []), *columns[-1]]
        messages = _with_extras(messages, extras, row.where)
        chat = self._format_for(bool(tools), _variables(extras, row.where), row.where)
        return chat.format(row.where, messages, tools or None, self._max_length)

    def _columns(self, row: Row) -> list[list[Message]]:
        """The messages under each of the schema's keys."""
        columns, roles = [], ("user", "assistant")
        keys = self._schema.keys
        for key, is_list, role in zip(keys, self._holds_messages(row), roles, strict=False):
            if is_list:
                columns.append(read_messages(required_value(row, key), key, row.where))
            else:
                columns.append([{"role": role, "content": self._text(row, key)}])
        return columns

    def _tools(self, row: Row) -> list[Any]:
        tools = self._schema.extras(row).get("tools")
        return read_tools(tools[1], row.where) if tools else []

    def _format_for(
        self, with_tools: bool, variables: dict[str, Any], where: str
    ) -> ConversationFormat:
        """Cached by both arguments: tools may pick another template, and variables change it."""
        key = repr((with_tools, variables))
        if key not in self._formats:
            if len(self._formats) == MAX_FORMATS:
                self._formats.clear()
            try:
                chat = ConversationFormat(self._tokenizer, with_tools, variables)
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
            self._formats[key] = chat
            self.stop_tokens = list(dict.fromkeys(self.stop_tokens + chat.stop_tokens))
        return self._formats[key]


def _with_extras(messages: list[Message], extras: Extras, where: str) -> list[Message]:
    """Adds the history, the loss flags and the system prompt of a row's other columns."""
    has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
    if "history" in extras:
        history = read_history(*extras["history"], where)
        messages = messages[:has_system] + history + messages[has_system:]
    if "loss marks" in extras:
        messages = with_loss_flags(messages, *extras["loss marks"], where)
    # As in LLaMA-Factory, a system message overrides the column.
    if "system prompt" in extras and not (has_system and messages[0]["content"].strip()):
        key, value = extras["system prompt"]
        messages = [
            {"role": "system", "content": as_text(value, key, where)},
            *messages[has_system:],
        ]
    return messages


def _variables(extras: Extras, where: str) -> dict[str, Any]:
    key, value = extras.get("template variables", ("", {}))
    if not isinstance(variables := as_object(value), dict):
        raise InputError(f"{where}: {show(key)} must be an object, not {show(value)}.")
    if "enable_thinking" in extras:  # verl's own column
        key, value = extras["enable_thinking"]
        if (thinks := parse_flag(value)) is None:
            raise InputError(f"{where}: {show(key)} must be true or false, not {show(value)}.")
        variables = {"enable_thinking": thinks} | variables
    # Arrow adds a null for each variable that only other rows set. A template must not see those.
    return {name: value for name, value in variables.items() if value is not None}


def _has_calls(columns: list[list[Message]]) -> bool:
    return any("tool_calls" in turn for turns in columns for turn in turns)


def _nested_values(columns: list[list[Message]], tools: list[Any]) -> dict[str, Any]:
    """A row's tools, and the calls of each turn in each column."""
    calls = {str(i): [turn.get("tool_calls") for turn in turns] for i, turns in enumerate(columns)}
    return calls | {"tools": tools}
