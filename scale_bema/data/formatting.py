"""From a row to its text, with the parts that the loss falls on."""

from functools import cache
from typing import Any

from scale_bema.data.chat import ChatFormat
from scale_bema.data.messages import Message, as_list, as_messages
from scale_bema.data.rows import Row
from scale_bema.data.schema import Schema, as_text, optional_value, required_value
from scale_bema.data.tokenization import RowText


class RowFormatter:
    """Turns the rows of one source into text."""

    def __init__(self, schema: Schema, tokenizer: Any, notes: list[str]) -> None:
        self._schema, self._tokenizer, self._notes = schema, tokenizer, notes
        self._chat = cache(self._load_chat)

    def format(self, row: Row) -> RowText:
        keys = self._schema.keys
        values = [required_value(row, key) for key in keys]
        if self._schema.kind == "text":
            text = as_text(values[0], keys[0], row.where)
            return RowText(row.where, text, [(0, len(text))] if text.strip() else [], split=True)
        if self._schema.kind == "chat":
            return self._conversation(row, [], as_messages(values[0], keys[0], row.where))
        if any(isinstance(value, list) for value in values):
            prompt = _as_turns(values[0], "user", keys[0], row.where)
            response = _as_turns(values[1], "assistant", keys[1], row.where)
            return self._conversation(row, prompt, response)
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
        return RowText(row.where, text, spans, empty_prompt=not prompt.strip())

    def _conversation(self, row: Row, context: list[Message], rest: list[Message]) -> RowText:
        raw_tools = row.values.get("tools")
        tools = as_list(raw_tools, "tools", row.where) if raw_tools else None
        return self._chat(bool(tools)).format(row.where, context + rest, tools, len(context))

    def _load_chat(self, with_tools: bool) -> ChatFormat:
        """A tokenizer may have a second template for conversations with tools."""
        chat = ChatFormat(self._tokenizer, with_tools)
        if chat.is_fallback:
            self._notes.append(
                "The tokenizer has no chat template, so each turn is written as 'User: ...' or "
                "'Assistant: ...' on a new line, with EOS after the assistant's."
            )
        return chat


def _as_turns(value: Any, role: str, key: str, where: str) -> list[Message]:
    if isinstance(value, list):
        return as_messages(value, key, where)
    return [{"role": role, "content": as_text(value, key, where)}]
