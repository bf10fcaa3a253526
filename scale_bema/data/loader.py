"""From the settings to tokenised training and held-out examples."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from scale_bema.data.config import DataConfig
from scale_bema.data.examples import Data
from scale_bema.data.order import Order
from scale_bema.data.readers.source import Reader
from scale_bema.data.rows import Row
from scale_bema.data.sources import Source, open_reader, within_memory
from scale_bema.data.store import Encoded, ExampleStore, join
from scale_bema.data.tokenization import RowText, RowTokenizer
from scale_bema.data.truncation import LengthLimiter
from scale_bema.errors import InputError

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1
PART_ROWS = 512


class Part(NamedTuple):
    """What `PART_ROWS` rows of one source become. A part with fewer rows ends its source."""

    examples: ExampleStore
    rows: int
    lost_tokens: int
    places: dict[str, list[str]]
    reader_notes: list[str]
    stop_tokens: list[str]
    used_fallback_template: bool


@dataclass
class Summary:
    """What was found in the sources of `data.train`, or in those of `data.eval`."""

    notes: list[str] = field(default_factory=list)
    places: dict[str, list[str]] = field(default_factory=dict)
    stop_tokens: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The examples of each source."""
    changed: bool = False
    """Whether the encoding with which the run began made something else of any row."""


