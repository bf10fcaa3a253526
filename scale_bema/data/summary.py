"""One pass over the tokenised rows, which gives their index and the notes for the user."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from scale_bema.data.sources import EncodedRow, Source, within_memory
from scale_bema.data.store import ENTRY, answer_digests, describe
from scale_bema.errors import InputError

LIMIT = "{limit:,} tokens (data.max_length)"
REMARKS = {
    "empty": "dropped for an empty text or response, or no assistant turn",
    "no prompt": "kept although the prompt is empty",  # Often the wrong column was chosen.
    "text arguments": "kept although a tool call's arguments are not JSON, and are learned as text",
    "split": f"split into examples of at most {LIMIT}, losing nothing",
    "cut": f"truncated to {LIMIT}, losing {{lost_tokens:,}} response tokens",
    "cut turns": f"truncated to {LIMIT}, losing their later turns",
    "all prompt": f"dropped because the prompt alone fills {LIMIT}",
}
Places = dict[str, list[str]]

ORIGIN = np.dtype([("row", "<u8"), ("text_digest", "<u8")])
"""An example's row, by the number of its first example. A piece of plain text counts as a row."""
ANSWER = np.dtype([("number", "<u8"), ("digest", "<u8")])
"""An example's number, and one of its `answer_digests`."""
ARRAYS = {"index": ENTRY, "origins": ORIGIN, "answers": ANSWER}


@dataclass
class Summary:
    """What was found in the sources of `data.train`, or in those of `data.eval`."""

    index: np.ndarray
    origins: np.ndarray
    answers: np.ndarray
    sizes: list[int] = field(default_factory=list)
    """The examples of each source."""
    notes: list[str] = field(default_factory=list)
    stop_tokens: list[str] = field(default_factory=list)


def summarise(
    role: str,
    sources: list[Source],
    encode: Callable[[Source], Iterable[EncodedRow]],
    limit: int | None,
) -> tuple[Summary, Places]:
    """Also returns, for each note that counts rows, where all of them are."""
    summary = Summary(np.empty(0, ENTRY), np.empty(0, ORIGIN), np.empty(0, ANSWER))
    places: Places = {}
    for source in sources:
        tally = _Tally(first_number=len(summary.index))
        with within_memory(source.name):
            index = np.fromiter(chain.from_iterable(map(tally.add, encode(source))), ENTRY)
        report = tally.report(limit or 0)
        if not len(index):
            raise InputError(f"{source.name} (data.{role}) has no usable row: {' '.join(report)}")
        counted = {f"{role}: {line}": rows for line, rows in report.items()}
        places |= counted
        summary.index = np.concatenate([summary.index, index])
        summary.origins = np.concatenate([summary.origins, np.frombuffer(tally.origins, ORIGIN)])
        summary.answers = np.concatenate([summary.answers, np.frombuffer(tally.answers, ANSWER)])
        summary.sizes.append(len(index))
        summary.notes += [f"{role}: {source.description}.", *dict.fromkeys(source.notes), *counted]
        summary.stop_tokens += tally.stop_tokens
    return summary, places


class _Tally:
    """Counts what happened to the rows of one source."""

    def __init__(self, first_number: int) -> None:
        self._next_number = first_number
        self._rows = self._lost_tokens = 0
        self.origins, self.answers = array("Q"), array("Q")
        self.places: Places = defaultdict(list)
        self.stop_tokens: dict[str, None] = {}

    def add(self, row: EncodedRow) -> list[tuple[int, int, int, int]]:
        """Returns the index entries of the row's examples."""
        self._rows += 1
        self._lost_tokens += row["lost_tokens"]
        self.stop_tokens |= dict.fromkeys(row["stop_tokens"])
        for remark in row["remarks"]:
            self.places[remark].append(row["where"])
        entries, first = [], self._next_number
        for number, packed in enumerate(row["examples"], first):
            length, loss_tokens, digest = describe(packed)
            entries.append((number, length, loss_tokens, digest))
            is_piece = "split" in row["remarks"]
            self.origins.extend((number, digest) if is_piece else (first, row["text_digest"]))
            for answer in answer_digests(packed):
                self.answers.extend((number, answer))
        self._next_number += len(entries)
        return entries

    def report(self, limit: int) -> Places:
        """A sentence for each thing that happened to rows, with the places of those rows."""
        report = {}
        for remark, phrase in REMARKS.items():
            if places := self.places[remark]:
                what = phrase.format(limit=limit, lost_tokens=self._lost_tokens)
                count = f"{len(places):,} of {self._rows:,} rows"
                report[f"{count} {what}; the first is {places[0]}."] = places
        return report
