"""Which examples are trained on, and which are held out. None is both."""

import hashlib
from typing import NamedTuple

import numpy as np

from scale_bema.data.order import Order
from scale_bema.data.summary import Summary
from scale_bema.errors import InputError

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1


class Split(NamedTuple):
    """The index entries of each side, and what the user is told."""

    train: np.ndarray
    eval: np.ndarray
    notes: list[str]


def fingerprint(index: np.ndarray) -> str:
    digests = index["digest"].tobytes()
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests).hexdigest()[:32]}"


def hold_out(summary: Summary) -> Split:
    """Without `data.eval`. The seed plays no part, so that runs of other seeds can be compared."""
    index, chats = summary.index, summary.chats
    distinct = np.sort(np.unique(index["digest"], return_index=True)[1])
    count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    chosen = distinct[Order(len(distinct), seed=0).take(0, count)]
    # The examples of one conversation hold each other's answers, so they stay together.
    siblings = np.setdiff1d(np.flatnonzero(np.isin(chats, chats[chosen])), chosen)
    held_out = index[np.concatenate([chosen, siblings])]
    train = _without(index, held_out)
    if not len(train):
        raise InputError(
            "data.train has only one distinct example or conversation, so none can be held out. "
            "Give data.eval; it may be the same file."
        )
    note = f"eval: data.eval is not set, so {len(held_out):,} training examples are held out"
    if copies := len(index) - len(train) - len(held_out):
        note += f", and {copies:,} copies of them are left out"
    return Split(train, held_out, [f"{note}."])


def separate(
    train: np.ndarray, held_out: np.ndarray, *, same_sources: bool, trained_on: str | None
) -> Split:
    """With `data.eval`. An example that both sides have leaves the training set.

    It leaves the held-out set instead if no training example would remain, or if it is too late:
    `trained_on` is the fingerprint of what a resumed run has been training on.
    """
    rest, unseen = _without(train, held_out), _without(held_out, train)
    if len(rest) == len(train):
        return Split(train, held_out, [])
    if len(rest) and trained_on != fingerprint(train):
        count = len(train) - len(rest)
        return Split(rest, held_out, [f"train: {count:,} examples of data.eval are left out."])
    if len(unseen):
        count = len(held_out) - len(unseen)
        return Split(train, unseen, [f"eval: {count:,} examples that are trained on are left out."])
    if same_sources:
        return Split(train, held_out, ["eval: data.eval is data.train, so nothing is held out."])
    raise InputError(
        "Every example of data.eval is also in the training set, and would be trained on. Give "
        "another data.eval, or none."
    )


def _without(index: np.ndarray, others: np.ndarray) -> np.ndarray:
    return index[~np.isin(index["digest"], others["digest"])]
