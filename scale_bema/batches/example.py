"""One tokenised example, before any padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scale_bema.errors import InputError


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt followed by its response."""

    tokens: Sequence[int] | np.ndarray
    """The token ids of both."""

    prompt_len: int
    """Tokens before the response. At least 1, since nothing predicts a first token."""

    loss_mask: Sequence[float] | np.ndarray | None = None
    """The weight of each response token in the loss. None gives every one weight 1."""

    def __post_init__(self) -> None:
        if not 1 <= self.prompt_len < len(self.tokens):
            raise InputError(
                "An example needs a prompt and a response of at least one token each, but "
                f"prompt_len is {self.prompt_len} of {len(self.tokens)} tokens."
            )
        if self.loss_mask is not None and len(self.loss_mask) != self.response_len:
            raise InputError(
                f"Example.loss_mask: expected response_len={self.response_len} weights, "
                f"got {len(self.loss_mask)}."
            )

    @property
    def response_len(self) -> int:
        return len(self.tokens) - self.prompt_len
