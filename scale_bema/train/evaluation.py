"""Scoring the live and averaged weights on held-out examples: by loss, and by exact match.

Every rank calls every method of an evaluator, and all get the same scores.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from scale_bema.averaging.average_set import Choice
from scale_bema.batches import Example
from scale_bema.batches.balance import stable_argsort
from scale_bema.data import Data
from scale_bema.errors import InputError
from scale_bema.hook.finish import HeldOut, Score, mean
from scale_bema.hook.reporting import Advance
from scale_bema.parallel import ranks
from scale_bema.train.job import Job
from scale_bema.train.model import max_positions
from scale_bema.train.preemption import Interrupted, StopSignals
from scale_bema.train.settings import ResolvedSettings

PROMPTS_PER_RANK = 16
GSM8K_MARKER = "####"

_NUMBER = re.compile(r"(-?)\$?((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)\.?")


class Evaluator:
    """The mean loss per response token. A subclass replaces `_batch_scores` for another metric."""

    metric, maximize = "loss", False

    def __init__(self, job: Job, signals: StopSignals) -> None:
        self._job, self._signals = job, signals
        self.by_step: dict[int, dict[str, float]] = {}
        """The scores of this launch's evaluations, by step and then by the name of the weights."""
        self.rows = np.arange(len(job.data.eval))
        """An index for each held-out example that can be scored."""

    def score(self, choice: Choice, advance: Advance) -> float:
        """The mean score of the weights `choice`. `advance` gets each batch's example count."""
        scores = []
        with self._job.bema.swapped(choice) if self._job.bema else nullcontext():
            for count, score in self._batch_scores(self.rows):
                scores.append(score)
                advance(count)
        return mean(scores)

    def for_tuning(self) -> HeldOut:
        """What `finish` needs to score any subset of the examples with the model's weights."""

        def score(rows: Sequence[int]) -> Score:
            scores = [s for _, s in self._batch_scores(self.rows[list(rows)])]
            return Score(mean(scores), sum(score.weight for score in scores))

        return HeldOut(
            len(self.rows),
            score,
            metric=self.metric,
            maximize=self.maximize,
            selection_examples=self._job.config.bema.tune_examples,
        )

    def _batch_scores(self, rows: np.ndarray) -> Iterator[tuple[int, Score]]:
        """Each batch's number of examples, and its loss under the weights that the model holds.

        Every example counts once: a short last batch is filled with rows that have no loss.
        """
        job, size = self._job, self._job.config.global_batch_size
        # Rows of similar length waste the least on padding.
        by_length = rows[stable_argsort(job.data.eval.lengths(rows))]
        for start in range(0, len(rows), size):
            batch = job.batch(job.data.eval, by_length[start : start + size])
            total, stop = ranks.all_reduce_sum(
                [job.backend.evaluate(batch.share), self._signals.received]
            )
            if stop:
                raise Interrupted
            yield len(batch.lengths), Score(total / (batch.loss_tokens or 1), batch.loss_tokens)


class Question(NamedTuple):
    """A held-out example that exact match can score."""

    prompt: list[int]
    answer: str | Decimal
    response_len: int


class ExactMatch(Evaluator):
    """The share of prompts whose greedy answer equals the held-out one."""

    metric, maximize = "exact_match", True

    def __init__(self, job: Job, signals: StopSignals) -> None:
        super().__init__(job, signals)
        marker = job.config.exact_match.answer_after
        self._reader = AnswerReader(job.tokenizer, job.data.stop_ids, marker)
        self._questions = self._reader.questions(job.data.eval)
        self._max_new_tokens = _max_new_tokens(job.config, self._questions)
        self.rows = np.arange(len(self._questions))

    def _batch_scores(self, rows: np.ndarray) -> Iterator[tuple[int, Score]]:
        job, reader, model = self._job, self._reader, self._job.backend.adapter.exported_model
        layout, questions = job.config.layout, [self._questions[row] for row in rows]
        for limit, batch in self._batches(questions):
            mine = batch[job.backend.data_rank :: layout.data]
            prompts = [question.prompt for question in mine]
            responses = greedy(model, prompts, limit, reader.stop_ids, self._signals)
            right = sum(reader.answer(r) == q.answer for r, q in zip(responses, mine, strict=True))
            # Under AutoTP every tensor rank has the same answers.
            total = ranks.all_reduce_sum([right])[0] / layout.tensor
            yield len(batch), Score(total / len(batch), len(batch))

    def _batches(self, questions: list[Question]) -> Iterator[tuple[int, list[Question]]]:
        """Global batches of prompts of similar length, each with its limit on new tokens."""
        config, most = self._job.config, self._max_new_tokens
        size = (config.exact_match.batch_size or PROMPTS_PER_RANK) * config.layout.data
        positions = max_positions(self._job.backend.adapter.exported_model.config) or math.inf
        by_length = sorted(questions, key=lambda question: len(question.prompt))
        for limit, group in groupby(by_length, lambda q: int(min(most, positions - len(q.prompt)))):
            alike = [*group]
            for start in range(0, len(alike), size):
                yield limit, alike[start : start + size]


