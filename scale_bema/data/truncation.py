"""Makes each row fit the length limit, and counts the rows that are cut or dropped."""

from collections import Counter
from collections.abc import Iterable, Iterator

from scale_bema.data.store import Encoded
from scale_bema.data.tokenization import RowText


class LengthLimiter:
    """Splits plain text, cuts anything else, and drops rows that leave nothing to train on."""

    def __init__(self, limit: int, bos: list[int]) -> None:
        self._limit, self._bos = limit, bos
        self._rows = self._lost_tokens = 0
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def fit(self, rows: Iterable[tuple[RowText, Encoded]]) -> Iterator[Encoded]:
        for row, (ids, mask) in rows:
            self._rows += 1
            kept = mask.rfind(1, 0, self._limit) + 1
            if row.empty_prompt and kept:
                self._count("no prompt", row)
            if 1 not in mask:
                self._count("empty", row)
            elif len(ids) <= self._limit:
                yield ids, mask
            elif row.split:
                self._count("split", row)
                yield from self._windows(ids)
            elif not kept:
                self._count("all prompt", row)
            else:
                # No EOS at the cut: it would teach the model to stop in mid-sentence.
                self._count("cut", row)
                self._lost_tokens += mask.count(1, kept)
                yield ids[:kept], mask[:kept]

    def report(self) -> list[str]:
        limit = f"{self._limit:,} tokens (data.max_length)"
        phrases = {
            "empty": "dropped for an empty text or response, or no assistant turn",
            "no prompt": "kept although the prompt is empty",
            "split": f"split into examples of at most {limit}, losing nothing",
            "cut": f"truncated to {limit}, losing {self._lost_tokens:,} response tokens",
            "all prompt": f"dropped because the prompt alone fills {limit}",
        }
        return [
            f"{count:,} of {self._rows:,} rows {phrase}; the first is {self._first[outcome]}."
            for outcome, phrase in phrases.items()
            if (count := self._counts[outcome])
        ]

    def _count(self, outcome: str, row: RowText) -> None:
        self._counts[outcome] += 1
        self._first.setdefault(outcome, row.where)

    def _windows(self, ids: list[int]) -> Iterator[Encoded]:
        """Pieces that predict each token once. Each opens with BOS, or else the token before."""
        bos = self._bos if len(self._bos) < self._limit else []
        opening = len(bos) or 1
        step = self._limit - opening
        for start in range(opening, len(ids), step):
            body = ids[start : start + step]
            yield (bos or [ids[start - 1]]) + body, bytes(opening) + b"\1" * len(body)
