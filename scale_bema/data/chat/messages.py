"""Conversations as datasets store them, turned into what chat templates take."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from scale_bema.data.readers.json_rows import DECODER, parse_json
from scale_bema.data.readers.tables import is_abbreviated, printed_as_json
from scale_bema.data.rows import as_text, normalize_key, show, show_keys
from scale_bema.errors import InputError

# JOINED data.chat.nested:
# Lists and objects in a row, which some file formats keep only as text.


def as_list(value: Any, key: str, where: str) -> list[Any]:
    """A list, or the text of one, which is how a CSV cell holds it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value, f"{where}, in {show(key)}")
    if not isinstance(value, list):
        raise InputError(f"{where}: {show(key)} must be a list of objects, not {show(value)}.")
    return value


def _parse_list(text: str, where: str) -> Any:
    try:
        return parse_json(text, where)
    except InputError:
        if is_abbreviated(text):
            raise InputError(
                f"{where}: a list was cut short with '...' when the file was written, as NumPy "
                "does beyond 1,000 items. Save the dataset as JSON Lines or Parquet."
            ) from None
        with suppress(SyntaxError, TypeError, ValueError):
            return parse_json(printed_as_json(text), where)
        raise


def as_object(value: Any) -> Any:
    """What `value` spells in JSON or as a printed Python dict. Else `value`."""
    value = decoded(value)
    if isinstance(value, str):
        with suppress(SyntaxError, TypeError, ValueError):
            if isinstance(printed := decoded(printed_as_json(value)), dict):
                return printed
    return value


def decoded(value: Any) -> Any:
    """The object or list that `value` spells in JSON, however often encoded. Else `value`."""
    inner = value
    with suppress(ValueError, RecursionError):
        while isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            inner = DECODER.decode(inner)
    return inner if isinstance(inner, dict | list) else value


# JOINED data.chat.normal_form:
# One form for nested values, whichever file format they have been through.
#
# Arrow, and so every file that `datasets` writes, gives all objects in one place of a column the
# same keys in the same order, with nulls for those they lacked. It also turns 3 into 3.0 if another
# row has a float there. What the values were cannot be told afterwards, so those of every format are
# brought to a form that does not depend on it.


class NormalForm:
    """What one place in a source's rows holds. It must see all rows before it rewrites any."""

    def __init__(self) -> None:
        # The places within: an object's keys, and None for a list's items.
        self._places: dict[str | None, NormalForm] = defaultdict(NormalForm)
        self._order: dict[str, int] = {}
        self._has_float = self._has_fraction = False

    def see(self, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self._order.setdefault(key, len(self._order))
                self._places[key].see(item)
        elif isinstance(value, list):
            for item in value:
                self._places[None].see(item)
        elif isinstance(value, float):
            self._has_float = True
            self._has_fraction |= not value.is_integer()

    def rewrite(self, value: Any) -> Any:
        """Without nulls, with keys in the order of their first use, and one spelling a number."""
        if isinstance(value, dict):
            keys = sorted(value, key=self._order.__getitem__)
            return {k: self._places[k].rewrite(value[k]) for k in keys if value[k] is not None}
        if isinstance(value, list):
            return [self._places[None].rewrite(item) for item in value]
        # A float holds whole numbers exactly only up to 2^53.
        if self._has_float and type(value) in (int, float) and abs(value) < 2**53 and not value % 1:
            return int(value) if self._has_fraction else float(value)
        return value


# JOINED data.chat.tool_calls:
# Tools and their calls, from the layouts that datasets use to the one that templates take.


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


# JOINED data.chat.messages:
# Conversations as datasets store them, turned into what chat templates take.

Message = dict[str, Any]

# ShareGPT's and Gemini's names.
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT's roles for an assistant's turn whose content is a call, or a list of calls."""
ASKING_ROLE = re.compile(r"""["'](role|from)["']: ?["'](user|human)["']""")

# How trainers say that a turn is to be learned. Only torchtune's `masked` says that it is not.
MARK_NAMES = "weight loss loss_mask step_loss_mask loss_weight loss_scale train training trainable"
MARK_KEYS = {*map(normalize_key, MARK_NAMES.split()), "ktotag", "masked"}
MARK_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# In axolotl and LLaMA-Factory these put a loss on a turn of any role. The rest only take one away.
ADDING_KEYS = ("train", "training", "lossweight")
DETAIL_KEYS = ("traindetail", "trainingdetail")


def spells_messages(value: Any) -> bool:
    """Whether `value` is a conversation as a CSV cell holds it, and not a prompt in plain text."""
    is_list = isinstance(value, str) and value.startswith(("[{", "['{"))
    return is_list and bool(ASKING_ROLE.search(value))


def is_masked(message: Message) -> bool:
    return message.get("weight") == 0


def masked(message: Message) -> Message:
    """A turn that gets no loss, in the one spelling that is used from here on."""
    return message | {"weight": 0} if _is_answer(message) else message


def read_messages(value: Any, key: str, where: str) -> list[Message]:
    """A conversation with any calls under `tool_calls`. Their arguments stay as they are stored."""
    numbered = enumerate(as_list(value, key, where), 1)
    return [_read_message(decoded(raw), f"{where}, message {n}") for n, raw in numbered]


def read_history(key: str, value: Any, where: str) -> list[Message]:
    """Earlier turns, as messages or as LLaMA-Factory's pairs of a question and its answer."""
    messages = []
    for item in map(decoded, as_list(value, key, where)):
        if isinstance(item, dict):
            messages.append(item)
        elif isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}]
            messages += [{"role": "assistant", "content": item[1]}]
        else:
            raise InputError(f"{where}: {show(key)} must hold pairs of texts, not {show(item)}.")
    return read_messages(messages, key, f"{where}, in {show(key)}")


