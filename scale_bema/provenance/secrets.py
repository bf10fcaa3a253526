"""Takes secrets out of configs, command lines and the text of files."""

import dataclasses
import re
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any

from scale_bema.errors import InputError
from scale_bema.provenance.randomness import (
    Span,
    Syntax,
    find_random_values,
    has_random_part,
    words_of,
)

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner


# JOINED provenance.passwords:
# Finds the secrets that are short or that a person made up, by a telling name or command.
#
# The patterns read a file in lower case, and each starts with a literal, which `re` finds many times
# faster than a choice of words. Repeats are bounded, so time grows linearly with a line.

# These are matched against the words of a name.
_PASSWORD = re.compile(
    r"(password|passwd|passphrase"
    r"|\b(admin|db|mail|mysql|pg|redis|root|smtp|ssh|user) ?(pass|pwd?))$"
)
_KEY = re.compile(
    r"\b((access|api|auth|encryption|licen[cs]e|master|private|secret|signing|wandb) ?keys?"
    r"|(access|api|auth|bearer|bot|github|hf|hub|refresh|service|session) ?tokens?"
    r"|secret|authorization|credentials)$"
)

_QUOTE = r"""\\?["']"""  # Escaped in a notebook's cells, and in JSON on a command line.
_ASSIGNMENT = rf"""(?P<name>(?:word|wd|phrase|d)?)
  (?P<sign>
      (?P<block>:[ ][>|][-+]?\r?\n[ ]++)                         # YAML, on the next line
    | (?:{_QUOTE})?\]? (?::[ ][\w\[\] |]{{3,20}}?(?=[ ]=))?      # An annotation
        [ \t]*+ (?: :- | [?:]?[:=](?!=)[ \t]*+ )                 # YAML, Python, make, a default
    | ["']?\r?\n[ ]++value:[ ]                                   # Kubernetes
    | {_QUOTE},[ ]?(?={_QUOTE})                                  # The next argument
    | >(?=[^<>\s]{{1,200}}+</)                                   # XML
    | [ \t]++ )
  (?: (?P<quote>{_QUOTE})(?P<quoted>[^"'\n\\]{{4,200}}+)(?P=quote) | (?P<bare>
      (?(block)|(?<=:[ ])) [^\s"'`{{\[|>][^\r\n"'`\\,{{}}]{{3,200}}?
        (?=[ \t]{{0,80}}+(?:(?<=\s)\#|[\r\n]|\Z))
    | [^\s"'`\\,;&(){{}}\[\]=|<>][^\s"'`\\,;&(){{}}\[\]<]{{3,200}}+(?![(\[]) ))"""
_ASSIGNMENTS = [
    re.compile(word + _ASSIGNMENT, re.VERBOSE) for word in ("key", "token", "secret", "pass", "pw")
]
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"

_TYPED = r"""(?P<value>[^\s"'`\\;&|)]{4,200}+)"""
_SECOND_OF_PAIR = rf"\([^(),\n]{{1,80}}+, ?{_QUOTE}{_TYPED}{_QUOTE}\)"
_PLACES = {
    # In a URL of these three schemes, `a:b@c` is a repository or an image with its version.
    r"://(?<!github://)(?<!git://)(?<!docker://)"
    r"""[^\s/:@'"]{0,200}+:(?P<value>[^\s/@'"]{1,500}+)@""": "password in a URL",
    rf"curl(?:\\\n|[^\n\\]){{0,400}}?\s(?:-u ?|--user[ =])"
    rf"[^\s:]{{0,80}}+:{_TYPED}": "password of curl",
    rf"auth=?{_SECOND_OF_PAIR}": "password of auth",
    rf"login{_SECOND_OF_PAIR}": "password of login",
    rf"""login [^\n;&|]{{0,120}}?(?<= )-p ["']?{_TYPED}""": "password of login",
    rf"""mysql\w{{0,8}} [^\n;&|]{{0,120}}?(?<= )-p["']?{_TYPED}""": "password of mysql",
    rf"""sshpass -p ?["']?{_TYPED}""": "password of sshpass",
    r"(?P<value>akia(?<![\w+/]akia)[a-z\d]{16})\b": "AWS key",  # Kingfisher wants its secret too.
}

