"""A rank's micro-batches, made from the step's lengths and its own examples alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.batches import Example, GlobalBatch, pack
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.batching import GPU_WIDTH_MULTIPLE, Batching

LENGTHS = [700, 650, 300, 257, 129, 100, 40, 3]


def examples(lengths):
    return [Example([row + 1] * length, 1) for row, length in enumerate(lengths)]


def micro_batches(batching, lengths, longest):
    """Also returns the rows that were read."""
    step, read = examples(lengths), []

    def collate(rows):
        read.extend(rows)
        return GlobalBatch.collate([step[row] for row in rows], pad_id=0)

    return batching.micro_batches(np.array(lengths), collate, longest), read


@given(st.lists(st.integers(2, 12), min_size=1, max_size=20), st.integers(1, 4), st.booleans())
def test_a_rank_reads_only_its_share_of_the_whole_batch(lengths, ranks, packing):
    layout, whole = Layout(2 * ranks, context=2), GlobalBatch.collate(examples(lengths), pad_id=0)
    all_read = []
    for rank in range(ranks):
        ours, read = micro_batches(Batching(layout, rank, 2, packing, None), lengths, 12)
        if packing:
            expected = pack(whole, layout, rank, 24)
        else:
            expected = whole.share(layout, rank, 2).micro_batches(2, layout)
        torch.testing.assert_close(*([vars(micro) for micro in each] for each in (ours, expected)))
        all_read += read
    assert sorted(all_read) == list(range(len(lengths)))


@pytest.mark.parametrize(
    ("layout", "longest", "widths"),
    [
        (Layout(), 900, [768, 384, 256, 128]),
        (Layout(2, pipeline=2), 900, [768, 384, 256, 128]),
        (Layout(), 710, [710, 384, 256, 128]),  # the model may have no position beyond that
        (Layout(), 200, [700, 384, 256, 128]),  # held-out examples may be the longer ones
        (Layout(3, context=3), 700, [702, 384, 384, 384]),
    ],
)
def test_each_unpacked_micro_batch_is_rounded_up_by_itself(layout, longest, widths):
    batching = Batching(layout, 0, 2, False, None, width_multiple=GPU_WIDTH_MULTIPLE)
    micros, _ = micro_batches(batching, LENGTHS, longest)
    assert [micro.seq_len for micro in micros] == widths
    assert [n for micro in micros for n in micro.attention_mask.sum(1).tolist()] == LENGTHS
