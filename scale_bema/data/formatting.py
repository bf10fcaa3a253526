"""From a row to its text, with the parts that the loss falls on."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from scale_bema.data.conversation import ConversationFormat
from scale_bema.data.messages import Message, spells_messages
from scale_bema.data.normal_form import NormalForm
from scale_bema.data.rows import Row
from scale_bema.data.schema import Schema, as_text, optional_value, required_value
from scale_bema.data.tokenization import RowText
from scale_bema.data.tool_calls import read_messages, read_tools
from scale_bema.errors import InputError

PAIR_ROLES = ("user", "assistant")


class RowFormatter:
    """Turns the rows of one source into text. It can be pickled, if `rows` can."""

    def __init__(
        self,
        schema: Schema,
        tokenizer: Any,
        rows: Callable[[], Iterable[Row]],
        max_length: int | None,
    ) -> None:
        """`rows` reads the source from its start. Turns beyond `max_length` may be skipped."""
        self._schema, self._tokenizer, self._rows = schema, tokenizer, rows
        self._max_length = max_length
        # A tokenizer may have a second template for rows with tools.
        self._chats: dict[bool, ConversationFormat] = {}

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a turn, under the templates used so far."""
        return list(
            dict.fromkeys(t for chat in self._chats.values() for t in chat.ends.stop_tokens)
        )

    @property
    def used_fallback_template(self) -> bool:
        return any(chat.is_fallback for chat in self._chats.values())

    def needs_normal_form(self, row: Row) -> bool:
        """Whether formatting `row` reads `normal_form`. False for a row that cannot be read."""
        with suppress(InputError, RecursionError):
            if self._schema.kind != "text" and any(self._lists(row)):
                return bool(row.values.get("tools")) or _has_calls(self._turns(row))
        return False

    def format(self, row: Row) -> list[RowText]:
        """A text for each of the row's examples. There is at least one, which may have no loss."""
        return [self._format(row)]

    def _format(self, row: Row) -> RowText:
        keys = self._schema.keys
        values = [required_value(row, key) for key in keys]
        if self._schema.kind == "text":
            text = as_text(values[0], keys[0], row.where)
            return RowText(row.where, text, [(0, len(text))] if text.strip() else [], split=True)
        if any(self._lists(row)):
            try:
                return self._conversation(row)
            except RecursionError:
                raise InputError(f"{row.where}: the JSON is nested too deeply to read.") from None
        return self._pair(row, *values)

    def _pair(self, row: Row, raw_prompt: Any, raw_response: Any) -> RowText:
        prompt = as_text(raw_prompt, self._schema.keys[0], row.where)
        response = as_text(raw_response, self._schema.keys[1], row.where)
        key = self._schema.context_key
        if key and (context := optional_value(row, key)) not in (None, ""):
            prompt += "\n\n" + as_text(context, key, row.where)
        if prompt and not prompt[-1].isspace() and not response[:1].isspace():
            prompt += "\n"
        text = prompt + response
        spans = [(len(prompt), len(text))] if response.strip() else []
        remarks = () if prompt.strip() else ("no prompt",)
        return RowText(row.where, text, spans, remarks=remarks)

    def _lists(self, row: Row) -> list[bool]:
        """Whether each of the schema's keys holds a list of messages."""
        if self._schema.kind == "chat":
            return [True]
        prompt, response = (required_value(row, key) for key in self._schema.keys)
        if spells_messages(prompt):
            return [True, str(response).startswith(("[{", "['{"))]
        return [isinstance(prompt, list), isinstance(response, list)]

    def _conversation(self, row: Row) -> RowText:
        columns, tools = self._turns(row), read_tools(row.values.get("tools"), row.where)
        if tools or _has_calls(columns):
            normal = self.normal_form.rewrite(_nested_values(columns, tools))
            tools = normal["tools"]
            for column, turns in enumerate(columns):
                for turn, calls in zip(turns, normal[str(column)], strict=True):
                    turn.update({"tool_calls": calls} if calls else {})
        if bool(tools) not in self._chats:
            self._chats[bool(tools)] = ConversationFormat(self._tokenizer, bool(tools))
        context = columns[0] if len(columns) == 2 else []
        chat = self._chats[bool(tools)]
        return chat.format(row.where, context + columns[-1], tools or None, len(context))

    def _turns(self, row: Row, read: Callable = read_messages) -> list[list[Message]]:
        """The messages under each of the schema's keys."""
        columns, lists = [], self._lists(row)
        for key, is_list, role in zip(self._schema.keys, lists, PAIR_ROLES, strict=False):
            value = required_value(row, key)
            if is_list:
                columns.append(read(value, key, row.where))
            else:
                columns.append([{"role": role, "content": as_text(value, key, row.where)}])
        return columns

    @cached_property
    def normal_form(self) -> NormalForm:
        """Takes a pass over all rows, the first time that it is read."""
        form = NormalForm()
        for row in self._rows():
            with suppress(InputError, RecursionError):  # Reported when that row's turn comes.
                tools = read_tools(row.values.get("tools"), row.where)
                form.see(_nested_values(self._turns(row), tools))
        return form


def _has_calls(columns: list[list[Message]]) -> bool:
    return any("tool_calls" in turn for turns in columns for turn in turns)


def _nested_values(columns: list[list[Message]], tools: list[Any]) -> dict[str, Any]:
    """A row's tools, and the calls of each turn in each column."""
    calls = {str(i): [turn.get("tool_calls") for turn in turns] for i, turns in enumerate(columns)}
    return calls | {"tools": tools}