NO_VALUE = re.compile(r"(?i)|true|false|yes|no|null|none|~|<.*>|\[.*\]|\$\{.*\}|\$[A-Z_]+")
# A variable, a template or a path says where the secret is kept, and the code needs that.
_REFERENCE = re.compile(
    r"^[$<{%!*&?@]\W*[A-Za-z_]*\d?([ ./:|)}>-]|\W*$)|^--[a-z]|^[~.]*/[a-z_.-]+(/|$)|\$[{(]|\{\w*\}"
    r"|^(\$\w+|[A-Z]+\d?(_[A-Z]*\d?)+|[\w/.-]+\.[a-z]{2,5}|[a-z_]+(\.[a-z_]+)+)$"
)
_PLACEHOLDER = re.compile(
    r"(?ai)your|here|example|dummy|fake|placeholder|change.?me|replace|redacted|todo|xxx|\*\*\*|\.\.\."
    r"|^(\W*|[a-z_ -]*(pass(word|wd|phrase)?|pwd?|secret|key|token)([_ ][a-z_ ]+)?\W?"
    r"|empty|required|optional|str(ing)?)$"
)


def is_password_name(name: str) -> bool:
    return bool(_PASSWORD.search(words_of(name)))


def is_secret_name(name: str) -> bool:
    """Whether `name` can only mean a secret. Training code is full of other keys and tokens."""
    return is_password_name(name) or bool(_KEY.search(words_of(name)))


def is_stand_in(value: str) -> bool:
    """Whether `value` only stands for a secret, as `$HF_TOKEN` and `your_key_here` do."""
    return bool(NO_VALUE.fullmatch(value) or _REFERENCE.search(value) or _PLACEHOLDER.search(value))


def find_passwords(data: bytes, syntax: Syntax) -> Iterator[Span]:
    # Latin-1 keeps each byte's offset, whatever the file's encoding.
    text, lower = data.decode("latin-1"), data.lower().decode("latin-1")
    for pattern, rule in _PLACES.items():
        for match in re.finditer(pattern, lower):
            if not is_stand_in(text[slice(*match.span("value"))]):
                yield Span(*match.span("value"), rule)
    for assignment in _ASSIGNMENTS:
        for match in assignment.finditer(lower):
            line = text[max(match.start() - 200, 0) : match.end("name")].rpartition("\n")[2]
            name = line[len(line.rstrip(_NAME_CHARACTERS)) :]
            span = match.span("quoted" if match["quote"] else "bare")
            value = text[slice(*span)]
            if _is_value(match, line, name, syntax) and _is_secret(name, value, syntax):
                yield Span(*span, f"value of {name}")


def _is_value(match: re.Match[str], line: str, name: str, syntax: Syntax) -> bool:
    """Whether the name is set to a literal: not to a variable, and not just followed by prose."""
    sign = match["sign"]
    if sign.isspace():
        return name.startswith("-") or line.removesuffix(name).endswith(("ENV ", "env "))
    if "," in sign:
        return name.startswith("-") or name.isupper()
    if match["quote"]:
        return True
    if syntax != "code":  # A vocabulary has `"password": 1234`.
        return not (sign.startswith('"') and re.fullmatch(r"\d{1,6}", match["bare"]))
    in_string = line.count('"') % 2 or line.count("'") % 2
    return sign == "=" and bool(in_string or name.isupper() or name.startswith("-"))


def _is_secret(name: str, value: str, syntax: Syntax) -> bool:
    has_digit = any(map(str.isdigit, value))
    if not is_secret_name(name):
        # Under any other key or token, a value counts that is too short for the general rule.
        is_pass = name.upper() == name and name.endswith(("_PASS", "_PW", "_PWD"))
        is_short = re.fullmatch(r"[A-Za-z\d]{8,31}", value) and not value.startswith("0x")
        return bool(is_short) and (has_digit if is_pass else has_random_part(value))
    if is_stand_in(value):
        return False
    if syntax != "code":  # A form has `"password": "Enter it twice"`.
        return is_password_name(name) and not value[0].isupper() if " " in value else True
    is_long_password = is_password_name(name) and len(value) >= 8
    return " " not in value and len(value) >= 6 and (has_digit or is_long_password)


