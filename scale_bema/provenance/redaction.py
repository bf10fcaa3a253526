"""Takes secrets out of configs, command lines and the text of files."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance.detection import PRIVATE_KEY, find_secrets
from scale_bema.provenance.passwords import NO_VALUE, is_password_name, is_secret_name
from scale_bema.provenance.patterns import Span
from scale_bema.provenance.randomness import has_random_part

REDACTED = "REDACTED"  # A bare word is valid wherever a string was: YAML, shell, a URL.
MAX_DEPTH = 100


def redact(obj: Any) -> Any:
    """A copy of `obj` made of JSON's types, with each secret replaced by "REDACTED"."""
    return _redact(obj, section="", name="", secret=False, depth=0)


def replace_secrets(data: bytes, spans: Sequence[Span]) -> bytes:
    """Every line keeps its number, and JSON stays JSON."""
    parts, position = [], 0
    for start, end, _ in spans:
        secret, before = data[start:end], data[position:start]
        is_json_number = secret.isdigit() and before.rstrip().endswith(b'":')
        replacement = f'"{REDACTED}"' if is_json_number else REDACTED
        parts += [before, re.sub(rb"[^\r\n]+", replacement.encode(), secret)]
        position = end
    return b"".join([*parts, data[position:]])


def _redact(obj: Any, section: str, name: str, secret: bool, depth: int) -> Any:
    """`obj` is the setting `name` in `section`. Below a `secret` setting, any text is hidden."""
    if depth > MAX_DEPTH:
        raise InputError(f"The config is nested more than {MAX_DEPTH} deep, or contains itself.")
    if isinstance(obj, Enum):
        obj = obj.value
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        obj = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
    elif type(obj).__name__.endswith("Namespace"):
        obj = vars(obj)
    if isinstance(obj, Mapping):
        settings = {str(key): value for key, value in obj.items()}
        return {
            _redact_string(key, "", name) if has_random_part(key) else key: _redact(
                value, name, key, secret or _is_secret_name(key, name), depth + 1
            )
            for key, value in settings.items()
        }
    if isinstance(obj, set | frozenset):
        obj = sorted(obj, key=str)
    if isinstance(obj, Sequence) and not isinstance(obj, str | bytes):
        return [
            _redact(item, section, flag or name, secret or _is_secret_name(flag), depth + 1)
            for flag, item in _with_flags(obj)
        ]
    if type(obj) is int and is_password_name(name):
        return REDACTED
    if obj is None or isinstance(obj, bool | int | float):
        return obj
    if secret and not NO_VALUE.fullmatch(str(obj)):
        return REDACTED
    return _redact_string(str(obj), section, name)


def _redact_string(text: str, section: str, name: str) -> str:
    option = re.fullmatch(r"(?s)([\w.+-]+)=(.*)", text)
    if option and _is_secret_name(option[1]) and not NO_VALUE.fullmatch(option[2]):
        return f"{option[1]}={REDACTED}"
    label = f"{section}:\n {name}: ".encode(errors="replace")
    data = label + text.encode(errors="surrogatepass")
    # Every rank redacts its config, and most configs are not worth loading Kingfisher's rules for.
    spans = find_secrets(data, "settings", scanner=has_random_part(text))
    spans = [span for span in spans if span.end > len(label)]
    if any(span.rule == PRIVATE_KEY or span.start < len(label) for span in spans):
        return REDACTED
    return replace_secrets(data, spans)[len(label) :].decode(errors="surrogatepass")


def _with_flags(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each item with the flag or variable whose value it is. One in the plural takes several."""
    flag = ""
    for item in items:
        word = item if isinstance(item, str) else ""
        yield "" if word.startswith("--") else flag, item
        is_name = re.fullmatch(r"--?[\w.-]+|[A-Z]+(_[A-Z]+)+", word)
        flag = word if is_name else flag if flag.endswith("s") else ""


def _is_secret_name(name: str, section: str = "") -> bool:
    """Whether any value under this name is hidden. A record need not run, so it can be strict."""
    if name.lstrip("-").lower() in ("token", "secrets"):
        return True
    return bool(name) and is_secret_name(f"{section}.{name}")
