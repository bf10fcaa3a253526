"""Tools and their calls, from the layouts that datasets use to the one that templates take."""

from contextlib import suppress
from typing import Any

from scale_bema.data.messages import Message, as_list, as_messages
from scale_bema.data.readers.json_rows import DECODER
from scale_bema.data.readers.printed_list import printed_as_json
from scale_bema.data.rows import show
from scale_bema.errors import InputError


def read_messages(value: Any, key: str, where: str) -> list[Message]:
    """A conversation with any calls under `tool_calls`. Their arguments stay as they are stored."""
    raw = [_read_message(decoded(message), where) for message in as_list(value, key, where)]
    return as_messages(raw, key, where)


def read_tools(value: Any, where: str) -> list[Any]:
    return _decoded_throughout(as_list(value, "tools", where)) if value else []


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """One call or several, as objects or as JSON text."""
    value = decoded(value)
    calls = []
    for call in map(decoded, value if isinstance(value, list) else [value]):
        if isinstance(call, dict) and call.get("function"):
            call = call | {"function": decoded(call["function"])}
        function = function_of(call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(f"{where}: a tool call needs a 'name', unlike {show(value)}.")
        calls.append(call)
    return calls


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A call's name and arguments, which OpenAI's layout keeps under a key of their own."""
    return call.get("function") or call


def arguments_of(call: dict[str, Any]) -> Any:
    """A call's arguments. They stay text only if that is neither JSON nor a printed Python dict."""
    arguments = decoded(function_of(call).get("arguments") or {})
    if isinstance(arguments, str):
        with suppress(SyntaxError, TypeError, ValueError):
            if isinstance(printed := decoded(printed_as_json(arguments)), dict):
                return printed
    return arguments


def decoded(value: Any) -> Any:
    """The object or list that `value` spells in JSON, however often encoded. Else `value`."""
    inner = value
    with suppress(ValueError, RecursionError):
        while isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            inner = DECODER.decode(inner)
    return inner if isinstance(inner, dict | list) else value


def _read_message(raw: Any, where: str) -> Any:
    if not isinstance(raw, dict):
        return raw
    message = dict(raw)
    calls, single = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := decoded(calls) or single:  # `function_call` is OpenAI's older key
        message["tool_calls"] = read_calls(calls, where)
    return message


def _decoded_throughout(value: Any) -> Any:
    """A CSV cell does not say which parts of a tool's schema `datasets` kept as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        return decoded(value)
    if isinstance(value, list):
        return list(map(_decoded_throughout, value))
    if isinstance(value, dict):
        return {key: _decoded_throughout(item) for key, item in value.items()}
    return value
