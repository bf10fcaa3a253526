"""Tools and their calls, from the layouts that datasets use to the one that templates take."""

from typing import Any

from scale_bema.data.chat.nested import as_list, as_object, decoded
from scale_bema.data.rows import show
from scale_bema.errors import InputError


def read_tools(value: Any, where: str) -> list[Any]:
    return _decoded_throughout(as_list(value, "tools", where))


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
    return as_object(function_of(call).get("arguments") or {})


def _decoded_throughout(value: Any) -> Any:
    """A CSV cell does not say which parts of a tool's schema `datasets` kept as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        return decoded(value)
    if isinstance(value, list):
        return list(map(_decoded_throughout, value))
    if isinstance(value, dict):
        return {key: _decoded_throughout(item) for key, item in value.items()}
    return value
