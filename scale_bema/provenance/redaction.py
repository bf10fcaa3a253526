"""Takes secrets out of configs, command lines and the text of files.

A secret is known by its name (`api_key`) or by its form (`hf_…`). Training code is full of keys
and tokens that are not secrets, so a name's last two words decide: `prompt_key`, `eos_token`,
`max_tokens` and `tokenizer` stay.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from scale_bema.errors import InputError

REDACTED = "REDACTED"  # A bare word is valid wherever the secret was: YAML, shell, a URL.
MAX_DEPTH = 100

_PASSWORDS = {"password", "passwd", "passphrase"}
_SECRETS = _PASSWORDS | {"secret", "secrets", "apikey", "authtoken", "authorization", "credentials"}
_BEFORE_SECRET_KEY = re.compile(
    "api|access|account|anthropic|app|auth|aws|client|comet|encryption|hf|licen[cs]e|master|openai"
    "|private|secret|service|signing|ssh|subscription|wandb"
)
_BEFORE_PLAIN_TOKEN = re.compile(
    "[be]o[a-z]|pad|padding|unk|sep|cls|mask|special|start|begin|end|stop|first|last|next|new|per"
    "|image|video|audio|prefix|suffix|middle|prompt|response|answer|think|placeholder|sentinel"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NUMBER = re.compile(r"[-+]?[\d._]+[eE][-+]?\d+")
_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|null|none|~|<.*>|\[.*\]|\$\{.*\}|\$[A-Z_]+")

# Every repeat is bounded or starts at a word's edge, which keeps the scan of a long line linear.
_KNOWN_FORM = re.compile(
    r"""\b(?:
        hf_[A-Za-z0-9]{30,} | wandb_v1_\w{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,}
      | glpat-[\w-]{20,} | nvapi-[\w-]{30,} | sk-(?=[\w-]{0,200}[A-Z])[\w-]{30,}
      | xox[abprs]-[\w-]{20,} | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35}
      | eyJ[\w-]{10,1000}+\.eyJ[\w-]{10,8000}+\.[\w-]{10,}
    )""",
    re.VERBOSE | re.ASCII,
)
_SECRET_AFTER_PREFIX = (
    # In a URL of these three schemes, `a:b@c` is a repository or an image with its version.
    re.compile(
        r"(://(?<!github://)(?<!git://)(?<!docker://)[^\s/:@'\"]{0,200}:)"
        r"[^\s/@'\"${<%][^\s/@'\"]{0,500}(?=@)"
    ),
    re.compile(r"(https?://)[\w-]{20,500}(?=@)"),
    re.compile(r"(Bearer )(?=[\w.~+/-]{0,200}\d)[\w.~+/=-]{12,}"),
    re.compile(r"(wandb(?: |\.)login\b[^\n]{0,80}?)\b[0-9a-f]{40}\b"),
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])
    (?P<name>[\w.-]{0,100}(?i:key|token|secret|passw(?:or)?d|passphrase|authorization))
    (?P<sign> :- | \\?["'],[ ]?(?=\\?["'])
      | (?:\\?["'])?\]?(?::[ ]str)?[ \t]{0,40}[:=][ \t]{0,40} | [ \t]{1,40} )
    # Quotes are escaped in a notebook's cells, and in JSON on a command line.
    (?: (?P<quote>\\?["'])(?P<quoted>[^"'\n\\]{1,4096})(?P=quote)
      | (?P<bare>[^\s"'`\\,;&(){}\[\]=|>][^\s"'`\\,;&(){}\[\]]{0,4095}) )""",
    re.VERBOSE,
)
_SETS_VARIABLE = re.compile(r"(?:\bexport|(?P<no_sign>\bENV|%env|\bsetenv)) \Z")
_TOO_LONG_FOR_A_NAME = re.compile(r"[A-Za-z0-9+/-]{32,}")
_PART_OF_TENSOR_NAME = re.compile(r"[a-z_]++(\d{1,2}[a-z_]*)?|\d{1,3}")
# W&B's older keys look like commits, and configs keep them under `wandb:` as plain `key`.
_WANDB_KEY = re.compile(r"""(\bkey\\?["']?[ \t]{0,40}[:=][ \t]{0,40}\\?["']?)[0-9a-f]{40}\b""")
_SECRET_WORD = re.compile(r"key|token|secret|passw|passphrase|authorization")
_PEM_BOUNDARY = re.compile(r"-----(BEGIN|END) [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40}")


def redact(obj: Any) -> Any:
    """A copy of `obj` made of JSON's types, with each secret replaced by "REDACTED"."""
    return _redact(obj, secret=False, depth=0)


