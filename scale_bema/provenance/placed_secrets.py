"""Finds secrets of no known form by their place in a URL, a header or a command."""

import re
from collections.abc import Iterator

from scale_bema.provenance.credentials import is_stand_in, looks_random
from scale_bema.provenance.patterns import QUOTE, RANDOM, Span

_TYPED = r"""(?P<value>[^\s"'`\\;&|)]{4,200}+)"""
_SECOND_OF_PAIR = rf"\([^(),\n]{{1,80}}+, ?{QUOTE}{_TYPED}{QUOTE}\)"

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
    ("password in auth", "auth", f"=?{_SECOND_OF_PAIR}"),
    ("password of login", "login", _SECOND_OF_PAIR),
    ("password of mysql", "mysql", rf"""\w{{0,8}} [^\n;&|]{{0,120}}?(?<= )-p["']?{_TYPED}"""),
    ("password of login", "login", rf""" [^\n;&|]{{0,120}}?(?<= )-p ["']?{_TYPED}"""),
    ("password of sshpass", "sshpass", rf""" -p ?["']?{_TYPED}"""),
]
_RANDOM_PLACES = [
    ("key in a URL", "://", r"(?P<value>[\w-]{20,500}+)@"),
    ("webhook", "hook", r"[\w./-]{0,120}/(?P<value>[\w-]{20,500}+)"),
    ("bot's URL", "/bot", r"(?P<value>\d{6,12}:[\w-]{30,500}+)"),
    ("signed URL", "sig", rf"(?<=[?&-]sig)(?:nature)?={RANDOM}"),
    ("bearer token", "bearer ", RANDOM),
    ("key of login", "login", rf"(?:\(| (?:--\w++ )?)(?:{QUOTE})?{RANDOM}"),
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


def find_by_place(text: str, lower: str) -> Iterator[Span]:
    for rule, start, pattern, is_random in _PLACES:
        for match in pattern.finditer(lower) if start in lower else ():
            value = text[slice(*match.span("value"))]
            if (looks_random(value) or not is_random) and not is_stand_in(value):
                yield Span(*match.span("value"), rule)
    for start, pattern in _PREFIXED.items():
        for match in pattern.finditer(lower) if start in lower else ():
            if looks_random(text[slice(*match.span())]):
                yield Span(*match.span(), f"key that starts with {start}")
