"""Finds long random values. Each counts as a secret, unless its context shows a hash or an id.

Entropy cannot tell a key from a name, since a long tensor name has as much. So each pair of
neighbouring characters gets a score: roughly the bits by which it is likelier in random text than
in a name. A word is random if some stretch of it scores high enough.
"""

import re
import string
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

import numpy as np

_SHORTEST_KEY, _LONGEST_KEY = 16, 4096
_SUSPICIOUS, _LIKELY, _CERTAIN = 20, 26, 34  # Thresholds of a stretch's score.
_REACH = 400  # How far from a value its name is looked for. The limit keeps the time linear.

_SEPARATORS = "_-./~%"
_IN_VALUE = string.ascii_letters + string.digits + "+" + _SEPARATORS

# For each letter, the letters that follow it in PyTorch's and Transformers' code: first those that
# do so more often than by chance, then those down to a fifth as often. All other pairs are rare.
_FOLLOWERS = {
    "a": ("bcdgilmnprstu", "fkvwxy"),
    "b": ("aeilou", "crsy"),
    "c": ("aehiklortu", "csy"),
    "d": ("aeiosu", "cdlrty"),
    "e": ("acdefglmnprstvx", "bioquwy"),
    "f": ("aefilou", "prsty"),
    "g": ("eir", "aghlmnopsu"),
    "h": ("aeio", "rstu"),
    "i": ("abcdefglmnoprstvz", "x"),
    "j": ("", "eos"),
    "k": ("e", "ailsw"),
    "l": ("aeilostuy", "dfmpv"),
    "m": ("aeiopu", "blms"),
    "n": ("acdegiostv", "fhklnpuy"),
    "o": ("cdlmnoprstuvw", "abefgikx"),
    "p": ("aeiloprstu", "dhpy"),
    "q": ("u", "w"),
    "r": ("acdegimnorstu", "fklpvwy"),
    "s": ("acehiopstu", "fklmqwy"),
    "t": ("acehiorstuy", "dlmpw"),
    "u": ("abcelmnprst", "dfgi"),
    "v": ("aei", "o"),
    "w": ("ai", "ehnors"),
    "x": ("p", "aceit"),
    "y": ("", "eimnopst"),
    "z": ("e", "ai"),
}
_HEX = re.compile(rb"(?i)[\da-f]{20,}|[\da-f]{4,}+(?:-[\da-f]{4,}+){3,}")
# A word with symbols in it, as a password generator makes them, after any `NAME=` or `--flag=`.
_PUNCTUATED = (
    rb"""(?=[\w()=+-]*+[!@#$%^&*])(?:[A-Z_]{3,}=|--[\w-]+=)?+"""
    rb"""([\w()=+!@#$%^&*-]{16,200}+)(?![^\s"'`\\])"""
)
# Terms that are no secrets, but would get a high score.
_JARGON = re.compile(
    r"(?<![A-Za-z\d])(0x)?([\da-f]{7,}+|[\dA-F]{7,}+)[ULul]*(?![A-Za-z\d])"  # A hash or a constant
    r"|^[a-z]+20[0-3]\d[a-z]+$"  # A citation's key
    r"|^[AC-IK-NP-TVWY]{20,}$"  # A protein
    r"|(?i:([cdeptv]p\d\d?){2,}|e\dm\d(fnu?z?)?|[acgt]{12,})"  # A parallel layout, an FP8 type, DNA
)
# The parts of a word that are not redacted: a flag, a URL's host and folders, a file's suffix.
_PLAIN_START = re.compile(
    r"(?:-p|[-+])?(?://|[~.]*/(?=[a-z]{2}))?(?:(?:[a-z_-]{2,20}\d{0,2}|v\d|d|[A-Z]?\d{4,})[./])*+"
)
_PLAIN_END = re.compile(r"(?:[./][a-z_-]{2,15})*[./]?$")