# JOINED provenance.detection:
# Finds the secrets in a file's bytes.
#
# Kingfisher's rules know several hundred providers' keys by their form. Our own two rules add any
# other long random value, and passwords.

PRIVATE_KEY = "private-key"
_FILES_PER_BATCH = 50
_BASE64 = re.compile(rb"[A-Za-z\d+/]{60}")
_ALLOWED = re.compile(rb"pragma: allowlist secret|gitleaks:allow|kingfisher:ignore")


def find_secrets(data: bytes, syntax: Syntax, *, scanner: bool = True) -> list[Span]:
    """In order, and without overlaps. `scanner=False` leaves out Kingfisher's rules."""
    return _merged(data, [*(_by_form(data) if scanner else ()), *_by_context(data, syntax)])


def find_secrets_in_all(files: Sequence[tuple[bytes, Syntax]]) -> list[list[Span]]:
    """Our rules go first, while Kingfisher's may still be loading."""
    ours = _in_batches(files, _by_context)
    theirs = _in_batches(files, lambda data, _: list(_by_form(data)))
    return [
        _merged(data, theirs.get(index, []) + ours.get(index, []))
        for index, (data, _) in enumerate(files)
    ]


def _in_batches(
    files: Sequence[tuple[bytes, Syntax]], find: Callable[[bytes, Syntax], list[Span]]
) -> dict[int, list[Span]]:
    """A call costs more than a small file does, so those are scanned singly only on suspicion."""
    single: list[int] = []
    small: dict[Syntax, list[int]] = defaultdict(list)
    for index, (data, syntax) in enumerate(files):
        # Zero bytes could make Kingfisher read a whole batch as UTF-16.
        (single if len(data) > 4000 or b"\0" in data else small[syntax]).append(index)
    for syntax, indices in small.items():
        for start in range(0, len(indices), _FILES_PER_BATCH):
            batch = indices[start : start + _FILES_PER_BATCH]
            # The `#-` keeps the end of one file from saying anything about the start of the next.
            if find(b"\n#-\n".join(files[index][0] for index in batch), syntax):
                single += batch
    return {index: find(*files[index]) for index in single}


@cache
def load_scanner() -> Future["Scanner"]:
    """Loads in the background: with an empty cache, compiling the rules takes seconds.

    It scans offline. Only Kingfisher's `Validator`, which we never make, contacts a provider.
    """
    from kingfisher_sdk import Scanner

    pool = ThreadPoolExecutor(1)
    scanner = pool.submit(Scanner)
    pool.shutdown(wait=False)
    return scanner


def _merged(data: bytes, found: list[Span]) -> list[Span]:
    spans: list[Span] = []
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        if _ALLOWED.search(data[span.end : span.end + 500].partition(b"\n")[0]):
            continue
        if spans and span.start < spans[-1].end:
            rule = PRIVATE_KEY if span.rule == PRIVATE_KEY else spans[-1].rule
            spans[-1] = Span(spans[-1].start, max(span.end, spans[-1].end), rule)
        else:
            spans.append(span)
    return spans


def _by_form(data: bytes) -> Iterator[Span]:
    for finding in load_scanner().result().scan(data):
        start, end = finding.location["start_offset"], finding.location["end_offset"]
        rule, value = finding.rule_id.partition(".")[2], data[start:end].decode("latin-1")
        if rule == PRIVATE_KEY:
            # Code that handles keys has their BEGIN and END lines too, with no base64 between.
            end = max(end, data.find(b"-----END", start))
            found = bool(_BASE64.search(data, start, end))
        else:
            # Embedded data, such as a notebook's picture, matches a short prefix by chance.
            is_embedded = start > 60 and _BASE64.match(data, start - 60, start)
            found = not is_embedded and (has_random_part(value) or not is_stand_in(value))
        # An invisible finding, such as an account's name, only supports another one. The one for
        # curl covers the quotes and the user too, so our own rule stands in for it.
        if found and finding.visible and rule != "curl-auth-user":
            yield Span(start, end, rule)


def _by_context(data: bytes, syntax: Syntax) -> list[Span]:
    random_values = () if syntax == "data" else find_random_values(data, in_code=syntax == "code")
    return [*find_passwords(data, syntax), *random_values]


# JOINED provenance.redaction:
# Takes secrets out of configs, command lines and the text of files.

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
