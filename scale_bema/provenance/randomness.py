"""Tells text that a machine drew at random from text that a person wrote.

Entropy would not tell: a long tensor name has as much as a key. So each pair of neighbouring
characters gets points, roughly the bits by which it is likelier in random text than in a name.
"""

import re
import string
from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np

_SUSPICIOUS, _LIKELY, _CERTAIN = 20, 26, 34
_SEPARATORS = "_-./~%"
_IN_VALUE = string.ascii_letters + string.digits + "+" + _SEPARATORS

# The letters that follow a letter in the words of PyTorch's and Transformers' code: more often
# than by chance, and then those down to a fifth as often. All other pairs are rare.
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
_PUNCTUATED = (
    rb"""(?=[\w()=+-]*+[!@#$%^&*])(?:[A-Z_]{3,}=|--[\w-]+=)?+"""
    rb"""([\w()=+!@#$%^&*-]{16,200}+)(?![^\s"'`\\])"""
)
# What would pass for random: a short hash or a constant, a citation's key, a parallel layout,
# an FP8 type, DNA and a protein.
_JARGON = re.compile(
    r"(?<![A-Za-z\d])(0x)?([\da-f]{7,}+|[\dA-F]{7,}+)[ULul]*(?![A-Za-z\d])"
    r"|^[a-z]+20[0-3]\d[a-z]+$|^[AC-IK-NP-TVWY]{20,}$"
    r"|(?i:([cdeptv]p\d\d?){2,}|e\dm\d(fnu?z?)?|[acgt]{12,})"
)


@lru_cache(maxsize=4096)
def looks_random(word: str) -> bool:
    """The less a word is spelled like a name, the fewer points it needs."""
    points = int(_running_points(_JARGON.sub(" ", word).encode()).max(initial=0))
    if word.islower() and not re.search(r"[a-z\d]{14}", word):  # llama3_8b_lr3e-4
        return points >= 1.5 * _CERTAIN
    if re.search(r"[A-Z][a-z]{4}", word):  # Mxfp4HfQuantizer
        return points >= _CERTAIN
    is_unbroken = re.search(r"[A-Za-z\d]{20}", word) and len(set(word)) > 10
    return points >= (_SUSPICIOUS if is_unbroken else _LIKELY)


def has_random_part(text: str) -> bool:
    data = text.encode(errors="replace")
    return any(hex_runs(data)) or any(suspicious_words(data))


def hex_runs(data: bytes) -> Iterator[tuple[int, int]]:
    """Hex has too few letters to be judged by its pairs, and no word is that long in them."""
    # `re` finds a literal many times faster than a class of characters.
    for near in re.finditer(
        rb"xxxxxxxxxxxxxxxxxxxx+", data.translate(_mask(string.hexdigits + "-"))
    ):
        for run in _HEX.finditer(data, *near.span()):
            digits = run[0].replace(b"-", b"").lower()
            is_number = len(digits.translate(None, string.digits.encode())) < 2
            is_pattern = len(set(digits)) < 8 or b"1234567" in digits
            if len(digits) >= 20 and not is_number and not is_pattern:
                yield run.span()


def suspicious_words(data: bytes) -> Iterator[tuple[int, int]]:
    """The words that are worth a call of `looks_random`, found in one pass over a whole file."""
    is_high = _running_points(data) >= _SUSPICIOUS
    mask, end = data.translate(_mask(_IN_VALUE)) + b" ", 0
    for position in np.flatnonzero(is_high[1:] & ~is_high[:-1]).tolist():
        if position >= end:
            end = mask.find(b" ", position)
            yield mask.rfind(b" ", 0, position) + 1, end


def punctuated_words(data: bytes, *, in_code: bool) -> Iterator[tuple[int, int]]:
    """A generated password is random without its symbols. In code, a bare one is a formula."""
    opening = rb"[\"'`]" if in_code else rb"[\"'`\s]"
    for word in re.finditer(opening + _PUNCTUATED, b" " + data):
        if looks_random(re.sub(r"[\W_]", "", word[1].decode())):
            yield word.start(1) - 1, word.end(1) - 1


def _running_points(data: bytes) -> np.ndarray:
    """For each pair, the most points of any stretch that ends with it."""
    codes = np.frombuffer(b" " + data, np.uint8).astype(np.uint16)
    total = _table().take(codes[:-1] << 8 | codes[1:]).cumsum(dtype=np.int64)
    return total - np.minimum.accumulate(total)


@cache
def _mask(characters: str) -> bytes:
    """For `bytes.translate`: these characters become `x`, and all others a space."""
    return bytes(ord("x" if chr(code) in characters else " ") for code in range(256))


@cache
def _table() -> np.ndarray:
    table = np.full((256, 256), -(2**30), np.int32)  # Any other character ends a stretch.
    for first in _IN_VALUE:
        for second in _IN_VALUE:
            table[ord(first), ord(second)] = _points(first, second)
    return table.ravel()


def _points(first: str, second: str) -> int:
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
