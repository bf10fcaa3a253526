"""A run's tokenised examples, and what is known about them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED
from scale_bema.data.mixture import Mixture, whole_numbers
from scale_bema.data.order import Order
from scale_bema.data.store import Examples
from scale_bema.errors import InputError

WEIGHTED = ", weights "
"""In a fingerprint, between the hash and the weights, if there are any."""


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Examples
    eval: Examples

    notes: list[str]
    """What was read, truncated and dropped, for one rank to print as plain text."""

    fingerprint: str
    """A hash of `train`: its tokens, loss masks and order. A resumed run must find the same."""

    eval_fingerprint: str
    """The same of `eval`."""

    held_out_rows: list[int]
    """Hashes of the rows that were taken from `data.train` for `eval`."""

    stop_ids: list[int]
    """The tokens with which `train` teaches the model to end a response."""

    source_sizes: list[int]
    """How many examples of `train` are from each source. They lie in the sources' order."""

    longest: int
    """The tokens of the longest example in `train`."""

    places: Callable[[], dict[str, list[str]]]
    """Gives, for each note that counts rows, where all of them are."""

    make_order: Callable[[int, int], Order] = Order
    """Makes `Order(size, seed)`. With a token cache, each epoch's shuffle is kept there too."""

    weights: list[int] | None = None
    """The ratio in which the sources are drawn from. None if they are pooled."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.fingerprint, self.eval_fingerprint

    def order(self, seed: int) -> Order | Mixture:
        """The order in which a run takes the examples of `train`."""
        if not self.weights:
            return self.make_order(len(self.train), seed)
        # A seed for each source, or a set and its translation would be shuffled alike.
        seeded = enumerate(self.source_sizes, start=seed * len(self.source_sizes))
        return Mixture([self.make_order(size, seed) for seed, size in seeded], self.weights)

    def weighted(self, config: DataConfig) -> Self:
        """With `config.weights`, which change no token, and so are no part of the cache."""
        if not isinstance(config.weights, list):
            return self
        weights, notes = whole_numbers(config.weights), list(self.notes)
        names = config.sources()["train"] or [EMBEDDED]
        for name, size, weight in zip(names, self.source_sizes, weights, strict=True):
            if not size:
                raise InputError(
                    f"All examples of {name} are held out, so it cannot have a weight. Give "
                    "a data.eval that has other examples."
                )
            share = weight / sum(weights)
            notes.append(
                f"train: {name} gives {100 * share:.4g}% of the examples, so an epoch "
                f"goes {share * len(self.train) / size:,.2f} times through its {size:,}."
            )
        suffix = f"{WEIGHTED}{weights} on {self.source_sizes} examples"
        return replace(self, weights=weights, notes=notes, fingerprint=self.fingerprint + suffix)

    def change_since(self, stored: str) -> str:
        """Why it does not match the `stored` fingerprint."""
        before, now = (text.partition(WEIGHTED)[2] for text in (stored, self.fingerprint))
        if before == now:
            return "the tokenised training data differs"
        return f"data.weights was {before or 'not set'} and is now {now or 'not set'}"
