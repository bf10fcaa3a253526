"""From text to token ids, with a mask that says which of them the loss falls on."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from scale_bema.data.rows import MAX_ROW_CHARACTERS, show, too_long
from scale_bema.data.store import Encoded
from scale_bema.errors import InputError

# Enough to keep the tokenizer's threads busy, and little enough to keep its memory small.
BATCH_ROWS, BATCH_CHARACTERS = 1024, 1 << 19

Span = tuple[int, int]


class RowText(NamedTuple):
    """One row as the text that is tokenised."""

    where: str
    text: str
    spans: list[Span]
    """The ranges of characters that the loss falls on."""

    split: bool = False
    """Plain text, which can go on in another example when it is too long for one."""

    templated: bool = False
    """Written by the tokenizer's chat template, which places BOS and ends turns itself."""

    empty_prompt: bool = False
    """Reported to the user, because it often means that the wrong column was chosen."""


def stop_tokens(tokenizer: Any) -> dict[str, int]:
    """The tokens that can end a turn. Many are added tokens that are not listed as special."""
    added = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text.strip()}
    return added | {tokenizer.eos_token: tokenizer.eos_token_id}


def common_prefix_len(part: Sequence[Any], whole: Sequence[Any]) -> int:
    """The length of the start that two strings, or two lists, have in common."""
    if whole[: len(part)] == part:
        return len(part)
    return bisect_left(range(len(part)), True, key=lambda i: part[: i + 1] != whole[: i + 1])


class RowTokenizer:
    """Tokenises each row whole, so that its tokens are those the model would see in use."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no EOS token, so nothing could end a response.")
        self._tokenizer, self._eos = tokenizer, tokenizer.eos_token_id
        self._stop_ids = set(stop_tokens(tokenizer).values())
        self.bos = _leading_ids(tokenizer)

    def encode(self, texts: Iterable[RowText]) -> Iterator[tuple[RowText, Encoded]]:
        for batch in _batches(texts):
            output = self._tokenize([row.text for row in batch])
            for index, (row, ids) in enumerate(zip(batch, output["input_ids"], strict=True)):
                if output.encodings:
                    spans = _spans_by_offset(output.encodings[index], row.spans)
                else:
                    spans = self._spans_by_prefix(ids, row)
                yield row, self._mask_and_terminate(ids, spans, row.templated)

    def _tokenize(self, text: str | list[str]) -> Any:
        return self._tokenizer(
            text, add_special_tokens=False, return_attention_mask=False, verbose=False
        )

    def _spans_by_prefix(self, ids: list[int], row: RowText) -> list[Span]:
        """Token ranges for a tokenizer that gives no offsets."""

        def tokens_before(position: int) -> int:
            prefix = self._tokenize(row.text[:position])["input_ids"]
            return common_prefix_len(prefix, ids)

        return [(tokens_before(start), tokens_before(end)) for start, end in row.spans]

    def _mask_and_terminate(self, ids: list[int], spans: list[Span], templated: bool) -> Encoded:
        """Add BOS and EOS, and leave off whatever follows the last token with a loss."""
        mask = bytearray(len(ids))
        for start, end in spans:
            mask[start:end] = b"\1" * (end - start)
        length = mask.rfind(1) + 1
        if not length:
            return [], b""
        ids, mask, eos = ids[:length], mask[:length], self._eos
        # A template may close its turn with a marker and then a newline.
        closed = not self._stop_ids.isdisjoint(ids[-2:]) if templated else ids[-1] == eos
        if not closed:
            ids.append(eos)
            mask.append(1)
        if not templated and ids[: len(self.bos)] != self.bos:
            ids, mask = self.bos + ids, bytearray(len(self.bos)) + mask
        mask[0] = 0  # Nothing predicts the first token.
        return ids, bytes(mask)


def _leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text. Having a BOS token does not mean that it uses it."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    if not bare:
        raise InputError("The tokenizer turns text into no tokens. Are its files missing?")
    full = tokenizer("a")["input_ids"]
    return full[: full.index(bare[0])]


def _spans_by_offset(encoding: Any, spans: list[Span]) -> list[Span]:
    """The tokens that overlap each range of characters."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    return [
        (
            bisect_right(tokens, start, key=lambda token: characters(token)[1]),
            bisect_left(tokens, end, key=lambda token: characters(token)[0]),
        )
        for start, end in spans
    ]


def _batches(texts: Iterable[RowText]) -> Iterator[list[RowText]]:
    batch: list[RowText] = []
    characters = 0
    for row in texts:
        _check_text(row)
        batch.append(row)
        characters += len(row.text)
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _check_text(row: RowText) -> None:
    if len(row.text) > MAX_ROW_CHARACTERS:
        raise too_long(row.where)
    try:
        row.text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{row.where}: {show(row.text[error.start])} is half of a character, as when "
            "an emoji is cut in two. Remove it."
        ) from None
