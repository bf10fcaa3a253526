"""The prompt and the answer of a held-out example, and when two answers are the same."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from scale_bema.batches import Example

_NUMBER = re.compile(r"(-?)\$?((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)\.?")


class Question(NamedTuple):
    prompt: list[int]
    answer: str | Decimal
    response_len: int


def final_answer(text: str, marker: str) -> str | Decimal | None:
    """What is compared of a response. None if it has nothing after `marker`."""
    if not marker:
        return text.strip()
    _, found, rest = text.rpartition(marker.strip())
    if not (found and rest.strip()):
        return None
    line = rest.strip().splitlines()[0].strip()
    number = _NUMBER.fullmatch(line)
    return Decimal(number[1] + number[2].replace(",", "")) if number else line


@dataclass(frozen=True)
class AnswerReader:
    tokenizer: Any
    stop_ids: Collection[int]
    marker: str

    def answer(self, response: Iterable[int]) -> str | Decimal | None:
        tokens = [*takewhile(lambda token: token not in self.stop_ids, response)]
        return final_answer(self.tokenizer.decode(tokens), self.marker)

    def questions(self, examples: Sequence[Example]) -> list[Question]:
        """Leaves out plain text, and responses that were cut or lack the marker."""
        found = []
        for prompt, response in map(_last_response, examples):
            ends = any(token in self.stop_ids for token in response)
            if len(prompt) > 1 and ends and (answer := self.answer(response)) is not None:
                found.append(Question(prompt, answer, len(response)))
        return found


def _last_response(example: Example) -> tuple[list[int], list[int]]:
    """The last run of tokens that have a loss, and all before it: a chat's earlier turns too."""
    tokens = np.asarray(example.tokens).tolist()
    scored = np.zeros(len(tokens) + 1, dtype=bool)
    scored[example.prompt_len : -1] = True if example.loss_mask is None else example.loss_mask
    start, end = [0, 0, *np.flatnonzero(np.diff(scored)) + 1][-2:]
    return tokens[:start], tokens[start:end]
