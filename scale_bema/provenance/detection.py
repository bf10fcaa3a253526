"""Finds the secrets in a file's bytes.

Kingfisher's rules know several hundred providers' keys by their form. The rules here add what it
lacks: a secret of no known form, which only the name or the command beside it gives away.
"""

import re
import string
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from scale_bema.provenance.credentials import Name, is_stand_in, judge_name, looks_random

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

PRIVATE_KEY = "private-key"
Syntax = Literal["code", "settings", "env"]
"""A bare word is a variable in code, and a value in settings (YAML, shell) and in env files."""


class Span(NamedTuple):
    start: int
    end: int
    rule: str


# Our patterns read the text in lower case. Each starts with a literal, which `re` finds many times
# faster than a choice of words. Repeats are bounded or possessive, so a long line is read once.
_QUOTE = r"""\\?["']"""  # Escaped in a notebook's cells, and in JSON on a command line.
_RANDOM = r"(?P<value>[\w+/][\w+/~%.-]{11,4000}+=*+)"
_TYPED = r"""(?P<value>[^\s"'`\\;&|)]{4,200}+)"""

_NAME_PARTS = ("key", "token", "secret", "pass", "pw", "auth", "cred", "cookie", "_pat")
_REST_OF_NAME = r"(?P<name>(?:word|wd|phrase|orization|ential|d)?s?(?:_[a-z]{1,7}|_?\d\d?){0,2}+)"
# A random value may follow at a distance: after a type, `default=`, a bracket or a line break.
_GAP = r"""(?P<gap>(?: \s{1,80}+ | \\n | [^\w\s$+/\#]
    | \b(?:optional|(?:secret)?str|none|field|type|default|value|or|basic|bearer|token|[bfr])\b
    ){1,24}+)"""
_SIGN = rf"""(?P<sign> :[-=] | {_QUOTE},[ ]?(?={_QUOTE}) | >(?=[^<>\s]{{1,200}}+</)
    | (?:{_QUOTE})?\]? (?::[ ](?:optional\[str\]|str(?:[ ]\|[ ]none)?))? [ \t]*+\??[:=](?!=)[ \t]*+
    | [ \t]++ )"""
# A quoted value, the rest of a YAML line, or a shell word.
_ASSIGNED = rf"""(?: (?P<quote>{_QUOTE})(?P<quoted>[^"'\n\\]{{4,200}}+)(?P=quote) | (?P<bare>
    (?<=:[ ]) [^\s"'`{{\[|>][^\n"'`\\,{{}}]{{3,200}}?(?=[ \t\r]*+(?:(?<=\s)\#|\n|\Z))
  | [^\s"'`\\,;&(){{}}\[\]=|<>][^\s"'`\\,;&(){{}}\[\]<]{{3,200}}+(?![(\[]) ))"""
_AFTER_NAMES = {
    part: [
        re.compile(part + _REST_OF_NAME + rest, re.VERBOSE)
        for rest in (_GAP + _RANDOM, _SIGN + _ASSIGNED)
    ]
    for part in _NAME_PARTS
}
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_SETS_WITHOUT_SIGN = re.compile(r"(?:\bENV|%env|\bsetenv|\blogin \S+) \Z")
_NAMES_A_SECRET = re.compile(r"(?i)(?=.*(pass|secret|key|token))([a-z]+[_ ])+[a-z]+\W?")

