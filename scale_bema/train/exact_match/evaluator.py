"""The share of held-out prompts that the live and averaged weights answer exactly."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from scale_bema.data import Data
from scale_bema.errors import InputError
from scale_bema.hook.held_out import Score
from scale_bema.parallel import ranks
from scale_bema.train import model
from scale_bema.train.evaluation import Evaluator
from scale_bema.train.exact_match.answers import AnswerReader, Question
from scale_bema.train.exact_match.generation import greedy
from scale_bema.train.job import Job
from scale_bema.train.preemption import StopSignals
from scale_bema.train.settings import ResolvedSettings

DEFAULT_BATCH_SIZE = 16
GSM8K_MARKER = "####"


def check(config: ResolvedSettings, tokenizer: Any, data: Data) -> list[str]:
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


class ExactMatch(Evaluator):
    """The mean over prompts of a right answer, where `Evaluator` has that over tokens of a loss."""

    metric, maximize = "exact_match", True

    def __init__(self, job: Job, signals: StopSignals) -> None:
        super().__init__(job, signals)
        marker = job.config.exact_match.answer_after
        self._reader = AnswerReader(job.tokenizer, job.data.stop_ids, marker)
        self._questions = self._reader.questions(job.data.eval)
        self._max_new_tokens = _max_new_tokens(job.config, self._questions)
        self.rows = np.arange(len(self._questions))

    def _batch_scores(self, rows: np.ndarray) -> Iterator[tuple[int, Score]]:
        job, reader = self._job, self._reader
        layout, questions = job.config.layout, [self._questions[row] for row in rows]
        for limit, batch in self._batches(questions):
            mine = batch[job.backend.data_rank :: layout.data]
            prompts = [question.prompt for question in mine]
            responses = greedy(self._model, prompts, limit, reader.stop_ids, self._signals)
            right = sum(reader.answer(r) == q.answer for r, q in zip(responses, mine, strict=True))
            # Under AutoTP every tensor rank has the same answers.
            total = ranks.all_reduce_sum([right])[0] / layout.tensor
            yield len(batch), Score(total / len(batch), len(batch))

    def _batches(self, questions: list[Question]) -> Iterator[tuple[int, list[Question]]]:
        """Prompts of like length for all ranks, with the most tokens that each may get."""
        config, most = self._job.config, self._max_new_tokens
        size = (config.exact_match.batch_size or DEFAULT_BATCH_SIZE) * config.layout.data
        positions = model.max_positions(self._model.config) or math.inf
        by_length = sorted(questions, key=lambda question: len(question.prompt))
        for limit, group in groupby(by_length, lambda q: int(min(most, positions - len(q.prompt)))):
            alike = [*group]
            for start in range(0, len(alike), size):
                yield limit, alike[start : start + size]

    @property
    def _model(self) -> Any:
        return self._job.backend.adapter.exported_model