def redact_text(text: str, *, settings: bool) -> str:
    """`text` without its secrets.

    In `settings` (YAML, shell and so on) a bare word is a value. In code it is a variable, and a
    frozen copy must still run, so there a value must look random, and be quoted, exported or too
    long for a variable.
    """
    text = _KNOWN_FORM.sub(REDACTED, text)
    for pattern in _SECRET_AFTER_PREFIX:
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    if "wandb" in text:
        text = _WANDB_KEY.sub(rf"\g<1>{REDACTED}", text)
    return "\n".join(
        _ASSIGNMENT.sub(lambda match: _redact_assignment(match, settings), line)
        if _SECRET_WORD.search(line.lower())
        else line
        for line in text.split("\n")
    )


def holds_private_key(text: str) -> bool:
    """Looks for base64 beside a PEM key's BEGIN or END line: a diff may show only one end."""
    for boundary in _PEM_BOUNDARY.finditer(text):
        start, end = boundary.span()
        after, before = text[end : end + 240], text[max(start - 140, 0) : start]
        if _BASE64.search(after if boundary[1] == "BEGIN" else before):
            return True
    return False


def _redact(obj: Any, secret: bool, depth: int, section: str = "") -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"The config is nested more than {MAX_DEPTH} deep, or contains itself.")
    if isinstance(obj, Enum):
        obj = obj.value
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        obj = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
    elif type(obj).__name__.endswith("Namespace"):
        obj = vars(obj)
    if isinstance(obj, Mapping):
        return {str(k): _redact_entry(section, str(k), v, secret, depth) for k, v in obj.items()}
    if isinstance(obj, set | frozenset):
        obj = sorted(obj, key=str)
    if isinstance(obj, Sequence) and not isinstance(obj, str | bytes):
        pairs = zip([None, *obj], obj, strict=False)
        return [
            _redact(item, secret or _is_secret_flags_value(before, item), depth + 1)
            for before, item in pairs
        ]
    if obj is None or isinstance(obj, bool | int | float):
        return obj
    return _redact_string(str(obj), secret)


def _redact_entry(section: str, name: str, value: Any, secret: bool, depth: int) -> Any:
    if type(value) is int and _is_password(name):
        return REDACTED
    secret = secret or _is_secret_name(name) or _is_secret_name(f"{section}.{name}")
    return _redact(value, secret, depth + 1, section=name)


def _redact_string(text: str, secret: bool) -> str:
    if (secret and not _NO_VALUE.fullmatch(text)) or holds_private_key(text):
        return REDACTED
    option = re.fullmatch(r"(?s)([\w.+-]+)=(.*)", text)
    if option and _is_secret_name(option[1]) and not _NO_VALUE.fullmatch(option[2]):
        return f"{option[1]}={REDACTED}"
    return redact_text(text, settings=True)


def _redact_assignment(match: re.Match[str], settings: bool) -> str:
    name, quote = match["name"], match["quote"] or ""
    value = match["quoted"] or match["bare"]
    is_flag = name.startswith("--")
    command = _SETS_VARIABLE.search(match.string, max(match.start() - 8, 0), match.start())
    takes_space = is_flag or (command is not None and command["no_sign"])
    if not _is_secret_name(name) or (match["sign"].isspace() and not takes_space):
        return match[0]
    # Code that converts weights is full of `hf_key = "model.layers.0.mlp.up_proj.weight"`.
    if name.lower().endswith("key") and _is_tensor_name(value):
        return match[0]
    # A reference or a path says where the secret is kept, and the code needs it.
    if _NO_VALUE.fullmatch(value) or re.match(r"[$<{%!*]|--|~/|\./|/[a-z]+/", value):
        return match[0]
    if settings and "," not in match["sign"]:
        is_word = value.isascii() and re.search("[A-Za-z]", value) and not _NUMBER.fullmatch(value)
        found = bool(is_word) and (_is_password(name) or len(value) >= 8)
    else:
        is_literal = quote or is_flag or command or _TOO_LONG_FOR_A_NAME.match(value)
        found = bool(is_literal) and _looks_random(value, 6 if _is_password(name) else 12)
    return f"{name}{match['sign']}{quote}{REDACTED}{quote}" if found else match[0]


def _looks_random(value: str, length: int) -> bool:
    return len(value) >= length and bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^\s{}]+", value))


def _is_tensor_name(value: str) -> bool:
    return "." in value and all(map(_PART_OF_TENSOR_NAME.fullmatch, value.split(".")))


def _is_secret_flags_value(before: Any, item: Any) -> bool:
    is_flag = isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before) is not None
    return is_flag and _is_secret_name(before) and not str(item).startswith("--")


def _is_password(name: str) -> bool:
    return name.lower().endswith(tuple(_PASSWORDS))


def _is_secret_name(name: str) -> bool:
    *_, before, last = ["", "", *(word.lower() for word in _WORD.findall(name))]
    if last == "key":
        return _BEFORE_SECRET_KEY.fullmatch(before) is not None
    if last == "token":
        return _BEFORE_PLAIN_TOKEN.fullmatch(before) is None
    return last in _SECRETS or _is_password(name)
