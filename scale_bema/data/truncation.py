"""What becomes of a row that is too long for one example."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from scale_bema.data.store import Encoded
from scale_bema.data.tokenization import RowText
from scale_bema.errors import InputError


class Fitted(NamedTuple):
    examples: list[Encoded]
    remark: str | None = None
    """What happened, as a key of `summary.REMARKS`."""
    lost_tokens: int = 0


class LengthLimit:
    """Plain text is split, which loses nothing. Other rows are cut only if a length was given."""

    def __init__(self, given: int | None, max_positions: int | None) -> None:
        if max_positions is not None and max_positions < 2:
            raise InputError(
                f"An example takes at least 2 positions; the model has {max_positions}."
            )
        self.tokens = min(filter(None, (given, max_positions)), default=None)
        self.may_cut = given is not None

    def fit(self, row: RowText, encoded: Encoded, bos: array) -> Fitted:
        ids, mask = encoded
        limit = self.tokens or len(ids)
        if len(ids) <= limit and not row.skipped:
            return Fitted([encoded]) if 1 in mask else Fitted([], "empty")
        if row.split:
            return Fitted(list(_windows(ids, bos, limit)), "split")
        if not self.may_cut:
            raise InputError(
                f"{row.where}: the row is longer than the model's {limit:,} positions. Shorten "
                f"it, or give --data.max_length {limit} to have such rows cut."
            )
        # No EOS at the cut: it would teach the model to stop in mid-sentence.
        if kept := mask.rfind(1, 0, limit) + 1:
            cut = [(ids[:kept], mask[:kept])]
            return (
                Fitted(cut, "cut turns") if row.skipped else Fitted(cut, "cut", mask.count(1, kept))
            )
        return Fitted([], "all prompt")


def _windows(ids: array, bos: array, limit: int) -> Iterator[Encoded]:
    """Pieces that predict each token once. Each opens with BOS, or else the token before."""
    bos = bos if len(bos) < limit else array("i")
    opening = len(bos) or 1
    step = limit - opening
    for start in range(opening, len(ids), step):
        body = ids[start : start + step]
        yield (bos or ids[start - 1 : start]) + body, bytes(opening) + b"\1" * len(body)
