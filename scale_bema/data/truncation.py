"""Makes each row fit the length limit, and counts the rows that are cut or dropped."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

from scale_bema.data.store import Encoded
from scale_bema.data.tokenization import RowText

REMARKS = {
    "no prompt": "kept although the prompt is empty",  # Often the wrong column was chosen.
    "lost text": "lose reasoning or other text of an answer: the chat template leaves it out",
    "lost system": "lose a system message: the chat template leaves it out",
    "lost tools": "lose their list of tools: the chat template leaves it out",
    "text arguments": "kept although a tool call's arguments are not JSON, and are learned as text",
}


class LengthLimiter:
    """Splits plain text, cuts anything else, and drops rows that leave nothing to train on."""

    def __init__(self, limit: int, bos: array) -> None:
        self._limit, self._bos = limit, bos
        self.rows = self.lost_tokens = 0
        self.places: dict[str, list[str]] = defaultdict(list)

    def fit(self, row: RowText, encoded: Encoded) -> list[Encoded]:
        """The examples that one row makes."""
        ids, mask = encoded
        kept = mask.rfind(1, 0, self._limit) + 1
        for remark in row.remarks if kept else ():
            self.places[remark].append(row.where)
        if 1 not in mask:
            outcome, examples = "empty", []
        elif len(ids) <= self._limit and not row.skipped:
            return [encoded]
        elif row.split:
            outcome, examples = "split", list(self._windows(ids))
        elif not kept:
            outcome, examples = "all prompt", []
        else:
            # No EOS at the cut: it would teach the model to stop in mid-sentence.
            outcome, examples = "cut", [(ids[:kept], mask[:kept])]
            self.lost_tokens += mask.count(1, kept)
        self.places[outcome].append(row.where)
        return examples

    def add(self, rows: int, lost_tokens: int, places: dict[str, list[str]]) -> None:
        """Count in what another limiter did to the rows that come next."""
        self.rows += rows
        self.lost_tokens += lost_tokens
        for outcome, more in places.items():
            self.places[outcome] += more

    def report(self) -> dict[str, list[str]]:
        """A sentence for each thing that happened to rows, with the places of those rows."""
        limit = f"{self._limit:,} tokens (data.max_length)"
        phrases = {
            "empty": "dropped for an empty text or response, or no assistant turn",
            **REMARKS,
            "split": f"split into examples of at most {limit}, losing nothing",
            "cut": f"truncated to {limit}, losing {self.lost_tokens:,} response tokens",
            "all prompt": f"dropped because the prompt alone fills {limit}",
        }
        return {
            f"{len(places):,} of {self.rows:,} rows {phrase}; the first is {places[0]}.": places
            for outcome, phrase in phrases.items()
            if (places := self.places[outcome])
        }

    def _windows(self, ids: array) -> Iterator[Encoded]:
        """Pieces that predict each token once. Each opens with BOS, or else the token before."""
        bos = self._bos if len(self._bos) < self._limit else array("i")
        opening = len(bos) or 1
        step = self._limit - opening
        for start in range(opening, len(ids), step):
            body = ids[start : start + step]
            yield (bos or ids[start - 1 : start]) + body, bytes(opening) + b"\1" * len(body)
