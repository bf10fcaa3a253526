"""Finds the secrets in a file's bytes.

Kingfisher's rules know several hundred providers' keys by their form. Our own two rules add any
other long random value, and passwords.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from scale_bema.provenance.passwords import find_passwords, is_stand_in
from scale_bema.provenance.patterns import Span, Syntax
from scale_bema.provenance.random_values import find_random_values
from scale_bema.provenance.randomness import has_random_part

if TYPE_CHECKING:
    from kingfisher_sdk import Scanner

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
