"""Finds the secrets that are too short or too plain to look random, by their name or command.

The patterns read a file in lower case, and each starts with a literal, which `re` finds many times
faster than a choice of words. Repeats are bounded, so the time grows linearly with a line.
"""

import re
import string
from collections.abc import Iterator

from scale_bema.provenance.randomness import has_random_part, words_of

# These two are matched against `words_of(name)`.
_PASSWORD_NAME = re.compile(
    r"(password|passwd|passphrase"
    r"|\b(admin|db|mail|mysql|pg|redis|root|smtp|ssh|user) ?(pass|pwd?))$"
)
_KEY_NAME = re.compile(
    r"\b((access|api|auth|encryption|licen[cs]e|master|private|secret|signing|wandb) ?keys?"
    r"|(access|api|auth|bearer|bot|github|hf|hub|refresh|service|session) ?tokens?"
    r"|secret|authorization|credentials)$"
)

_QUOTE = r"""\\?["']"""  # Escaped in a notebook's cells, and in JSON on a command line.
# What follows "key", "pass" and so on: the rest of the name, a sign, and a quoted or bare value.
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
      # In YAML, the rest of the line up to a comment
      (?(block)|(?<=:[ ])) [^\s"'`{{\[|>][^\r\n"'`\\,{{}}]{{3,200}}?
        (?=[ \t]{{0,80}}+(?:(?<=\s)\#|[\r\n]|\Z))
      # Elsewhere one word, unless it is called or indexed
    | [^\s"'`\\,;&(){{}}\[\]=|<>][^\s"'`\\,;&(){{}}\[\]<]{{3,200}}+(?![(\[]) ))"""
_ASSIGNMENTS = [
    re.compile(word + _ASSIGNMENT, re.VERBOSE) for word in ("key", "token", "secret", "pass", "pw")
]
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"

# Commands and calls that take a password, each with its rule's name. Kingfisher misses most.
_ARGUMENT = r"""(?P<value>[^\s"'`\\;&|)]{4,200}+)"""
_SECOND_OF_PAIR = rf"\([^(),\n]{{1,80}}+, ?{_QUOTE}{_ARGUMENT}{_QUOTE}\)"
_COMMANDS = {
    # In a URL of these three schemes, `a:b@c` is a repository or an image with its version.
    r"://(?<!github://)(?<!git://)(?<!docker://)"
    r"""[^\s/:@'"]{0,200}+:(?P<value>[^\s/@'"]{1,500}+)@""": "password in a URL",
    rf"curl(?:\\\n|[^\n\\]){{0,400}}?\s(?:-u ?|--user[ =])"
    rf"[^\s:]{{0,80}}+:{_ARGUMENT}": "password of curl",
    rf"auth=?{_SECOND_OF_PAIR}": "password of auth",
    rf"login{_SECOND_OF_PAIR}": "password of login",
    rf"""login [^\n;&|]{{0,120}}?(?<= )-p ["']?{_ARGUMENT}""": "password of login",
    rf"""mysql\w{{0,8}} [^\n;&|]{{0,120}}?(?<= )-p["']?{_ARGUMENT}""": "password of mysql",
    rf"""sshpass -p ?["']?{_ARGUMENT}""": "password of sshpass",
    r"(?P<value>akia(?<![\w+/]akia)[a-z\d]{16})\b": "AWS key",  # Kingfisher needs its secret too.
}

NO_VALUE = re.compile(r"(?i)|true|false|yes|no|null|none|~|<.*>|\[.*\]|\$\{.*\}|\$[A-Z_]+")
# A variable, a template or a path only points to the secret, and the code needs it in order to run.
_REFERENCE = re.compile(
    r"^[$<{%!*&?@]\W*[A-Za-z_]*\d?([ ./:|)}>-]|\W*$)"  # $NAME, <name>, !env NAME, ???
    r"|^--[a-z]"  # The next flag
    r"|^[~.]*/[a-z_.-]+(/|$)"  # A path
    r"|\$[{(]|\{\w*\}"  # ${...}, $(...) or {name}, anywhere in the value
    r"|^(\$\w+|[A-Z]+\d?(_[A-Z]*\d?)+"  # $k8s_db, OPENAI_API_KEY
    r"|[\w/.-]+\.[a-z]{2,5}|[a-z_]+(\.[a-z_]+)+)$"  # A file's name, args.hub_token
)
# Dummy values, as examples and docs have in place of a secret.
_DUMMY = re.compile(
    r"(?ai)your|here|example|dummy|fake|placeholder|change.?me|replace|redacted|todo|xxx|\*\*\*|\.\.\."
    r"|^(\W*|[a-z_ -]*(pass(word|wd|phrase)?|pwd?|secret|key|token)([_ ][a-z_ ]+)?\W?"
    r"|empty|required|optional|str(ing)?)$"
)


def find_passwords(data: bytes, *, in_code: bool) -> Iterator[tuple[int, int, str]]:
    """Each password's start, end and rule. If `in_code`, an unquoted word is a variable."""
    # Latin-1 keeps each byte's offset, whatever the file's encoding.
    text, lower = data.decode("latin-1"), data.lower().decode("latin-1")
    for pattern, rule in _COMMANDS.items():
        for match in re.finditer(pattern, lower):
            if not is_placeholder(text[slice(*match.span("value"))]):
                yield *match.span("value"), rule
    for assignment in _ASSIGNMENTS:
        for match in assignment.finditer(lower):
            line = text[max(match.start() - 200, 0) : match.end("name")].rpartition("\n")[2]
            name = line[len(line.rstrip(_NAME_CHARACTERS)) :]
            span = match.span("quoted" if match["quote"] else "bare")
            value = text[slice(*span)]
            is_literal = _assigns_literal(match, line, name, in_code)
            if is_literal and _is_secret_value(name, value, in_code):
                yield *span, f"value of {name}"


def is_password_name(name: str) -> bool:
    return bool(_PASSWORD_NAME.search(words_of(name)))


def is_secret_name(name: str) -> bool:
    """Whether `name` can only mean a secret. Training code is full of other keys and tokens."""
    return is_password_name(name) or bool(_KEY_NAME.search(words_of(name)))


def is_placeholder(value: str) -> bool:
    """Whether `value` only stands for a secret, as `$HF_TOKEN` and `your_key_here` do."""
    return bool(NO_VALUE.fullmatch(value) or _REFERENCE.search(value) or _DUMMY.search(value))


def _assigns_literal(match: re.Match[str], line: str, name: str, in_code: bool) -> bool:
    """Whether the name is set to a literal: not to a variable, and not just followed by prose."""
    sign = match["sign"]
    if sign.isspace():  # `--password x`, or a Dockerfile's `ENV PASSWORD x`
        return name.startswith("-") or line.removesuffix(name).endswith(("ENV ", "env "))
    if "," in sign:  # `["--password", "x"]`, or `setdefault("PASSWORD", "x")`
        return name.startswith("-") or name.isupper()
    if match["quote"]:
        return True
    if not in_code:  # A vocabulary has `"password": 1234`.
        return not (sign.startswith('"') and re.fullmatch(r"\d{1,6}", match["bare"]))
    # In code, a bare value is a literal only in a shell command or a connection string.
    in_string = line.count('"') % 2 or line.count("'") % 2
    return sign == "=" and bool(in_string or name.isupper() or name.startswith("-"))


def _is_secret_value(name: str, value: str, in_code: bool) -> bool:
    has_digit = any(map(str.isdigit, value))
    if not is_secret_name(name):
        # Under a name such as JUDGE_KEY, this catches keys too short for `find_random_values`.
        if not re.fullmatch(r"[A-Za-z\d]{8,31}", value) or value.startswith("0x"):
            return False
        is_password_variable = name.upper() == name and name.endswith(("_PASS", "_PW", "_PWD"))
        return has_digit if is_password_variable else has_random_part(value)
    if is_placeholder(value):
        return False
    if " " in value:  # A passphrase counts, but not a form's `"password": "Enter it twice"`.
        return not in_code and is_password_name(name) and not value[0].isupper()
    if not in_code:
        return True
    # Code is full of strings that only name a secret, such as `SECRET = "client"`.
    return len(value) >= 6 and (has_digit or (is_password_name(name) and len(value) >= 8))
