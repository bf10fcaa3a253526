"""Which data-parallel rank takes which rows."""

from collections.abc import Sequence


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