def with_marks(messages: list[Message], key: str, value: Any, where: str) -> list[Message]:
    """Applies a row's marks: one for each message, one for each answer, or one for all."""
    is_list = str(value).lstrip().startswith("[")
    marks = as_list(value, key, where) if is_list else [value] * sum(map(_is_answer, messages))
    turns = [i for i, m in enumerate(messages) if _is_answer(m) or len(marks) == len(messages)]
    if len(marks) != len(turns):
        raise InputError(
            f"{where}: {show(key)} needs a 0 or 1 for each of the {len(messages)} messages, or for "
            f"each answer, but has {len(marks)} items."
        )
    messages = list(messages)
    for turn, mark in zip(turns, marks, strict=True):
        messages[turn] = _with_loss(messages[turn], [{key: mark}], f"{where}, message {turn + 1}")
    return messages


def _read_message(raw: Any, where: str) -> Message:
    if not isinstance(raw, dict):
        raise InputError(f"{where}: expected an object with 'role' and 'content', not {show(raw)}.")
    # Arrow gives every message every key, with nulls that templates would take for values.
    message = {
        KEYS.get(normalize_key(k)) or str(k): value for k, value in raw.items() if value is not None
    }
    calls, single = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := decoded(calls) or single:  # `function_call` is OpenAI's older key
        message = {"content": ""} | message | {"tool_calls": read_calls(calls, where)}
    for key in ("role", "content"):
        if key not in message:
            raise InputError(f"{where}: there is no {key!r}. Keys found: {show_keys(message)}.")
    role = as_text(message["role"], "role", where).strip().lower()
    message["role"] = ROLES.get(role, role)
    parts = []
    if isinstance(message["content"], list):
        parts = list(map(decoded, message["content"]))
        message = _from_parts(message, parts, where)
    message["content"] = as_text(message["content"], "content", where)
    return _with_loss(message, parts, where) if parts or len(message) > 2 else message


def _from_parts(message: Message, parts: list[Any], where: str) -> Message:
    """A message whose content is a list of text, reasoning and tool calls."""
    message = message | {"content": ""}
    for part in parts:
        given = part if isinstance(part, dict) else {}
        kind = given.get("type") or "text"
        values = (given.get(key) for key in ("text", "value", str(kind)))
        value = next((value for value in values if value is not None), None)
        if kind == "tool_call" and _is_answer(message):
            calls = read_calls(value or part, where)
            message["tool_calls"] = message.get("tool_calls", []) + calls
        elif kind in ("reasoning", "thinking") and _is_answer(message) and isinstance(value, str):
            message["reasoning_content"] = f"{message.get('reasoning_content', '')}{value}"
        elif isinstance(value, str) and (kind == "text" or value is given.get("text")):
            message["content"] += value
        else:
            raise InputError(f"{where}: only text can be trained on, not {show(part)}.")
    return message


def _with_loss(message: Message, parts: list[dict[str, Any]], where: str) -> Message:
    """`message`, masked if it or all its parts are marked as not to be learned."""
    own = _marks(message, message, where)
    marks = own.union(*(_marks(part, message, where) or own or {True} for part in parts))
    if not _is_answer(message):
        return message
    if len(marks) > 1:
        raise InputError(
            f"{where}: its marks disagree on whether it is to be learned. A turn gets a loss as a "
            "whole, or none."
        )
    return masked(message) if marks == {False} else message


def _marks(holder: dict[str, Any], message: Message, where: str) -> set[bool]:
    """What the keys of a message, or of one of its parts, say on whether it is to be learned."""
    marks = set()
    for key, value in holder.items():
        name = normalize_key(key)
        if name in DETAIL_KEYS and value:
            raise InputError(
                f"{where}: {show(key)} marks parts of a turn, but a turn gets a loss as a whole, "
                "or none."
            )
        if name not in MARK_KEYS or value in (None, ""):
            continue
        mark = MARK_VALUES.get(str(value).strip().lower())
        if _is_answer(message):
            if mark is None:
                raise InputError(f"{where}: {show(key)} must be 0 or 1, not {show(value)}.")
            marks.add(not mark if name == "masked" else mark)
        elif name in ADDING_KEYS and mark is not False:
            raise InputError(f"{where}: {show(key)} asks for a loss, which only answers can have.")
    return marks


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" or message["role"] in CALL_ROLES
