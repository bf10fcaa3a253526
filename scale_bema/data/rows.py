"""A row of the user's data, and which of its keys hold the prompt, response, messages or text."""

import json
import math
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from scale_bema.data.config import KEY_SETTINGS, DataConfig
from scale_bema.errors import InputError
from scale_bema.text import first_few

MAX_ROW_CHARACTERS = 16_000_000
"""About four million tokens."""

# The usual names of the keys, in order of preference.
MESSAGES_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "question", "instruction", "problem", "query", "input")
RESPONSE_KEYS = ("response", "completion", "output", "solution", "answer", "target")
TEXT_KEYS = ("text", "content")
# Optional columns beside a conversation or a prompt and response, by the label that notes use.
EXTRA_KEYS = {
    "context": ("input", "context"),  # The second part of an instruction, as in Alpaca and Dolly.
    "system prompt": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "template variables": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "loss marks": ("loss_mask", "step_loss_mask", "kto_tag"),
}
TURN_LABELS = {"system prompt", "history"}
"""These columns add turns, and so turn a prompt and response into a conversation."""
TEMPLATE_LABELS = {"tools", "template variables", "enable_thinking"}
Extras = dict[str, tuple[str, Any]]
"""A row's optional columns: by label, the key as the row spells it and the value."""


class Row(NamedTuple):
    where: str
    """The start of any message about the row, such as `train.jsonl, line 12`."""

    values: dict[str, Any]


@dataclass(frozen=True)
class Schema:
    """The kind of a source's rows, and the keys to read."""

    kind: Literal["pair", "chat", "text"]
    keys: tuple[str, ...]

    def describe(self, found: Collection[str]) -> str:
        """A note for the user on which of a row's keys, `found`, are read and which are not."""
        labels = {"pair": ("prompt", "response"), "chat": ("messages",), "text": ("text",)}
        named = zip(labels[self.kind], self.keys, strict=True)
        parts = [f"{label} from {show(key)}" for label, key in named]
        extras = self.extra_keys(found)
        for label, key in extras.items():
            scope = " in conversations" if self.kind == "pair" and label in TEMPLATE_LABELS else ""
            parts.append(f"{label} from {show(key)}{scope}")
        unused = [key for key in found if key not in (*self.keys, *extras.values())]
        return ", ".join(parts) + (f"; not used: {show_keys(unused)}" if unused else "")

    def extra_keys(self, found: Collection[str]) -> dict[str, str]:
        """Which of `EXTRA_KEYS` a row has, and how it spells them."""
        return _extra_keys(self, tuple(found))

    def extras(self, row: Row) -> Extras:
        """The optional columns that are not empty in a row."""
        keys = self.extra_keys(row.values)
        return {
            label: (k, row.values[k]) for label, k in keys.items() if not _is_empty(row.values[k])
        }


@lru_cache
def _extra_keys(schema: Schema, found: tuple[str, ...]) -> dict[str, str]:
    others = [key for key in found if key not in schema.keys and schema.kind != "text"]
    keys = {
        label: key for label, usual in EXTRA_KEYS.items() if (key := _find(others, None, usual))
    }
    if normalize_key(schema.keys[0]) != "instruction":
        keys.pop("context", None)  # Beside another kind of prompt, `input` may mean anything.
    return keys


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    return value in (None, [], {}) or value != value  # pandas writes a missing value as NaN.


def find_schema(keys: Collection[str], config: DataConfig) -> Schema | None:
    """The schema that the settings name or, where they name none, that the keys suggest."""
    wants_pair = config.prompt_key or config.response_key
    autodetect = not (wants_pair or config.messages_key or config.text_key)
    may_be_chat = autodetect or config.messages_key
    if may_be_chat and (key := _find(keys, config.messages_key, MESSAGES_KEYS)):
        return Schema("chat", (key,))
    if (autodetect or wants_pair) and (pair := _find_pair(keys, config)):
        return pair
    may_be_text = config.text_key or (autodetect and not _is_message(keys))
    if may_be_text and (key := _find(keys, config.text_key, TEXT_KEYS)):
        return Schema("text", (key,))
    return None


def require_schema(row: Row, config: DataConfig) -> Schema:
    if schema := find_schema(row.values, config):
        return schema
    found = f"Keys found: {show_keys(row.values)}."
    for setting in KEY_SETTINGS:
        key = getattr(config, setting)
        if key and not _find(row.values, key, ()):
            raise InputError(f"{row.where}: there is no key {show(key)} (data.{setting}). {found}")
    if _is_message(row.values):
        raise InputError(
            f"{row.where}: this row is a single message. {found} Write each conversation as one "
            'row, {"messages": [...]}, or set data.text_key to train on the content as plain text.'
        )
    raise InputError(
        f"{row.where}: cannot tell what to train on. {found} Name them with data.prompt_key and "
        "data.response_key, or data.messages_key, or data.text_key."
    )


def _is_message(keys: Collection[str]) -> bool:
    """Whether a row is one chat message. As plain text, the user's turns would get a loss."""
    return {"role", "content"} <= set(map(normalize_key, keys))


def _find_pair(keys: Collection[str], config: DataConfig) -> Schema | None:
    given_response = _find(keys, config.response_key, ())
    prompt = _find([key for key in keys if key != given_response], config.prompt_key, PROMPT_KEYS)
    response = _find([key for key in keys if key != prompt], config.response_key, RESPONSE_KEYS)
    return Schema("pair", (prompt, response)) if prompt and response else None


def _find(keys: Collection[str], given: str | None, usual: tuple[str, ...]) -> str | None:
    """The `given` key, or else the first of the `usual` ones, as this row spells it."""
    for wanted in (given,) if given else usual:
        if wanted in keys:
            return wanted
        for key in keys:
            if normalize_key(key) == normalize_key(wanted):
                return key
    return None


def required_value(row: Row, key: str) -> Any:
    spelled = _find(row.values, key, ())
    if (value := row.values.get(spelled or key)) is None:
        problem = "a null for" if spelled else "no key"
        raise InputError(
            f"{row.where}: there is {problem} {show(key)}. Keys found: {show_keys(row.values)}."
        )
    return value


def as_text(value: Any, key: str, where: str) -> str:
    """A value as text for the tokenizer. Numbers are accepted, since answers often are numbers."""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(f"{where}: {show(key)} must be text, not {show(value)}.")
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_long(where)
    return value


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it into several rows."
    )


def date_text(time: datetime) -> str:
    """The likeliest original spelling of a text that Arrow converted to a timestamp."""
    return time.isoformat().removesuffix("T00:00:00")


def normalize_key(key: str) -> str:
    """The key in lower case, without spaces, underscores and hyphens."""
    return "".join(key.casefold().replace("_", " ").replace("-", " ").split())


def show(value: object) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 60, 2
    return shortener.repr(value)


def show_keys(keys: Iterable[str]) -> str:
    return first_few(map(show, keys), 20) or "none"
