"""The widths of micro-batches on a GPU."""

import pytest

from scale_bema.batches import Example, GlobalBatch
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.batching import GPU_WIDTH_MULTIPLE, Batching

LENGTHS = [700, 650, 300, 257, 129, 100, 40, 3]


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
    batch = GlobalBatch.collate([Example([5] * length, 1) for length in LENGTHS], pad_id=0)
    batching = Batching(layout, 0, 2, False, None, width_multiple=GPU_WIDTH_MULTIPLE)
    micros = batching.micro_batches(batch, longest)
    assert [micro.seq_len for micro in micros] == widths
    assert [n for micro in micros for n in micro.attention_mask.sum(1).tolist()] == LENGTHS
