"""One pass over the tokenised rows, which gives their index and the notes for the user."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from scale_bema.data.sources import EncodedRow, Source, within_memory
from scale_bema.data.store import ENTRY, describe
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


@dataclass
class Summary:
    """What was found in the sources of `data.train`, or in those of `data.eval`."""

    index: np.ndarray
    chats: np.ndarray
    """For each example, the number of the first example of its conversation, or else its own."""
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
    summary = Summary(np.empty(0, ENTRY), np.empty(0, np.int64))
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
        summary.chats = np.concatenate([summary.chats, tally.chats])
        summary.sizes.append(len(index))
        summary.notes += [f"{role}: {source.description}.", *dict.fromkeys(source.notes), *counted]
        summary.stop_tokens += tally.stop_tokens
    return summary, places


class _Tally:
    """Counts what happened to the rows of one source."""

    def __init__(self, first_number: int) -> None:
        self._first_number = first_number
        self._rows = self._lost_tokens = 0
        self.chats = array("q")
        self.places: Places = defaultdict(list)
        self.stop_tokens: dict[str, None] = {}

    def add(self, row: EncodedRow) -> list[tuple[int, int, int, int]]:
        """Returns the index entries of the row's examples."""
        self._rows += 1
        self._lost_tokens += row["lost_tokens"]
        self.stop_tokens |= dict.fromkeys(row["stop_tokens"])
        for remark in row["remarks"]:
            self.places[remark].append(row["where"])
        first = self._first_number + len(self.chats)
        numbers = range(first, first + len(row["examples"]))
        self.chats.extend(numbers if "split" in row["remarks"] else [first] * len(numbers))
        return [(n, *describe(packed)) for n, packed in zip(numbers, row["examples"], strict=True)]

    def report(self, limit: int) -> Places:
        """A sentence for each thing that happened to rows, with the places of those rows."""
        report = {}
        for remark, phrase in REMARKS.items():
            if places := self.places[remark]:
                what = phrase.format(limit=limit, lost_tokens=self._lost_tokens)
                count = f"{len(places):,} of {self._rows:,} rows"
                report[f"{count} {what}; the first is {places[0]}."] = places
        return report
