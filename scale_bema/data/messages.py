"""Conversations as datasets store them, turned into what chat templates take."""

import re
from contextlib import suppress
from typing import Any

from scale_bema.data.readers.json_rows import parse_json
from scale_bema.data.readers.printed_list import is_abbreviated, printed_as_json
from scale_bema.data.rows import normalize_key, show, show_keys
from scale_bema.data.schema import as_text
from scale_bema.errors import InputError

Message = dict[str, Any]

# Finding the assistant's turns renders a conversation once for each, so the time is quadratic.
MAX_MESSAGES = 2_000

# ShareGPT's and Gemini's names.
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
ASKING_ROLE = re.compile(r"""["'](role|from)["']: ?["'](user|human)["']""")


def spells_messages(value: Any) -> bool:
    """Whether `value` is a conversation as a CSV cell holds it, and not a prompt in plain text."""
    is_list = isinstance(value, str) and value.startswith(("[{", "['{"))
    return is_list and bool(ASKING_ROLE.search(value))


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


def as_messages(value: Any, key: str, where: str) -> list[Message]:
    messages = as_list(value, key, where)
    if len(messages) > MAX_MESSAGES:
        raise InputError(
            f"{where}: {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. "
            "Split the conversation."
        )
    return [_as_message(raw, f"{where}, message {n}") for n, raw in enumerate(messages, 1)]


def _as_message(raw: Any, where: str) -> Message:
    if not isinstance(raw, dict):
        raise InputError(f"{where}: expected an object with 'role' and 'content', not {show(raw)}.")
    # Arrow gives every message every key, with nulls that templates would take for values.
    message = {
        KEYS.get(normalize_key(k)) or str(k): value for k, value in raw.items() if value is not None
    }
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise InputError(f"{where}: there is no {key!r}. Keys found: {show_keys(message)}.")
    role = as_text(message["role"], "role", where).strip().lower()
    return message | {"role": ROLES.get(role, role), "content": _content(message["content"], where)}


def _content(value: Any, where: str) -> str:
    if not isinstance(value, list):
        return as_text(value, "content", where)
    for part in value:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise InputError(f"{where}: only text can be trained on, not {show(part)}.")
    return "".join(part["text"] for part in value)
