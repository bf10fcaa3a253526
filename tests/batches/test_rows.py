from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.batches import Example, GlobalBatch
from scale_bema.errors import InputError
from tests.batches.strategies import PAD, as_rows, examples, unpadded


@pytest.fixture
def batch():
    return GlobalBatch.collate([Example([1, 2, 3, 4, 5], 2, [1, 0, 1]), Example([6, 7, 8], 2)], 9)


def test_collate_pads_on_the_right_and_aligns_responses_to_their_start(batch):
    assert batch.tokens.tolist() == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 9]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]
    assert batch.prompt_len.tolist() == [2, 2]
    assert batch.response_mask.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch.loss_mask.tolist() == [[1, 0, 1], [1, 0, 0]]
    assert (batch.loss_tokens, batch.real_tokens) == (3.0, 8)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("loss_mask", torch.zeros(2, 5), "expected shape [batch=2, response_len=3], got [2, 5]"),
        ("attention_mask", torch.ones(2, 3).long(), "[batch=2, seq_len=5], got [2, 3]"),
        ("prompt_len", torch.ones(2, 1).long(), "expected shape [batch=2], got [2, 1]"),
        ("tokens", torch.ones(2, 5).int(), "expected dtype int64, got int32"),
        ("tokens", [[1]], "expected a tensor, got list"),
        ("tokens", None, "expected a tensor, got NoneType"),
        ("response_mask", torch.ones(2, 3), "expected dtype integer, got float32"),
        ("loss_mask", torch.ones(2, 3).long(), "expected dtype float32, got int64"),
        ("prompt_len", torch.tensor([2, 0]), "expected at least 1, but row 1"),
        ("attention_mask", torch.tensor([[1] * 5, [0, 0, 1, 1, 1]]), "ones, then zeros, but row 1"),
        ("response_mask", torch.tensor([[1, 1, 0], [1, 0, 0]]), "after the prompt, but row 0"),
        ("loss_mask", torch.ones(2, 3), "0 where response_mask is 0, but row 1"),
        ("loss_mask", torch.tensor([[1, torch.nan, 1], [1, 0, 0]]), "finite weights"),
    ],
)
def test_a_wrong_field_is_named_with_the_expected_and_the_actual(batch, field, value, message):
    with pytest.raises(InputError, match=f"GlobalBatch.{field}: ") as caught:
        replace(batch, **{field: value})
    assert message in str(caught.value)


def test_batches_are_frozen(batch):
    with pytest.raises(FrozenInstanceError):
        batch.tokens = batch.tokens


def test_moving_keeps_dtypes_and_never_casts(batch):
    moved = batch.to("meta")
    assert (moved.tokens.device.type, moved.loss_mask.device.type) == ("meta", "meta")
    assert (moved.tokens.dtype, moved.loss_mask.dtype) == (torch.int64, torch.float32)
    with pytest.raises(InputError, match="never cast"):
        batch.to(torch.bfloat16)
    with pytest.raises(InputError, match="one device"):
        replace(batch, tokens=moved.tokens)


@pytest.mark.parametrize("rows", [1, -1, slice(1, None), [1], torch.tensor([False, True])])
def test_every_kind_of_index_gives_a_batch(batch, rows):
    assert unpadded(batch[rows]) == [([6, 7, 8], 2, [1.0])]


@pytest.mark.slow
@given(examples, st.integers(1, 12))
def test_chunks_join_to_the_batch_they_came_from(items, count):
    chunks = GlobalBatch.collate(items, PAD).chunk(count)
    sizes = [len(chunk) for chunk in chunks]
    assert len(sizes) == count and max(sizes) - min(sizes) <= 1
    assert unpadded(GlobalBatch.concatenate(chunks)) == as_rows(items)


@given(examples)
def test_batches_of_different_widths_concatenate(items):
    joined = GlobalBatch.concatenate([GlobalBatch.collate([item], PAD) for item in items])
    assert unpadded(joined) == as_rows(items)
    assert torch.equal(joined.tokens, GlobalBatch.collate(items, PAD).tokens)


def test_filler_rows_attend_to_two_tokens_and_count_for_nothing(batch):
    padded = batch.pad_rows(4)
    assert padded.attention_mask[2:].tolist() == [[1, 1, 0, 0, 0]] * 2
    assert (len(padded), padded.loss_tokens, padded.real_tokens) == (4, 3.0, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda batch: batch.pad_rows(1), "cannot be padded to 1"),
        (lambda batch: batch.chunk(0), "chunks must be at least 1"),
        (lambda batch: batch.concatenate([]), "no batches"),
        (lambda batch: batch.concatenate([batch, replace(batch, pad_id=0)]), "different pad ids"),
        (lambda batch: batch.collate([], None), "pad_id must be a token id"),
        (lambda batch: Example([1, 2], 0), "prompt_len is 0 of 2"),
        (lambda batch: Example([1, 2], 2), "prompt_len is 2 of 2"),
        (lambda batch: Example([1, 2, 3], 1, [1.0]), "response_len=2 weights, got 1"),
    ],
)
def test_bad_arguments_are_refused(batch, call, message):
    with pytest.raises(InputError, match=message):
        call(batch)
