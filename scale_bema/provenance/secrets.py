"""Finds secrets in files, configs and command lines, and replaces them.

Three detectors are combined. Kingfisher's rules know several hundred providers' keys by their form,
`randomness.py` finds any other long random value, and `passwords.py` finds the short ones.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from scale_bema.errors import InputError
from scale_bema.provenance.passwords import (
    NO_VALUE,
    find_passwords,
    is_password_name,
    is_placeholder,
    is_secret_name,
)
from scale_bema.provenance.randomness import find_random_values, has_random_part

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

REDACTED = "REDACTED"  # A bare word is valid wherever a string was: YAML, shell, a URL.
PRIVATE_KEY = "private-key"

_MAX_DEPTH = 100
_FILES_PER_BATCH, _SMALL_FILE_BYTES = 50, 4000
_BASE64 = re.compile(rb"[A-Za-z\d+/]{60}")
_ALLOW_COMMENT = re.compile(rb"pragma: allowlist secret|gitleaks:allow|kingfisher:ignore")

Syntax = Literal["code", "settings", "data"]
"""A bare word is a variable in code, and a value in settings. Data looks random by nature."""


class Span(NamedTuple):
    start: int
    end: int
    rule: str


def redact(obj: Any) -> Any:
    """A copy of `obj` made of JSON's types, with each secret replaced by "REDACTED"."""
    return _redact(obj, section="", name="", secret=False, depth=0)


def find_secrets(data: bytes, syntax: Syntax, *, scanner: bool = True) -> list[Span]:
    """The secrets' spans, sorted and without overlaps. `scanner=False` skips Kingfisher."""
    theirs = _scan_with_kingfisher(data) if scanner else []
    return _merged(data, theirs + _scan_with_our_rules(data, syntax))


def find_secrets_in_all(files: Sequence[tuple[bytes, Syntax]]) -> list[list[Span]]:
    """Like `find_secrets` for each file, but faster for many small ones."""
    # Our rules run first, since Kingfisher's may still be loading.
    ours = _in_batches(files, _scan_with_our_rules)
    theirs = _in_batches(files, lambda data, _: _scan_with_kingfisher(data))
    return [
        _merged(data, theirs.get(index, []) + ours.get(index, []))
        for index, (data, _) in enumerate(files)
    ]


def replace_secrets(data: bytes, spans: Sequence[Span]) -> bytes:
    """Replace each span by REDACTED. Line numbers do not change, and valid JSON stays valid."""
    parts, position = [], 0
    for start, end, _ in spans:
        secret, before = data[start:end], data[position:start]
        is_json_number = secret.isdigit() and before.rstrip().endswith(b'":')
        replacement = f'"{REDACTED}"' if is_json_number else REDACTED
        parts += [before, re.sub(rb"[^\r\n]+", replacement.encode(), secret)]
        position = end
    return b"".join([*parts, data[position:]])


@cache
def load_scanner() -> Future["Scanner"]:
    """Load Kingfisher in the background: with an empty cache, compiling its rules takes seconds.

    It scans offline. Only Kingfisher's `Validator`, which we never make, contacts a provider.
    """
    from kingfisher_sdk import Scanner

    pool = ThreadPoolExecutor(1)
    scanner = pool.submit(Scanner)
    pool.shutdown(wait=False)
    return scanner


def _scan_with_kingfisher(data: bytes) -> list[Span]:
    spans = []
    for finding in load_scanner().result().scan(data):
        start, end = finding.location["start_offset"], finding.location["end_offset"]
        rule, value = finding.rule_id.partition(".")[2], data[start:end].decode("latin-1")
        # An invisible finding, such as an account's name, is only evidence for another finding.
        # Kingfisher's curl rule covers the quotes and the user too, so ours is used in its place.
        if not finding.visible or rule == "curl-auth-user":
            continue
        if rule == PRIVATE_KEY:
            # Code that handles keys has their BEGIN and END lines too, with no base64 between.
            end = max(end, data.find(b"-----END", start))
            is_secret = bool(_BASE64.search(data, start, end))
        else:
            # Embedded data, such as a notebook's picture, matches a short prefix by chance.
            is_embedded = start > 60 and _BASE64.match(data, start - 60, start)
            is_secret = not is_embedded and (has_random_part(value) or not is_placeholder(value))
        if is_secret:
            spans.append(Span(start, end, rule))
    return spans