# Each place is a rule's name, a literal that the text must hold, and what follows the literal.
_PASSWORD_PLACES = [
    # In a URL of these three schemes, `a:b@c` is a repository or an image with its version.
    (
        "password in a URL",
        "://",
        r"(?<!github://)(?<!git://)(?<!docker://)[^\s/:@'\"]{0,200}+:(?P<value>[^\s/@'\"]{1,500}+)@",
    ),
    (
        "password of curl",
        "curl",
        rf"""(?:\\\n|[^\n\\]){{0,400}}?\s(?:-u ?|--user[ =])[^\s:]*+:{_TYPED}""",
    ),
    ("password in auth", "auth", rf"""=?\([^(),\n]{{1,80}}+, ?{_QUOTE}{_TYPED}{_QUOTE}\)"""),
    ("password of mysql", "mysql", rf"""\w{{0,8}} [^\n;&|]{{0,120}}?(?<= )-p["']?{_TYPED}"""),
    ("password of login", " login", rf""" [^\n;&|]{{0,120}}?(?<= )-p ["']?{_TYPED}"""),
    ("password of sshpass", "sshpass", rf""" -p ?["']?{_TYPED}"""),
]
_RANDOM_PLACES = [
    ("key in a URL", "://", r"(?P<value>[\w-]{20,500}+)@"),
    ("webhook", "hook", r"[\w./-]{0,120}/(?P<value>[\w-]{20,500}+)"),
    ("signed URL", "sig", rf"(?<=[?&-]sig)(?:nature)?={_RANDOM}"),
    ("bearer token", "bearer ", _RANDOM),
    ("key of login", "login", rf"(?:\(| (?:--\w++ )?)(?:{_QUOTE})?{_RANDOM}"),
]
# Kingfisher misses these keys before a bracket, `@` or `&`, and an AWS key without its secret.
_PREFIXES = {"hf_": r"[a-z\d]{30,}", "sk-": r"[\w-]{30,}", "nvapi-": r"[\w-]{30,}"}
_PREFIXES |= {"wandb_v1_": r"\w{30,}", "akia": r"[a-z\d]{16}\b"}
_PLACES = [
    *((rule, start, re.compile(start + rest), False) for rule, start, rest in _PASSWORD_PLACES),
    *((rule, start, re.compile(start + rest), True) for rule, start, rest in _RANDOM_PLACES),
]
_PREFIXED = {
    start: re.compile(rf"{start}(?<![\w+/]{start}){rest}") for start, rest in _PREFIXES.items()
}

_ENV_VALUE = re.compile(rf"""(?m)^(?P<name>[^=\n]*+=)?["']?{_RANDOM}["']?\s*?$""")
_NAMES_A_HASH = re.compile(r"(?:sha\d*|commit|rev|revision|ref|hash|digest|sum|id|tag|version)=")
_BASE64 = re.compile(rb"[A-Za-z\d+/]{60}")
_ALLOWED = re.compile(r"pragma: allowlist secret|gitleaks:allow|kingfisher:ignore")


def find_secrets(data: bytes, syntax: Syntax, *, scanner: bool = True) -> list[Span]:
    """In order, and without overlaps. `scanner=False` leaves out Kingfisher's rules."""
    # Latin-1 keeps each byte's offset, whatever the file's encoding.
    text, lower = data.decode("latin-1"), data.lower().decode("latin-1")
    found = [
        *(_by_form(data) if scanner else ()),
        *_by_name(text, lower, syntax),
        *_by_place(text, lower),
        *(_in_env_file(text, lower) if syntax == "env" else ()),
    ]
    spans: list[Span] = []
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        if _ALLOWED.search(text[span.end : span.end + 500].partition("\n")[0]):
            continue
        if spans and span.start < spans[-1].end:
            rule = PRIVATE_KEY if span.rule == PRIVATE_KEY else spans[-1].rule
            spans[-1] = Span(spans[-1].start, max(span.end, spans[-1].end), rule)
        else:
            spans.append(span)
    return spans


@cache
def _scanner() -> "Scanner":
    """Scans offline. Only Kingfisher's `Validator`, which we never make, contacts a provider."""
    from kingfisher_sdk import Scanner

    return Scanner()


def _by_form(data: bytes) -> Iterator[Span]:
    for finding in _scanner().scan(data):
        start, end = finding.location["start_offset"], finding.location["end_offset"]
        rule, value = finding.rule_id.partition(".")[2], data[start:end].decode("latin-1")
        if rule == PRIVATE_KEY:
            # Code that handles keys has their BEGIN and END lines too, with no base64 between.
            end = max(end, data.find(b"-----END", start))
            found = bool(_BASE64.search(data, start, end))
        else:
            # Embedded data, such as a notebook's picture, matches a short prefix by chance.
            is_embedded = start > 60 and _BASE64.match(data, start - 60, start)
            found = not is_embedded and (looks_random(value) or not is_stand_in(value))
        # An invisible finding, such as an account's name, only supports another one. The one for
        # curl covers the quotes and the user too, so our own rule stands in for it.
        if found and finding.visible and rule != "curl-auth-user":
            yield Span(start, end, rule)


def _by_name(text: str, lower: str, syntax: Syntax) -> Iterator[Span]:
    for part, (random, assigned) in _AFTER_NAMES.items():
        if part not in lower:
            continue
        for match in random.finditer(lower):
            if _is_random_secret(text, match, syntax):
                yield Span(*match.span("value"), f"value of {_name(text, match)}")
        for match in assigned.finditer(lower):
            if _is_made_up_secret(text, match, syntax):
                span = match.span("quoted" if match["quote"] else "bare")
                yield Span(*span, f"value of {_name(text, match)}")