# The patterns from here on recognise values that are random, and yet not secret.
_PUBLIC_DATA = [
    # A notebook's picture, and a data URL.
    re.compile(rb"""image/[a-z]++\\?"\s*+:\s*+\[?(?:\s*+"(?:[\w+/=]|\\n)*+",?(?!:))++"""),
    re.compile(rb";base64,[\w+/=\\]++"),
    re.compile(rb"-----BEGIN (?:CERTIFICATE|[A-Z ]{0,9}PUBLIC KEY[A-Z ]{0,9})-----[^-]*+-----END"),
    re.compile(rb" AAAA[BCE][23][NV][zj][\w+/]++"),  # An SSH public key.
    re.compile(rb" h1:[\w+/]{43}="),  # go.sum
]
_UUID = re.compile(r"(?i)[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
_FILE_PATH = re.compile(r"(?:[~.]*/[a-z_.-]{2,}|[a-z_-]{4,}|(?:s3|gs|hf|file):/)/")
_URL = re.compile(r"(?i)(http|ws)s?://|url|\bapi\b|\.com/|/v\d/")
_REPOSITORY = re.compile(r"git|hugging|/(blob|tree|commits?|raw|resolve)/")
_FILE_NAME = re.compile(r"[\w/+.-]*\.[a-z][a-z\d]{1,10}(?![\w./@-])")
# Before a hash: a git command, a patch's header, `action@`, `package.tgz#`, or a version, `"1-`.
_BEFORE_HASH = re.compile(r'(\bgit [^;&|:#]*|^index (\w+\.\.)?|\w[@#]|"\d-)$')
# After a hash: the rest of a file's name, the path that `sha256sum` prints, or a JSON key's `": {`.
_AFTER_HASH = re.compile(rf'{_FILE_NAME.pattern}| [ *][\w-]*[./][\w./-]+\r?(\n|$)|": \{{')
# These three are matched against `words_of(name)`. The first overrules the others.
_SECRET_NAME = re.compile(
    r"(?<!cache )(?<!public )(key|token|secret|password|hook)s?\b"
    r"|\b(auth|authorization|bearer|cookie|credentials?|hmac|login|pass|salt|session)\b|\bapi ?$"
)
_HASH_NAME = re.compile(
    r"\b(sha|md|blake|hash|checksum|digest|fingerprint|etag|integrity|commit|revision)(e?s)?\b"
    r"|\b((uu|gu|[oqu])?id[sx]?|(cache|public) key|widgets|authorship tag)$"
)
_HEX_NAME = re.compile(
    r"\b(rev|ref|checkout|merge base|version|tag|sum|snapshot|name|model|run|dir|path|file)s?$"
)
# What may stand between a name and its value: `REVISION: Final[str] = "…"`.
_FILLER = re.compile(r"(?i)str|final|optional|none|type|default|value|hard|or|is|at|[bfr]")
_FLAG_AT_END = re.compile(r"""--[\w.-]+["',\s\\]*$""")

_ESCAPE = re.compile(rb"\\(?:u[\da-fA-F]{4}|x[\da-fA-F]{2}|[a-z\\])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def find_random_values(data: bytes, *, in_code: bool) -> Iterator[tuple[int, int]]:
    """The start and the end of each value that counts as a secret."""
    # Text that needs no further scan is overwritten, not removed, so that all offsets stay valid.
    for pattern in (*_PUBLIC_DATA, _ESCAPE):
        data = pattern.sub(lambda match: b";" * len(match[0]), data)
    text, without_hex = data.decode("latin-1"), bytearray(data)
    context = _Context(text)
    for start, end in _hex_runs(data):
        without_hex[start:end] = b" " * (end - start)
        if not context.shows_hash_or_id(start, end, is_hex=True):
            yield start, end
    data = bytes(without_hex)
    for start, end in (*_random_words(data, text), *_punctuated_words(data, in_code=in_code)):
        if not context.shows_hash_or_id(start, end, is_hex=False):
            yield start, end


def has_random_part(text: str) -> bool:
    data = text.encode(errors="replace")
    return any(_hex_runs(data)) or any(_suspicious_words(data))


def words_of(name: str) -> str:
    """`hubToken2` and `HUB_TOKEN` both give "hub token"."""
    return " ".join(_WORD.findall(name)).lower()


def _hex_runs(data: bytes) -> Iterator[tuple[int, int]]:
    """Hex has too few letters to be scored by pairs, but no word has 20 hex digits in a row."""
    # `re` finds a literal many times faster than a class of characters.
    masked = data.translate(_mask(string.hexdigits + "-"))
    for near in re.finditer(rb"xxxxxxxxxxxxxxxxxxxx+", masked):
        for run in _HEX.finditer(data, *near.span()):
            digits = run[0].replace(b"-", b"").lower()
            is_number = len(digits.translate(None, string.digits.encode())) < 2
            is_pattern = len(set(digits)) < 8 or b"1234567" in digits
            if len(digits) >= 20 and not is_number and not is_pattern:
                yield run.span()


def _suspicious_words(data: bytes) -> Iterator[tuple[int, int]]:
    """The words that are worth a call of `_looks_random`, found in one pass over a whole file."""
    is_high = _stretch_scores(data) >= _SUSPICIOUS
    mask, end = data.translate(_mask(_IN_VALUE)) + b" ", 0
    for position in np.flatnonzero(is_high[1:] & ~is_high[:-1]).tolist():
        if position >= end:
            end = mask.find(b" ", position)
            yield mask.rfind(b" ", 0, position) + 1, end


def _random_words(data: bytes, text: str) -> Iterator[tuple[int, int]]:
    """The random part of each word, with any base64 padding."""
    for start, end in _suspicious_words(data):
        head = _PLAIN_START.match(text, start, end)
        tail = _PLAIN_END.search(text, max(start, end - 100), end)
        assert head and tail
        start, end = head.end(), tail.start()
        padding = re.match(r"==?(?![\w\"'])|==?(?=[\"']\W)", text[end : end + 4] + " ")
        end += len(padding[0]) if padding else 0
        if end - start >= _SHORTEST_KEY and _looks_random(text[start:end][:_LONGEST_KEY]):
            yield start, end


def _punctuated_words(data: bytes, *, in_code: bool) -> Iterator[tuple[int, int]]:
    """Generated passwords, scored without their symbols. In code, unquoted ones are formulas."""
    opening = rb"[\"'`]" if in_code else rb"[\"'`\s]"
    for word in re.finditer(opening + _PUNCTUATED, b" " + data):
        if _looks_random(re.sub(r"[\W_]", "", word[1].decode())):
            yield word.start(1) - 1, word.end(1) - 1


@lru_cache(maxsize=4096)
def _looks_random(word: str) -> bool:
    """The less a word is spelled like a name, the lower the score that it needs."""
    score = int(_stretch_scores(_JARGON.sub(" ", word).encode()).max(initial=0))
    if word.islower() and not re.search(r"[a-z\d]{14}", word):  # llama3_8b_lr3e-4
        return score >= 1.5 * _CERTAIN
    if re.search(r"[A-Z][a-z]{4}", word):  # Mxfp4HfQuantizer
        return score >= _CERTAIN
    is_unbroken = re.search(r"[A-Za-z\d]{20}", word) and len(set(word)) > 10
    return score >= (_SUSPICIOUS if is_unbroken else _LIKELY)


def _stretch_scores(data: bytes) -> np.ndarray:
    """For each character, the highest score of any stretch that ends with it."""
    codes = np.frombuffer(b" " + data, np.uint8).astype(np.uint16)
    total = _score_table().take(codes[:-1] << 8 | codes[1:]).cumsum(dtype=np.int64)
    return total - np.minimum.accumulate(total)


@cache
def _mask(characters: str) -> bytes:
    """For `bytes.translate`: these characters become `x`, and all others a space."""
    return bytes(ord("x" if chr(code) in characters else " ") for code in range(256))


@cache
def _score_table() -> np.ndarray:
    table = np.full((256, 256), -(2**30), np.int32)  # Any other character ends a stretch.
    for first in _IN_VALUE:
        for second in _IN_VALUE:
            table[ord(first), ord(second)] = _pair_score(first, second)
    return table.ravel()


def _pair_score(first: str, second: str) -> int:
    if first in _SEPARATORS or second in _SEPARATORS:
        return -2
    if (first + second).isalnum() and first.isdigit() != second.isdigit():
        # Run names are full of `tp2pp4` and `8b`.
        return 3 if (first + second).isupper() else 2
    if not (first + second).isalpha():
        return 0
    if ord(second) - ord(first) in (0, 1):  # An alphabet, or padding.
        return -1
    common, fair = _FOLLOWERS[first.lower()]
    if first.islower() and second.isupper():  # A name's next word may start with any letter.
        return 4
    return -2 if second.lower() in common else 1 if second.lower() in fair else 4


class _Context:
    """Judges a random value by the text around it."""

    def __init__(self, text: str) -> None:
        self.text = text

    def shows_hash_or_id(self, start: int, end: int, *, is_hex: bool) -> bool:
        """The first evidence decides, in the order: path, value's name, section's name, form."""
        above, _, before = self.text[max(start - _REACH, 0) : start].rpartition("\n")
        if not before.strip("\t \"'-") and (flag := _FLAG_AT_END.search(above[-80:])):
            before = flag[0] + before.replace("-", " ")  # Its flag is on the line above.
        after = self.text[end : end + _REACH]
        # `prefix` is the start of the value's own word: `run-`, or the first part of a path.
        prefix = re.split(r"""[\s"'`=,;(\[<>]|:(?!//|\d+/)""", before)[-1]
        name, gap = _last_name(before.removesuffix(prefix))
        own, section = words_of(name), words_of(self._section(start, before))

        if "/" in prefix and _is_in_path(prefix, after, is_hex):
            return True
        if _SECRET_NAME.search(f"{own} {words_of(prefix)}"):
            return False
        # After a comma comes the next argument, unless the name is a flag or a variable in quotes.
        is_set_by_next = gap[:2] in ('",', "',") and (name.isupper() or name.startswith("-"))
        if re.search(r"[;&#)]", gap) or ("," in gap and not is_set_by_next):
            own = ""
        names = [own, words_of(prefix[-12:]) if prefix[-1:] in ("-", "_") else ""]
        if any(_HASH_NAME.search(n) or (is_hex and _HEX_NAME.search(n)) for n in names):
            return True
        if _SECRET_NAME.search(section):
            return False
        if _HASH_NAME.search(section) or _UUID.fullmatch(self.text, start, end):
            return True
        if is_hex:
            return bool(_BEFORE_HASH.search(before) or _AFTER_HASH.match(after))
        return end - start > _LONGEST_KEY  # Embedded data.

    def _section(self, position: int, before: str) -> str:
        """The name of the list or the mapping around a position, or a plural flag before it."""
        if flag := re.search(r"(--[\w-]+s)( [^\s;&|-]\S*+)++ $", before):
            return flag[1]
        opened = max(map(before.rfind, "[{"))
        if opened > max(map(before.rfind, "]}")):
            return _last_name(before[:opened])[0]
        starts, sections = self._lines
        return sections[bisect_right(starts, position) - 1]

    @cached_property
    def _lines(self) -> tuple[list[int], list[str]]:
        """Where each line starts, and the name of the section that it is indented under."""
        starts, sections = [], []
        outer = [(-1, "")]
        for line in re.finditer(r"(?m)^([ \t-]*+)(.+)", self.text):
            while outer[-1][0] >= len(line[1]):
                outer.pop()
            starts.append(line.start())
            sections.append(outer[-1][1])
            header = re.match(r"""["']?([\w.-]++)["']?(?:\s*+[:=].*[\[({]|:)\s*+$""", line[2])
            unnamed = outer[-1][1] if line[2].strip() in ("{", "[") else ""  # An item of a list.
            outer.append((len(line[1]), header[1] if header else unnamed))
        return starts, sections


def _is_in_path(prefix: str, after: str, is_hex: bool) -> bool:
    """Whether the value is a harmless part of a path. URLs may hold keys, so fewer of them pass."""
    if after.startswith("@") or re.search(r"hook|/bot|\?|(key|token)/$", prefix):
        return False
    if _FILE_PATH.match(prefix) or prefix.endswith(("/d/", "/drive/", "/folders/")):
        return True
    in_repository, names_file = _REPOSITORY.search(prefix), _FILE_NAME.match(after)
    if is_hex:
        return bool(in_repository or names_file or not _URL.search(prefix))
    return bool(in_repository and names_file)


def _last_name(before: str) -> tuple[str, str]:
    """The name to which a value after `before` is assigned, and the text between the two."""
    for name in reversed(list(re.finditer(r"-*+[A-Za-z][\w.-]*", before))):
        if not _FILLER.fullmatch(name[0]):
            return name[0], before[name.end() :]
    return "", before