def check_exact_match(config: ResolvedSettings, tokenizer: Any, data: Data) -> list[str]:
    """Raise before the first step if nothing can be scored. Returns notes."""
    if not config.exact_match.on:
        return []
    marker = config.exact_match.answer_after
    reader = AnswerReader(tokenizer, data.stop_ids, marker)
    questions = reader.questions(data.eval)
    needs = "a prompt, and a response that data.max_length has not cut"
    needs += f" and that has an answer after {marker!r}" if marker else ""
    if not questions:
        raise InputError(f"exact_match can score no held-out example: it needs {needs}.")
    notes = [
        f"Exact match: {len(questions):,} prompts, with answers of up to "
        f"{_max_new_tokens(config, questions):,} tokens."
    ]
    if left_out := len(data.eval) - len(questions):
        notes.append(f"Exact match leaves out {left_out:,} example(s): it needs {needs}.")
    if not marker and all(GSM8K_MARKER in str(question.answer) for question in questions):
        notes.append(
            f"Exact match compares whole answers. For only their ends, give "
            f"--exact_match.answer_after '{GSM8K_MARKER}', with the quotes."
        )
    return notes


def _max_new_tokens(config: ResolvedSettings, questions: list[Question]) -> int:
    return config.exact_match.max_new_tokens or 2 * max(q.response_len for q in questions)


@dataclass(frozen=True)
class AnswerReader:
    """Finds the answer in a held-out response, and in a generated one, by the same rule."""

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
    """Split into a prompt, with a chat's earlier turns, and the last run of tokens with a loss."""
    tokens = np.asarray(example.tokens).tolist()
    scored = np.zeros(len(tokens) + 1, dtype=bool)
    scored[example.prompt_len : -1] = True if example.loss_mask is None else example.loss_mask
    edges = np.flatnonzero(np.diff(scored)) + 1  # where each run starts, and where it ends
    start, end = edges[-2:] if len(edges) else (0, 0)
    return tokens[:start], tokens[start:end]


def final_answer(text: str, marker: str) -> str | Decimal | None:
    """The part of a response that exact match compares. None if nothing follows `marker`."""
    if not marker:
        return text.strip()
    _, found, rest = text.rpartition(marker.strip())
    if not (found and rest.strip()):
        return None
    line = rest.strip().splitlines()[0].strip()
    number = _NUMBER.fullmatch(line)
    return Decimal(number[1] + number[2].replace(",", "")) if number else line


def greedy(
    model: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stop_ids: Collection[int],
    signals: StopSignals,
) -> list[list[int]]:
    """Each prompt's continuation, which may go on past its stop token. A collective.

    Under ZeRO-3 each forward pass gathers weights from every rank, so a rank whose answers are
    finished, or that has no prompts, goes on until all ranks are done. `max_new_tokens` is the same
    on all ranks.
    """
    rows, device = prompts or [[0]], model.device
    width = max(map(len, rows))
    # Padded on the left, so that every row's next token comes at the same position.
    tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    stops = torch.tensor(sorted(stop_ids), device=device)

    def all_ranks_are_done(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        stopped = torch.isin(so_far[: len(prompts), width:], stops).any(dim=1)
        unfinished, signalled = ranks.all_reduce_sum([not stopped.all(), signals.received])
        if signalled:
            raise Interrupted
        return torch.full((len(rows),), not unfinished, device=device)

    # `generate` would take sampling, penalties and stop tokens from the model's own settings.
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=max_new_tokens, pad_token_id=0)
    try:
        output = model.eval().generate(
            tokens,
            attention_mask=mask,
            use_cache=True,
            stopping_criteria=[all_ranks_are_done],
            synced_gpus=False,
        )
    finally:
        model.generation_config = own
    return output[: len(prompts), width:].tolist()
