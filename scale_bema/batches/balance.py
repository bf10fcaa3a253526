"""Which data-parallel rank, and which packed micro-batch, takes which rows.

Every rank works this out for the whole step, so a large step has no Python loop over its rows.
"""

import heapq
import math
from bisect import bisect_left
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

MAX_HEAP_ROWS = 512
"""`pack_rows` fills its bins with a heap up to this many rows, and with NumPy beyond.

Both give the same bins, but order bins of equal size differently, which sends them to different
ranks. Changing this number would change the last bits of a run's gradients.
"""


def stable_argsort(values: np.ndarray) -> np.ndarray:
    """`np.argsort(values, kind="stable")` for small integers, but faster.

    Only NumPy's plain sort uses vector instructions, so each index is put in its value's low bits.
    """
    bits = len(values).bit_length()
    return np.sort((values << bits) + np.arange(len(values))) & ((1 << bits) - 1)


def balance_rows(lengths: ArrayLike, ranks: int, rank: int) -> list[int]:
    """The row indices of `rank`, longest row first.

    In each round every rank gets one row, and the longest goes to the rank with the fewest tokens.
    Token counts then differ by at most one row's length. Every rank's n-th micro-batch is also
    about as wide, which matters where each forward pass has collectives, as under ZeRO-3.
    """
    lengths = np.asarray(lengths, np.int64)
    longest_first = stable_argsort(-lengths)
    tokens, mine = np.zeros(ranks, np.int64), []
    for start in range(0, len(lengths), ranks):
        rows = longest_first[start : start + ranks]
        lightest_first = stable_argsort(tokens)[: len(rows)]
        tokens[lightest_first] += lengths[rows]
        mine += rows[lightest_first == rank].tolist()
    return mine


def pack_rows(
    lengths: ArrayLike, budget: int, multiple: int = 1, wanted: slice = slice(None)
) -> list[list[int]]:
    """Row indices in bins of about equal tokens, at most `budget` each, fullest bin first.

    The number of bins is a multiple of `multiple`, so some may be empty. A row that is longer than
    the budget has a bin to itself. If the budget holds n of the longest row, there are never more
    bins than taking n rows at a time would need. Only the `wanted` bins are returned.
    """
    lengths = np.asarray(lengths, np.int64)
    longest_first = stable_argsort(-lengths)
    descending = lengths[longest_first]
    fill = _fill_with_heap if len(lengths) <= MAX_HEAP_ROWS else _fill_vectorized

    @cache
    def filled(rounds: int) -> tuple[np.ndarray, np.ndarray]:
        return fill(descending, rounds * multiple)

    def fits(rounds: int) -> bool:
        bin_of_row, tokens = filled(rounds)
        rows = np.bincount(bin_of_row, minlength=len(tokens))
        return bool(((tokens <= budget) | (rows == 1)).all())

    # A round is `multiple` bins. The lower bound usually fits. If not, bisect for the fewest.
    fewest = max(1, math.ceil(np.minimum(lengths, budget).sum() / (budget * multiple)))
    most = math.ceil(len(lengths) / multiple)
    rounds = fewest if fits(fewest) else bisect_left(range(most), True, lo=fewest, key=fits)
    bin_of_row, tokens = filled(rounds)
    fullest_first = stable_argsort(-tokens)
    return [longest_first[bin_of_row == index].tolist() for index in fullest_first[wanted]]


def _fill_with_heap(lengths: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Put each row in turn into the emptiest bin. Returns each row's bin, and each bin's tokens."""
    heap, chosen = [(0, index) for index in range(bins)], []
    for length in lengths.tolist():
        tokens, index = heap[0]
        chosen.append(index)
        heapq.heapreplace(heap, (tokens + length, index))
    totals, indices = np.array(heap).T
    return np.argsort(indices)[chosen], totals


def _fill_vectorized(lengths: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The same bins as `_fill_with_heap`, though in another order, filled many at a time."""
    # A key has a bin's tokens in its high bits and its index in the low ones, which break ties.
    bits = bins.bit_length()
    keys, sizes = np.arange(bins), lengths << bits
    chosen, done = np.empty_like(lengths), 0
    while done < len(lengths):
        keys.sort()
        count = min(bins, len(lengths) - done)
        filled = keys[:count] + sizes[done : done + count]
        # Rows go to the sorted bins in turn, until a bin that just got one is the emptiest again.
        count = int(np.count_nonzero(keys[:count] <= np.minimum.accumulate(filled)))
        chosen[done : done + count] = keys[:count]
        keys[:count] = filled[:count]
        done += count
    index_bits = (1 << bits) - 1
    tokens = np.empty_like(keys)
    tokens[keys & index_bits] = keys >> bits
    return chosen & index_bits, tokens