class Loader:
    """Tokenises the sources part by part. A part is the same whichever process makes it."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Any,
        max_positions: int | None,
        *,
        pulse: Callable[[], None] = lambda: None,
        reader: Callable[[str, str], Reader] = open_reader,
    ) -> None:
        """`pulse` is called for each row that is read, and may raise to stop the work."""
        self._notes: list[str] = []
        self._config, self._tokenizer = config, tokenizer
        self._limit = length_limit(config, max_positions, self._notes)
        # All are opened first, so that a typo in data.eval does not wait for all of data.train.
        self._sources = {
            role: [
                Source(role, reader(role, n) if n else None, config, tokenizer, self._limit, pulse)
                for n in names
            ]
            for role, names in config.sources().items()
        }
        self._notes += [note for each in self._sources.values() for s in each for note in s.notes]
        self._encoder = RowTokenizer(tokenizer)

    def load(self) -> Data:
        """Do all the work here, and keep the tokens in memory."""
        tokenised = []
        for role in self._sources:
            packed, summary = bytearray(), Summary()
            with within_memory(f"data.{role}"):
                index = join(self.examples(role, self.encode, summary), packed.extend)
            tokenised.append((ExampleStore(np.frombuffer(packed, np.uint8), index), summary))
        return self.split(tokenised)

    def encode(self, role: str, source_number: int, part_number: int) -> Part:
        source = self._sources[role][source_number]
        limiter = LengthLimiter(self._limit, self._encoder.bos)
        with within_memory(source.name):
            rows = source.rows(part_number * PART_ROWS, PART_ROWS)
            examples = ExampleStore.pack(self._examples(source, rows, limiter))
        return Part(
            examples,
            limiter.rows,
            limiter.lost_tokens,
            limiter.places,
            reader_notes=list(dict.fromkeys(source.notes)),
            stop_tokens=source.formatter.stop_tokens,
            used_fallback_template=source.formatter.used_fallback_template,
        )

    def examples(
        self, role: str, get_part: Callable[[str, int, int], Part], summary: Summary
    ) -> Iterator[ExampleStore]:
        """The examples of each part of a role's sources, in order. It fills in `summary`."""
        for source_number, source in enumerate(self._sources[role]):
            notes = dict.fromkeys([f"{role}: {source.description}."])
            limiter, usable, fallback = LengthLimiter(self._limit, self._encoder.bos), 0, False
            for part_number in count():
                part = get_part(role, source_number, part_number)
                limiter.add(part.rows, part.lost_tokens, part.places)
                notes |= dict.fromkeys(part.reader_notes)
                summary.stop_tokens = [*dict.fromkeys(summary.stop_tokens + part.stop_tokens)]
                usable += len(part.examples)
                fallback |= part.used_fallback_template
                yield part.examples
                if part.rows < PART_ROWS:
                    break
            changes, report = self._changes(limiter.places), limiter.report()
            if not usable:
                raise InputError(
                    f"{source.name} (data.{role}) has no usable row: {' '.join(report)}"
                )
            summary.sizes.append(usable)
            summary.changed |= bool(changes)
            summary.notes += [*notes, *(f"{role}: {line}" for line in changes)]
            if fallback:
                summary.notes.append(
                    "The tokenizer has no chat template, so each turn is written as 'User: ...' or "
                    "'Assistant: ...' on a new line, with EOS after the assistant's."
                )
            summary.notes += [f"{role}: {line}" for line in report]
            summary.places |= {f"{role}: {line}": places for line, places in report.items()}

    def split(self, tokenised: list[tuple[ExampleStore, Summary]]) -> Data:
        """From the examples of `data.train` and, if it is set, of `data.eval`."""
        (train, *given), summaries = [s for s, _ in tokenised], [s for _, s in tokenised]
        notes = self._notes + [note for summary in summaries for note in summary.notes]
        sizes = summaries[0].sizes
        if given:
            return replace(self._finish(train, given[0], summaries, notes), source_sizes=sizes)
        kept, held = hold_out(train.first_digests(), notes)
        sizes = np.diff(np.searchsorted(kept, np.cumsum([0, *sizes]))).tolist()
        return replace(self._finish(train[kept], train[held], summaries, notes), source_sizes=sizes)

    def _finish(
        self,
        train: ExampleStore,
        held_out: ExampleStore,
        summaries: list[Summary],
        notes: list[str],
    ) -> Data:
        digests = train.digests()
        available, held_out = len(held_out), held_out[: self._config.max_eval_examples]
        if len(held_out) < available:
            notes.append(
                f"eval: cut to {len(held_out):,} of {available:,} (data.max_eval_examples)."
            )
        if seen := int(np.isin(held_out.digests(), digests).sum()):
            notes.append(
                f"eval: {seen:,} of {len(held_out):,} examples are also in the training set."
            )
        for role, examples in (("train", train), ("eval", held_out)):
            notes.append(f"{role}: {len(examples):,} examples, {examples.token_count:,} tokens.")
        stops = [self._tokenizer.eos_token, *summaries[0].stop_tokens]
        stop_ids = self._tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))
        places = {note: rows for summary in summaries for note, rows in summary.places.items()}
        notes = list(dict.fromkeys(notes))
        data = Data(train, held_out, notes, fingerprint(digests), stop_ids, places)
        return replace(
            data, eval_fingerprint=fingerprint(held_out.digests()), longest=train.longest
        )

    def _examples(
        self, source: Source, rows: Iterator[Row], limiter: LengthLimiter
    ) -> Iterator[tuple[Encoded, Encoded]]:
        """Each example as it is now, and as it was when the run began."""

        def texts() -> Iterator[RowText]:
            for row in rows:
                limiter.rows += 1
                yield from source.formatter.format(row)

        for text, encoded in self._encoder.encode(texts()):
            yield from ((example, example) for example in limiter.fit(text, encoded))

    def _changes(self, places: dict[str, list[str]]) -> list[str]:
        """Notes on the rows whose examples are not what they were when the run began."""
        return []


def fingerprint(digests: np.ndarray) -> str:
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests.tobytes()).hexdigest()[:32]}"


def length_limit(config: DataConfig, max_positions: int | None, notes: list[str]) -> int:
    if max_positions is None or config.max_length <= max_positions:
        return config.max_length
    if max_positions < 2:
        raise InputError(f"An example takes at least 2 positions; the model has {max_positions}.")
    notes.append(
        f"data.max_length is lowered from {config.max_length:,} to the model's "
        f"{max_positions:,} positions."
    )
    return max_positions


def hold_out(digests: np.ndarray, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and to hold out. Copies of a held-out example go in neither.

    The run's seed plays no part, so that runs with different seeds can be compared.
    """
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    if len(distinct) < 2:
        raise InputError(
            "data.train has only one distinct example, so none can be held out. "
            "Give data.eval; it may be the same file."
        )
    count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    held = distinct[Order(len(distinct), seed=0).take(0, count)]
    kept = np.flatnonzero(~np.isin(digests, digests[held]))
    copies = len(digests) - len(kept) - count
    also = f", and {copies:,} copies of them are left out" if copies else ""
    notes.append(f"eval: data.eval is not set, so {count:,} training examples are held out{also}.")
    return kept, held
