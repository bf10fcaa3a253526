"""Finds secrets of no known form by the name that they are assigned to."""

import re
import string
from collections.abc import Iterator

from scale_bema.provenance.credentials import Name, is_stand_in, judge_name, looks_random
from scale_bema.provenance.patterns import QUOTE, RANDOM, Span, Syntax

_NAME_PARTS = ("key", "token", "secret", "pass", "pw", "auth", "cred", "cookie", "_pat")
_REST_OF_NAME = (
    r"(?P<name>(?:word|wd|phrase|orization|ential|d)?s?(?:[_-][a-z]{1,7}|_?\d\d?){0,2}+)"
)
# A random value may follow at a distance: after a type, `default=`, a bracket or a line break.
_GAP = r"""(?P<gap>(?: \s{1,80}+ | \\n | [^\w\s$+/\#]
    | \b(?:optional|(?:secret)?str|none|field|type|default|value|or|basic|bearer|token|[bfr])\b
    | session(?:_?id)?= | (?<=[ ])\+[ ]
    ){1,24}+)"""
_SIGN = rf"""(?P<sign>
      (?:{QUOTE})?\]? (?::[ ](?:optional\[str\]|str(?:[ ]\|[ ]none)?))?
        [ \t]*+ (?: :- | [?:]?[:=](?!=)[ \t]*+ )  # YAML, JSON, Python, make, a shell default
    | ["']?\r?\n[ ]++value:[ ]                    # Kubernetes
    | {QUOTE},[ ]?(?={QUOTE})                     # the next argument
    | >(?=[^<>\s]{{1,200}}+</)                    # XML
    | [ \t]++ )"""
# A quoted value, the rest of a YAML line, or a shell word.
_ASSIGNED = rf"""(?: (?P<quote>{QUOTE})(?P<quoted>[^"'\n\\]{{4,200}}+)(?P=quote) | (?P<bare>
    (?<=:[ ]) [^\s"'`{{\[|>][^\r\n"'`\\,{{}}]{{3,200}}?(?=[ \t]*+(?:(?<=\s)\#|[\r\n]|\Z))
  | [^\s"'`\\,;&(){{}}\[\]=|<>][^\s"'`\\,;&(){{}}\[\]<]{{3,200}}+(?![(\[]) ))"""
_AFTER_NAMES = {
    part: [
        re.compile(part + _REST_OF_NAME + rest, re.VERBOSE)
        for rest in (_GAP + RANDOM, _SIGN + _ASSIGNED)
    ]
    for part in _NAME_PARTS
}
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_SETS_WITHOUT_SIGN = re.compile(r"(?:\bENV|%env|\bsetenv|\blogin \S+) \Z")
_NAMES_A_SECRET = re.compile(r"(?i)(?=.*(pass|secret|key|token))([a-z]+[_ ])+[a-z]+\W?")

_SECTION = re.compile(r"(?m)^( *+)\w*(?:keys|tokens|secrets|credentials): *\r?\n(?:\1 .*\n?)+")
_ITEM = re.compile(rf"""(?m)^(?P<name>[^=:\n]*+[=:] *+| *+- )?["']?{RANDOM}["']?[ \t\r]*+(?:#|$)""")
_NAMES_A_HASH = re.compile(
    r"(?:sha\d*|commit|rev|revision|ref|hash|digest|sum|ids?|devices?|tag|version)[=:]"
)


def find_by_name(text: str, lower: str, syntax: Syntax) -> Iterator[Span]:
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
    """A machine-made value is a secret under almost any name that ends in `key` or `token`."""
    value, gap = text[slice(*match.span("value"))], match["gap"]
    if not looks_random(value) or is_stand_in(value):
        return False
    name = _name(text, match)
    kind = judge_name(name)
    if kind is Name.PLAIN or not gap.strip(".-"):
        return False
    if kind < Name.KEY and not _has_sign(text, match, name, gap):
        return False
    if "," in gap and "=" not in gap and not _is_variable_or_flag(name):
        return False
    if name.lower().lstrip("-") in ("key", "keys") and not value.strip(string.hexdigits + "-"):
        # Under a plain `key`, hex is a hash, unless its section is that of a service.
        before = match.string[max(match.start() - 500, 0) : match.start()]
        return any(word in before for word in ("wandb", "api", "username"))
    if syntax == "code" and gap[-1] not in "\"'" and not _is_shell_word(name, gap):
        return len(value) >= 24 and "." not in value and "_" not in value  # Or else a variable.
    return not re.fullmatch(r"0x[\da-fA-F]{1,16}[uUlL]*", value)  # A 64-bit constant.


def _is_made_up_secret(text: str, match: re.Match[str], syntax: Syntax) -> bool:
    """A value that a person chose needs a telling name. In code it must not be a variable."""
    name, sign = _name(text, match), match["sign"]
    kind = judge_name(name)
    if kind < Name.PASS or not _has_sign(text, match, name, sign):
        return False
    value = text[slice(*match.span("quoted" if match["quote"] else "bare"))]
    if is_stand_in(value) or _NAMES_A_SECRET.fullmatch(value):
        return False
    if kind < Name.PASSWORD and (len(value) < 8 or " " in value):
        return False
    has_digit = any(map(str.isdigit, value))
    if kind is Name.PASS and (not has_digit or value.isdigit() or re.search("[_/.]", value)):
        return False
    if "," in sign:
        return has_digit and _is_variable_or_flag(name)
    if syntax != "code":
        # A vocabulary has `"password": 1234`, and a form has `"password": "Enter it twice"`.
        is_token_id = sign.startswith('"') and match["bare"] and value.isdigit() and len(value) < 7
        return not is_token_id and not (" " in value and value[0].isupper())
    if " " in value or len(value) < 6:
        return False
    if match["quote"]:
        return has_digit or (kind is Name.PASSWORD and len(value) >= 8)
    line = text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]
    in_string = sign == "=" and (line.count('"') % 2 == 1 or line.count("'") % 2 == 1)
    return has_digit and (in_string or _is_shell_word(name, sign))


def _is_variable_or_flag(name: str) -> bool:
    """Only these are set by the next item, as in `setdefault("TOKEN", …)`. Others are in a list."""
    return name.isupper() or name.startswith("-")


def _is_shell_word(name: str, sign: str) -> bool:
    """Code and notes hold shell lines too: `--token x`, `TOKEN=x`, `%env TOKEN x`."""
    return name.startswith("-") or (name.isupper() and sign in ("=", " "))


def find_among_secrets(text: str, lower: str, syntax: Syntax) -> Iterator[Span]:
    """In an env file, or a section such as `api_keys:`, a random value needs no telling name."""
    if syntax == "code":
        return
    sections = [(0, len(text))] if syntax == "env" else [m.span() for m in _SECTION.finditer(lower)]
    for start, end in sections:
        for match in _ITEM.finditer(lower, start, end):
            value = text[slice(*match.span("value"))]
            is_hash = _NAMES_A_HASH.search(match["name"] or "")
            if looks_random(value) and not is_stand_in(value) and not is_hash:
                yield Span(*match.span("value"), "random value where secrets are kept")
