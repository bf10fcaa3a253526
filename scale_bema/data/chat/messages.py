"""Reads conversations, in the many layouts that datasets use, into OpenAI's layout.

Afterwards each message has a `role` and a `content` that is text. Its calls are under `tool_calls`,
and an answer that gets no loss has `"weight": 0`.
"""

import difflib
import functools
from typing import Any

from scale_bema.data.chat.nested import as_list, as_object, decoded
from scale_bema.data.rows import as_text, normalize_key, show, show_keys
from scale_bema.errors import InputError

Message = dict[str, Any]

# From ShareGPT's and Gemini's names to OpenAI's.
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT's roles for an assistant's turn whose content is a call, or a list of calls."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# The keys by which other trainers give a turn a loss. Only torchtune's `masked` means the opposite.
FLAG_NAMES = "weight loss loss_mask step_loss_mask loss_weight loss_scale train training trainable"
FLAG_KEYS = {*map(normalize_key, FLAG_NAMES.split()), "ktotag", "masked"}
FLAG_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# In axolotl and LLaMA-Factory these can add a loss to any role's turn. Other flags only remove one.
ADDING_KEYS = ("train", "training", "lossweight")
DETAIL_KEYS = ("traindetail", "trainingdetail")


def read_messages(value: Any, key: str, where: str) -> list[Message]:
    """A conversation in OpenAI's layout. The arguments of tool calls are not parsed yet."""
    numbered = enumerate(as_list(value, key, where), 1)
    return [_read_message(decoded(raw), f"{where}, message {n}") for n, raw in numbered]


def read_history(key: str, value: Any, where: str) -> list[Message]:
    """Earlier turns, as messages or as LLaMA-Factory's pairs of a question and its answer."""
    messages = []
    for item in map(decoded, as_list(value, key, where)):
        if isinstance(item, dict):
            messages.append(item)
        elif isinstance(item, list) and len(item) == 2:
            messages.append({"role": "user", "content": item[0]})
            messages.append({"role": "assistant", "content": item[1]})
        else:
            raise InputError(f"{where}: {show(key)} must hold pairs of texts, not {show(item)}.")
    return read_messages(messages, key, f"{where}, in {show(key)}")


def with_loss_flags(messages: list[Message], key: str, value: Any, where: str) -> list[Message]:
    """Apply a column of loss flags: one for each message, one for each answer, or one for all."""
    is_list = str(value).lstrip().startswith("[")
    flags = as_list(value, key, where) if is_list else [value] * sum(map(_is_answer, messages))
    turns = [i for i, m in enumerate(messages) if _is_answer(m) or len(flags) == len(messages)]
    if len(flags) != len(turns):
        raise InputError(
            f"{where}: {show(key)} needs a 0 or 1 for each of the {len(messages)} messages, or for "
            f"each answer, but has {len(flags)} items."
        )
    messages = list(messages)
    for turn, flag in zip(turns, flags, strict=True):
        messages[turn] = _with_loss(messages[turn], [{key: flag}], f"{where}, message {turn + 1}")
    return messages


def parse_flag(value: Any) -> bool | None:
    return FLAG_VALUES.get(str(value).strip().lower())


def is_masked(message: Message) -> bool:
    return message.get("weight") == 0


def masked(message: Message) -> Message:
    """`message`, marked to get no loss. Other roles than the assistant never get one."""
    return message | {"weight": 0} if _is_answer(message) else message


def separate_reasoning(turn: Message) -> str:
    """The reasoning that a turn holds beside its content."""
    values = (turn.get(key) for key in REASONING_KEYS)
    return next((value for value in values if value and isinstance(value, str)), "")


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
    """Parse JSON objects at any depth: `datasets` may store any part of a schema as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        return decoded(value)
    if isinstance(value, list):
        return list(map(_decoded_throughout, value))
    if isinstance(value, dict):
        return {key: _decoded_throughout(item) for key, item in value.items()}
    return value


@functools.lru_cache
def _is_misspelt_assistant(role: str) -> bool:
    """Many templates print any role, so nothing else would notice that the turn is not trained."""
    return role != "assistant" and bool(difflib.get_close_matches(role, ["assistant"], cutoff=0.8))


def _read_message(raw: Any, where: str) -> Message:
    if not isinstance(raw, dict):
        raise InputError(f"{where}: expected an object with 'role' and 'content', not {show(raw)}.")
    # Arrow fills each message's missing keys with nulls. A template must not see those.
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
    if _is_misspelt_assistant(role):
        raise InputError(f"{where}: the role {show(role)} would get no loss. Is it 'assistant'?")
    parts = []
    if isinstance(message["content"], list):
        parts = list(map(decoded, message["content"]))
        message = _from_parts(message, parts, where)
    message["content"] = as_text(message["content"], "content", where)
    may_have_flags = parts or len(message) > 2
    return _with_loss(message, parts, where) if may_have_flags else message


def _from_parts(message: Message, parts: list[Any], where: str) -> Message:
    """`message` with its list of `parts` divided into content, reasoning and tool calls."""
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
    """`message`, masked if its own loss flags or those of all its parts say so."""
    own = _loss_flags(message, message, where)
    # A part without a flag inherits the message's, and by default gets a loss.
    flags = own.union(*(_loss_flags(part, message, where) or own or {True} for part in parts))
    if not _is_answer(message):
        return message
    if len(flags) > 1:
        raise InputError(
            f"{where}: its marks disagree on whether it is to be learned. A turn gets a loss as a "
            "whole, or none."
        )
    return masked(message) if flags == {False} else message


def _loss_flags(holder: dict[str, Any], message: Message, where: str) -> set[bool]:
    """The values of the loss flags in `holder`, which is `message` or one of its parts."""
    flags = set()
    for key, value in holder.items():
        name = normalize_key(key)
        if name in DETAIL_KEYS and value:
            raise InputError(
                f"{where}: {show(key)} marks parts of a turn, but a turn gets a loss as a whole, "
                "or none."
            )
        if name not in FLAG_KEYS or value in (None, ""):
            continue
        flag = parse_flag(value)
        if _is_answer(message):
            if flag is None:
                raise InputError(f"{where}: {show(key)} must be 0 or 1, not {show(value)}.")
            flags.add(not flag if name == "masked" else flag)
        elif name in ADDING_KEYS and flag is not False:
            raise InputError(f"{where}: {show(key)} asks for a loss, which only answers can have.")
    return flags


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" or message["role"] in CALL_ROLES