def _name(text: str, match: re.Match[str]) -> str:
    """The whole name whose last word `match` starts in."""
    before = text[max(match.end("name") - 60, 0) : match.end("name")]
    return before[len(before.rstrip(_NAME_CHARACTERS)) :]


def _has_sign(text: str, match: re.Match[str], name: str, between: str) -> bool:
    """A flag and a few commands set a value after a mere space. Elsewhere that is prose."""
    start = match.end("name") - len(name)
    if between.strip(" \t\r\n\\\"'"):
        return True
    return name.startswith("-") or bool(_SETS_WITHOUT_SIGN.search(text, max(start - 60, 0), start))


def _is_random_secret(text: str, match: re.Match[str], syntax: Syntax) -> bool:
    value, gap = text[slice(*match.span("value"))], match["gap"]
    if not looks_random(value) or is_stand_in(value):
        return False
    name = _name(text, match)
    kind = judge_name(name)
    if (
        not kind
        or not gap.strip(".-")
        or not (kind >= Name.KEY or _has_sign(text, match, name, gap))
    ):
        return False
    if "," in gap and "=" not in gap and not _is_variable_or_flag(name):
        return False
    if name.lower().lstrip("-") in ("key", "keys") and not value.strip(string.hexdigits + "-"):
        # Under a plain `key`, hex is a hash, unless its section is that of a service.
        before = match.string[max(match.start() - 500, 0) : match.start()]
        return "wandb" in before or "api" in before
    if syntax == "code" and gap[-1] not in "\"'" and not _is_shell_word(name, gap):
        return len(value) >= 24 and "." not in value and "_" not in value  # Or else a variable.
    return not re.fullmatch(r"0x[\da-fA-F]{1,16}[uUlL]*", value)


def _is_made_up_secret(text: str, match: re.Match[str], syntax: Syntax) -> bool:
    name, sign = _name(text, match), match["sign"]
    kind = judge_name(name)
    if kind < Name.KEY or not _has_sign(text, match, name, sign):
        return False
    value = text[slice(*match.span("quoted" if match["quote"] else "bare"))]
    if is_stand_in(value) or _NAMES_A_SECRET.fullmatch(value):
        return False
    if kind is Name.KEY and (len(value) < 8 or " " in value):
        return False
    has_digit = any(map(str.isdigit, value))
    if "," in sign:
        return has_digit and _is_variable_or_flag(name)
    if syntax != "code":
        is_token_id = sign.startswith('"') and match["bare"] and value.isdigit() and len(value) < 7
        return not is_token_id and not (" " in value and value[0].isupper())
    if " " in value or len(value) < 6:
        return False
    if match["quote"]:
        return has_digit or (kind is Name.PASSWORD and len(value) >= 8)
    return has_digit and _is_shell_word(name, sign)


def _is_variable_or_flag(name: str) -> bool:
    """Only these are set by the next item, as in `setdefault("TOKEN", …)`. Others are in a list."""
    return name.isupper() or name.startswith("-")


def _is_shell_word(name: str, sign: str) -> bool:
    """Code and notes hold shell lines too: `--token x`, `TOKEN=x`, `%env TOKEN x`."""
    return name.startswith("-") or (name.isupper() and sign in ("=", " "))


def _by_place(text: str, lower: str) -> Iterator[Span]:
    for rule, start, pattern, is_random in _PLACES:
        for match in pattern.finditer(lower) if start in lower else ():
            value = text[slice(*match.span("value"))]
            if (looks_random(value) or not is_random) and not is_stand_in(value):
                yield Span(*match.span("value"), rule)
    for start, pattern in _PREFIXED.items():
        for match in pattern.finditer(lower) if start in lower else ():
            if looks_random(text[slice(*match.span())]):
                yield Span(*match.span(), f"key that starts with {start}")


def _in_env_file(text: str, lower: str) -> Iterator[Span]:
    """Such a file is where people keep secrets, so a random value is one under any name."""
    for match in _ENV_VALUE.finditer(lower):
        value = text[slice(*match.span("value"))]
        is_hash = _NAMES_A_HASH.search(match["name"] or "")
        if looks_random(value) and not is_stand_in(value) and not is_hash:
            yield Span(*match.span("value"), "random value in an env file")
