"""Which data-parallel rank, and which packed micro-batch, takes which rows."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache


def balance_rows(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's row indices, longest row first.

    In each round every rank gets one row, and the longest goes to the rank with the fewest tokens.
    Token counts then differ by at most one row's length. Every rank's n-th micro-batch is also
    about as wide, which matters where each forward pass has collectives, as under ZeRO-3.
    """
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    shares: list[list[int]] = [[] for _ in range(ranks)]
    tokens = [0] * ranks
    for start in range(0, len(lengths), ranks):
        lightest_first = sorted(range(ranks), key=tokens.__getitem__)
        for rank, row in zip(lightest_first, longest_first[start : start + ranks], strict=False):
            shares[rank].append(row)
            tokens[rank] += lengths[row]
    return shares


def pack_rows(lengths: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Row indices in bins of about equal tokens, at most `budget` each, fullest bin first.

    The number of bins is a multiple of `multiple`, so some may be empty. A row that is longer than
    the budget has a bin to itself. If the budget holds n of the longest row, there are never more
    bins than taking n rows at a time would need.
    """
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])

    @cache
    def dealt(rounds: int) -> list[tuple[int, int, list[int]]]:
        bins: list[tuple[int, int, list[int]]] = [(0, n, []) for n in range(rounds * multiple)]
        for row in longest_first:
            tokens, index, rows = bins[0]
            rows.append(row)
            heapq.heapreplace(bins, (tokens + lengths[row], index, rows))
        return bins

    def fits(rounds: int) -> bool:
        return all(tokens <= budget or len(rows) == 1 for tokens, _, rows in dealt(rounds))

    fewest = max(1, math.ceil(sum(min(n, budget) for n in lengths) / (budget * multiple)))
    most = math.ceil(len(lengths) / multiple)
    rounds = fewest if fits(fewest) else bisect_left(range(most), True, lo=fewest, key=fits)
    return [rows for _, _, rows in sorted(dealt(rounds), key=lambda entry: -entry[0])]
