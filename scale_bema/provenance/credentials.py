"""Whether a setting is a credential, judged by its name and its value together.

Training code is full of keys and tokens that are not secrets (`class_token: learnable`), so under
such a name only a random value counts. Under `password` or `api_key`, one that a person made up
counts too.
"""

import re
from enum import IntEnum
from functools import lru_cache


class Name(IntEnum):
    """How strongly a name suggests a secret: `prompt_key`, `groq_key`, `mq_pass`, `api_key`."""

    PLAIN = 0
    AMBIGUOUS = 1
    PASS = 2
    KEY = 3
    PASSWORD = 4


_SERVERS = "admin|db|database|e?mail|ftp|mongo|mysql|pg|postgres|redis|require|root|smtp|ssh|user"
# Each is matched against the end of a name that is spelled as lower-case words. The first wins.
_NAMES = {
    Name.PLAIN: (
        "(cache|commit|data|hash|id|idempotency|input|label|object|output|partition|primary"
        "|prompt|pub|public|recv|response|run|sort|target|text) keys?"
        "|([be]o[a-z]|image|pad|page|unk) token|(backward|first|forward|last|per|second) pass"
    ),
    Name.PASSWORD: f"[a-z]*(password|passwd|passphrase)|({_SERVERS}) ?(pass|pwd?)",
    Name.KEY: (
        "(access|api|auth|encryption|licen[cs]e|master|private|secret|signing|subscription|wandb)"
        " ?keys?|(access|api|auth|bearer|bot|github|hf|hub|refresh|service|session) ?tokens?"
        "|secret|authorization|credentials"
    ),
    Name.PASS: "pass|pwd?",
    Name.AMBIGUOUS: "keys?|token|secrets|secret id|credential|creds|auth|cookie|pat",
}
_VARIANT = "( (dev|prod|staging|test|old|new|backup|base|data|str|value|v|b))?"
_NAME_ENDS = {kind: re.compile(rf"\b({words}){_VARIANT}$") for kind, words in _NAMES.items()}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|null|none|~|<.*>|\[.*\]|\$\{.*\}|\$[A-Z_]+")
# A variable, a template or a path says where the secret is kept, and the code needs that.
_REFERENCE = re.compile(
    r"^[$<{%!*&?@]\W*[A-Za-z_]*\d?(\W|$)|^--[a-z]|^[~.]*/[a-z_.-]+(/|$)|\$[{(]|\{\w*\}"
)
_VARIABLE = re.compile(r"\$\w+|[A-Z]+\d?(_[A-Z]*\d?)+|[\w/.-]+\.[a-z]{2,5}|[a-z_]+(\.[a-z_]+)+")
_PLACEHOLDER = re.compile(
    r"(?ai)your|here|example|dummy|fake|placeholder|change.?me|replace|redacted|todo|xxx|\*\*\*|\.\.\."
    r"|^(\W*|(my|the|a|some|test)?[ _-]?(api|access|auth|secret)?[ _-]?"
    r"(pass(word|wd|phrase)?|pwd?|secret|key|token)|empty|required|optional|str(ing)?)$"
)
_RUN = re.compile(r"[A-Za-z\d]+")
_PIECE = re.compile(rf"{_WORD.pattern}|\d+")
_CLASS_NAME = re.compile(r"(?=.*[a-z]{4})(?:[A-Z][a-z]{2,}+|[A-Z]|\d)+")


@lru_cache(maxsize=4096)
def judge_name(name: str) -> Name:
    words = " ".join(_WORD.findall(name)).lower()
    return next((kind for kind, end in _NAME_ENDS.items() if end.search(words)), Name.PLAIN)


def is_no_value(value: str) -> bool:
    return bool(_NO_VALUE.fullmatch(value))


def is_stand_in(value: str) -> bool:
    """Whether `value` only stands for a secret, as `$HF_TOKEN` and `your_key_here` do."""
    if is_no_value(value) or _REFERENCE.search(value) or _VARIABLE.fullmatch(value):
        return True
    return bool(_PLACEHOLDER.search(value)) and not looks_random(value)


def looks_random(value: str) -> bool:
    """Whether a machine made it. Entropy would not tell: a long tensor name has as much as hex."""
    runs = _RUN.findall(value)
    longest = max(runs, key=len, default="")
    if len(longest) < 12 or len(set(longest)) < 3:
        return False
    if len(longest) >= 20 and longest in (longest.lower(), longest.upper()):
        return True
    if len(value) < 24 and _CLASS_NAME.fullmatch(longest):
        return False
    # Words run on for several letters. Random text keeps switching between cases and digits.
    switches = sum(len(_PIECE.findall(run)) - 1 for run in runs)
    return switches >= sum(map(len, runs)) / 5
