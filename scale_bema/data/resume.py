"""The data of a run that began with the first encoding, which got some conversations wrong.

A run's order depends on how many examples it has, and its held-out split on which are equal. So
the first encoding still decides both, and each example then gets its row's present tokens.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import tee
from typing import Any

from scale_bema.data.chat import ChatFormat
from scale_bema.data.examples import Data
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.loader import Loader, Summary, fingerprint
from scale_bema.data.messages import as_list, as_messages
from scale_bema.data.rows import Row
from scale_bema.data.schema import Schema, required_value
from scale_bema.data.sources import Source
from scale_bema.data.store import Encoded, ExampleStore
from scale_bema.data.tokenization import RowText
from scale_bema.data.truncation import LengthLimiter
from scale_bema.errors import InputError

CHANGES = {
    "tokens": "now have other tokens, as tool calls, roles or reasoning are written correctly",
    "loss": "now have a loss on other tokens, such as the one that ends a tool call",
    "kept": "keep their earlier tokens, though a new run would drop or refuse them",
    "left out": "stay left out, though a new run would use them",
}


class ResumingLoader(Loader):
    def _examples(
        self, source: Source, rows: Iterator[Row], limiter: LengthLimiter
    ) -> Iterator[tuple[Encoded, Encoded]]:
        first = _FirstFormatter(source.schema, self._tokenizer)
        first_limiter = LengthLimiter(self._limit, self._encoder.bos)
        rows, same_rows = tee(rows)
        texts = map(partial(_format_or_blank, source.formatter), same_rows)
        pairs = zip(
            self._encoder.encode(map(first.format, rows)), self._encoder.encode(texts), strict=True
        )
        for first_row, row in pairs:
            before, now = first_limiter.fit(*first_row), limiter.fit(*row)
            yield from zip(now if len(now) == len(before) else before, before, strict=True)
            if change := _change(before, now):
                limiter.places[change].append(row[0].where)

    def _changes(self, places: dict[str, list[str]]) -> list[str]:
        return [
            f"{len(rows):,} rows {CHANGES[change]}; the first is {rows[0]}."
            for change, rows in places.items()
            if change in CHANGES
        ]

    def _finish(
        self,
        train: ExampleStore,
        held_out: ExampleStore,
        summaries: list[Summary],
        notes: list[str],
    ) -> Data:
        if changed := any(summary.changed for summary in summaries):
            notes.append(
                "This run began with an earlier encoding of conversations. It keeps its order and "
                "its held-out examples, but its loss may shift where rows have changed."
            )
        data = super()._finish(train, held_out, summaries, notes)
        data = replace(data, first_fingerprint=fingerprint(train.first_digests()))
        return replace(data, encoding=1) if changed else data


class _FirstFormatter(RowFormatter):
    """Hands messages and tools to the template as they are stored."""

    def __init__(self, schema: Schema, tokenizer: Any) -> None:
        super().__init__(schema, tokenizer, rows=list)
        self._chat = cache(partial(ChatFormat, tokenizer))

    def format(self, row: Row) -> RowText:
        return super().format(Row(row.where, row.stored or row.values))

    def _lists(self, row: Row) -> list[bool]:
        values = (required_value(row, key) for key in self._schema.keys)
        return [self._schema.kind == "chat" or isinstance(value, list) for value in values]

    def _conversation(self, row: Row) -> RowText:
        *prompt, rest = self._turns(row, as_messages)
        context, raw_tools = prompt[0] if prompt else [], row.values.get("tools")
        tools = as_list(raw_tools, "tools", row.where) if raw_tools else None
        return self._chat(bool(tools)).format(row.where, context + rest, tools, len(context))


def _format_or_blank(formatter: RowFormatter, row: Row) -> RowText:
    try:
        return formatter.format(row)
    except InputError:
        return RowText(row.where, "", [])


def _change(before: list[Encoded], now: list[Encoded]) -> str | None:
    if before == now:
        return None
    if len(before) != len(now):
        return "kept" if before else "left out"
    return "loss" if [ids for ids, _ in before] == [ids for ids, _ in now] else "tokens"