def _scan_with_our_rules(data: bytes, syntax: Syntax) -> list[Span]:
    in_code = syntax == "code"
    spans = [Span(*found) for found in find_passwords(data, in_code=in_code)]
    if syntax != "data":
        spans += [Span(*at, "random value") for at in find_random_values(data, in_code=in_code)]
    return spans


def _in_batches(
    files: Sequence[tuple[bytes, Syntax]], find: Callable[[bytes, Syntax], list[Span]]
) -> dict[int, list[Span]]:
    """The spans by file index. Small files are scanned in batches, and singly after a hit.

    For a small file, the call costs more than the scan itself.
    """
    single: list[int] = []
    small: dict[Syntax, list[int]] = defaultdict(list)
    for index, (data, syntax) in enumerate(files):
        # Zero bytes could make Kingfisher read a whole batch as UTF-16.
        (single if len(data) > _SMALL_FILE_BYTES or b"\0" in data else small[syntax]).append(index)
    for syntax, indices in small.items():
        for start in range(0, len(indices), _FILES_PER_BATCH):
            batch = indices[start : start + _FILES_PER_BATCH]
            # The `#-` line keeps a name at one file's end from applying to the next file's start.
            if find(b"\n#-\n".join(files[index][0] for index in batch), syntax):
                single += batch
    return {index: find(*files[index]) for index in single}


def _merged(data: bytes, found: list[Span]) -> list[Span]:
    """Join the spans that overlap, and drop those on a line that a comment allows."""
    spans: list[Span] = []
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        if _ALLOW_COMMENT.search(data[span.end : span.end + 500].partition(b"\n")[0]):
            continue
        if spans and span.start < spans[-1].end:
            rule = PRIVATE_KEY if span.rule == PRIVATE_KEY else spans[-1].rule
            spans[-1] = Span(spans[-1].start, max(span.end, spans[-1].end), rule)
        else:
            spans.append(span)
    return spans


def _redact(obj: Any, section: str, name: str, secret: bool, depth: int) -> Any:
    """`obj` is the setting `name` in `section`. Below a `secret` setting, any text is hidden."""
    if depth > _MAX_DEPTH:
        raise InputError(f"The config is nested more than {_MAX_DEPTH} deep, or contains itself.")
    if isinstance(obj, Enum):
        obj = obj.value
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        obj = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
    elif type(obj).__name__.endswith("Namespace"):
        obj = vars(obj)
    if isinstance(obj, Mapping):
        redacted = {}
        for key, value in {str(key): value for key, value in obj.items()}.items():
            shown = _redact_string(key, "", name) if has_random_part(key) else key
            hidden = secret or _is_secret_setting(key, name)
            redacted[shown] = _redact(value, name, key, hidden, depth + 1)
        return redacted
    if isinstance(obj, set | frozenset):
        obj = sorted(obj, key=str)
    if isinstance(obj, Sequence) and not isinstance(obj, str | bytes):
        return [
            _redact(item, section, flag or name, secret or _is_secret_setting(flag), depth + 1)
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
    if option and _is_secret_setting(option[1]) and not NO_VALUE.fullmatch(option[2]):
        return f"{option[1]}={REDACTED}"
    # The rules for files need the names around a value, so it is scanned as a line of YAML.
    label = f"{section}:\n {name}: ".encode(errors="replace")
    data = label + text.encode(errors="surrogatepass")
    # Every rank redacts its config, and most configs are not worth loading Kingfisher's rules for.
    spans = find_secrets(data, "settings", scanner=has_random_part(text))
    spans = [span for span in spans if span.end > len(label)]
    if any(span.rule == PRIVATE_KEY or span.start < len(label) for span in spans):
        return REDACTED
    return replace_secrets(data, spans)[len(label) :].decode(errors="surrogatepass")


def _with_flags(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each item with the flag or variable whose value it is. A plural flag takes several."""
    flag = ""
    for item in items:
        word = item if isinstance(item, str) else ""
        yield "" if word.startswith("--") else flag, item
        if re.fullmatch(r"--?[\w.-]+|[A-Z]+(_[A-Z]+)+", word):
            flag = word
        elif not flag.endswith("s"):
            flag = ""


def _is_secret_setting(name: str, section: str = "") -> bool:
    """Whether a setting is secret by name alone. Stricter than for files, which must still run."""
    if name.lstrip("-").lower() in ("token", "secrets"):
        return True
    return bool(name) and is_secret_name(f"{section}.{name}")
