"""A run's tokenised examples, and what is known about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from scale_bema.batches import Example
from scale_bema.data.order import Order

ENCODING = 2
"""The version of how rows become tokens. `resume` takes up runs that began with the first."""


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Sequence[Example]
    eval: Sequence[Example]

    notes: list[str]
    """What was read, truncated and dropped, for one rank to print as plain text."""

    fingerprint: str
    """A hash of `train`: its tokens, loss masks and order. A resumed run must find the same."""

    stop_ids: list[int] = field(default_factory=list)
    """The tokens with which `train` teaches the model to end a response."""

    places: Mapping[str, list[str]] = field(default_factory=dict)
    """For each note that counts rows, where all of them are."""

    encoding: int = ENCODING
    """The encoding that decided which rows are trained on and which are held out."""

    first_fingerprint: str | None = None
    """What the first encoding makes of `train`, if a run that began with it is resumed."""

    make_order: Callable[[int, int], Order] = Order
    """Makes `Order(size, seed)`. With a token cache, each epoch's shuffle is kept there too."""

    eval_fingerprint: str = ""
    """The same hash of `eval` as `fingerprint` is of `train`."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.fingerprint, self.eval_fingerprint

    def order(self, seed: int) -> Order:
        """The order in which a run takes the examples of `train`."""
        return self.make_order(len(self.train), seed)

    def matches(self, stored: str) -> bool:
        """Whether a checkpoint with the `stored` fingerprint was trained on this data."""
        return stored in (self.fingerprint, self.first_fingerprint)
