"""From text to token ids and a loss mask, cut or split to fit the length limit."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from scale_bema.data.rows import MAX_ROW_CHARACTERS, show, too_long
from scale_bema.data.store import Encoded
from scale_bema.errors import InputError

# A batch is large enough to keep the tokenizer's threads busy, yet takes little memory.
BATCH_ROWS, BATCH_CHARACTERS = 1024, 1 << 19
# A tokenizer needs hundreds of bytes for each character, and aborts the process if it cannot get
# them. So a long row is tokenised in windows, each with a margin on both sides for context.
WINDOW, MARGIN = 1 << 17, 1 << 11

Span = tuple[int, int]


class RowText(NamedTuple):
    """One row as the text that is tokenised."""

    where: str
    text: str
    spans: list[Span]
    """The ranges of characters that the loss falls on."""

    split: bool = False
    """True for plain text, which continues in another example if it is too long for one."""

    templated: bool = False
    """True if the tokenizer's chat template wrote the text. It places BOS and ends turns itself."""

    remarks: tuple[str, ...] = ()
    """What the user is told about this row, as keys of `sources.REMARKS`."""

    skipped: bool = False
    """True if later turns with a loss were not rendered, as they lie beyond the length limit."""


class RowTokenizer:
    """Tokenises a prompt and its response as one text, to get the same tokens as at inference."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no EOS token, so nothing could end a response.")
        self._tokenizer, self._eos = tokenizer, tokenizer.eos_token_id
        self._stop_ids = set(stop_tokens(tokenizer).values())
        self.bos = array("i", _leading_ids(tokenizer))

    def encode(self, texts: Iterable[RowText]) -> Iterator[tuple[RowText, Encoded]]:
        for batch in _batches(texts):
            output = self._tokenize([row.text[:WINDOW] for row in batch])
            for index, row in enumerate(batch):
                if output.encodings:
                    ids, mask = self._encode_by_offset(row, output.encodings[index])
                else:
                    ids, mask = self._encode_by_prefix(row)
                yield row, self._add_bos_and_eos(ids, mask, row.templated)

    def _tokenize(self, text: str | list[str]) -> Any:
        return self._tokenizer(
            text, add_special_tokens=False, return_attention_mask=False, verbose=False
        )

    def _encode_by_offset(self, row: RowText, window: Any) -> tuple[array, bytearray]:
        """The row's ids and loss mask. `window` is the encoding of its first window."""
        ids, mask = array("i"), bytearray()
        origin = first = 0  # Where the window starts in the text, and its first token to keep.
        while True:
            is_last = origin + WINDOW >= len(row.text)
            last = len(window) if is_last else _token_from(window, WINDOW - MARGIN)
            spans = [
                (a - origin, b - origin) for a, b in row.spans if origin < b and a < origin + WINDOW
            ]
            ids.fromlist(window.ids[first:last])
            mask += _mask(len(window), _spans_by_offset(window, spans))[first:last]
            if is_last:
                return ids, mask
            # The next window starts where a token does. Otherwise it could group a run of digits
            # differently.
            step = WINDOW - 2 * MARGIN
            if (token := _token_from(window, step)) < last:
                step = window.token_to_chars(token)[0]
            origin += step
            window = self._tokenize(row.text[origin : origin + WINDOW]).encodings[0]
            first = _token_from(window, WINDOW - MARGIN - step)

    def _encode_by_prefix(self, row: RowText) -> tuple[array, bytearray]:
        """The row's ids and loss mask, for a tokenizer that gives no character offsets."""
        ids = self._tokenize(row.text)["input_ids"]

        def tokens_before(position: int) -> int:
            prefix = self._tokenize(row.text[:position])["input_ids"]
            return common_prefix_len(prefix, ids)

        spans = [(tokens_before(start), tokens_before(end)) for start, end in row.spans]
        return array("i", ids), _mask(len(ids), spans)

    def _add_bos_and_eos(self, ids: array, mask: bytearray, templated: bool) -> Encoded:
        """Add BOS and EOS, and drop whatever follows the last token with a loss."""
        length = mask.rfind(1) + 1
        if not length:
            return array("i"), b""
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


class Fitted(NamedTuple):
    """One text after the length limit was applied."""

    examples: list[Encoded]
    remark: str | None = None
    """What happened, as a key of `sources.REMARKS`."""
    lost_tokens: int = 0


class LengthLimit:
    """Splits long plain text. Other long rows are cut if `max_length` is set, or else refused."""

    def __init__(self, given: int | None, max_positions: int | None) -> None:
        if max_positions is not None and max_positions < 2:
            raise InputError(
                f"An example takes at least 2 positions; the model has {max_positions}."
            )
        self.tokens = min(filter(None, (given, max_positions)), default=None)
        self.may_cut = given is not None

    def fit(self, row: RowText, encoded: Encoded, bos: array) -> Fitted:
        ids, mask = encoded
        limit = self.tokens or len(ids)
        if len(ids) <= limit and not row.skipped:
            return Fitted([encoded]) if 1 in mask else Fitted([], "empty")
        if row.split:
            return Fitted(list(_split_text(ids, bos, limit)), "split")
        if not self.may_cut:
            raise InputError(
                f"{row.where}: the row is longer than the model's {limit:,} positions. Shorten "
                f"it, or give --data.max_length {limit} to have such rows cut."
            )
        # No EOS at the cut: it would teach the model to stop in mid-sentence.
        if kept := mask.rfind(1, 0, limit) + 1:
            cut = [(ids[:kept], mask[:kept])]
            if row.skipped:  # The lost tokens cannot be counted: they were never rendered.
                return Fitted(cut, "cut turns")
            return Fitted(cut, "cut", mask.count(1, kept))
        return Fitted([], "all prompt")


def stop_tokens(tokenizer: Any) -> dict[str, int]:
    """The tokens that can end a turn. Many are added tokens that are not listed as special."""
    added = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text.strip()}
    return added | {tokenizer.eos_token: tokenizer.eos_token_id}


def common_prefix_len(part: Sequence[Any], whole: Sequence[Any]) -> int:
    if whole[: len(part)] == part:
        return len(part)
    return bisect_left(range(len(part)), True, key=lambda i: part[: i + 1] != whole[: i + 1])


def count_tokens(tokenizer: Any, text: str, up_to: int) -> int:
    """A lower bound on the number of tokens in `text`. Counting stops once it is beyond `up_to`."""
    count, size = 0, min(WINDOW, 8 * up_to + MARGIN)
    for start in range(0, len(text), size):
        piece = text[start : start + size].encode(errors="replace").decode()
        # Near its edges, a piece may have more tokens than the whole has there.
        count += len(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - 32
        if count > up_to:
            break
    return count


def _leading_ids(tokenizer: Any) -> list[int]:
    """The ids that the tokenizer puts before a text. Some have a BOS token but never add it."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    if not bare:
        raise InputError("The tokenizer turns text into no tokens. Are its files missing?")
    full = tokenizer("a")["input_ids"]
    return full[: full.index(bare[0])]


def _token_from(encoding: Any, position: int) -> int:
    """The index of the first token that starts at or after the character at `position`."""
    tokens = range(len(encoding))
    return bisect_left(tokens, position, key=lambda token: encoding.token_to_chars(token)[0])


def _spans_by_offset(encoding: Any, spans: list[Span]) -> list[Span]:
    """The tokens that overlap each range of characters."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    return [
        (
            bisect_right(tokens, start, key=lambda token: characters(token)[1]),
            _token_from(encoding, end),
        )
        for start, end in spans
    ]


def _mask(length: int, spans: list[Span]) -> bytearray:
    mask = bytearray(length)
    for start, end in spans:
        mask[start:end] = b"\1" * (end - start)
    return mask


def _batches(texts: Iterable[RowText]) -> Iterator[list[RowText]]:
    """The texts in batches. Raises for a text that is too long or is not valid Unicode."""
    batch: list[RowText] = []
    characters = 0
    for row in texts:
        if len(row.text) > MAX_ROW_CHARACTERS:
            raise too_long(row.where)
        try:
            row.text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{row.where}: {show(row.text[error.start])} is half of a character, as when "
                "an emoji is cut in two. Remove it."
            ) from None
        batch.append(row)
        characters += len(row.text)
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _split_text(ids: array, bos: array, limit: int) -> Iterator[Encoded]:
    """Split `ids` so that each is predicted once. A piece starts with BOS or the previous token."""
    bos = bos if len(bos) < limit else array("i")
    opening = len(bos) or 1
    step = limit - opening
    for start in range(opening, len(ids), step):
        body = ids[start : start + step]
        yield (bos or ids[start - 1 : start]) + body, bytes(opening) + b"\1" * len(body)
