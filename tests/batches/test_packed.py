import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scale_bema.batches import (
    Example,
    GlobalBatch,
    PackedBatch,
    PackedContextBatch,
    PackedStageInput,
    describe_shapes,
    pack,
)
from scale_bema.batches.balance import pack_rows
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from tests.batches.strategies import PAD, examples, layouts

quick = settings(max_examples=15)


def unpacked(row):
    """Each example of a row as (tokens, its targets that have a loss, their weights)."""
    found = []
    for start, end in pairwise(row.cu_seqlens.tolist()):
        assert row.position_ids[0, start:end].tolist() == list(range(end - start))
        weights, real = row.loss_weights[0, start:end], int(row.token_mask[0, start:end].sum())
        scored = [(n, row.targets[0, start + n].item(), w) for n, w in enumerate(weights.tolist())]
        scored = [entry for entry in scored if entry[2]]
        if real or scored:
            found.append((row.tokens[0, start : start + real].tolist(), scored))
    return found


def as_unpacked(item):
    responses = enumerate(item.loss_mask, start=item.prompt_len)
    return item.tokens, [(n - 1, item.tokens[n], weight) for n, weight in responses if weight]


@quick
@given(examples, layouts(), st.integers(1, 60), st.integers(1, 2), st.sampled_from([1, 8]))
def test_the_ranks_rows_hold_every_example_once(items, layout, budget, count, width):
    batch = GlobalBatch.collate(items, PAD)
    options = {"count_multiple": count, "width_multiple": width}
    shares = [pack(batch, layout, rank, budget, **options) for rank in range(layout.data)]
    rows = [row for share in shares for row in share]
    assert len({len(share) for share in shares}) == 1 and len(shares[0]) % count == 0
    assert sorted(e for row in rows for e in unpacked(row)) == sorted(map(as_unpacked, items))
    least = torch.tensor(width).lcm(torch.tensor(layout.seq_multiple)).item()
    for row in rows:
        assert row.seq_len % least == 0
        assert row.seq_len <= max(budget, least, 2) or len(unpacked(row)) == 1
        assert row.position_ids.max() < batch.seq_len + 2 * layout.context
        if least == 1 and unpacked(row):
            assert row.token_mask.all()


@given(st.lists(st.integers(2, 500), min_size=1, max_size=60), st.integers(1, 5), st.integers(1, 4))
def test_packing_needs_no_more_micro_batches_than_padding(lengths, size, ranks):
    bins = pack_rows(lengths, size * max(lengths), ranks)
    assert len(bins) // ranks <= -(-len(lengths) // (size * ranks))
    assert all(sum(lengths[row] for row in rows) <= size * max(lengths) for rows in bins)


@pytest.mark.parametrize("seed", range(8))
def test_a_large_step_is_packed_as_by_hand(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(2, rng.choice([5, 40, 300])) for _ in range(600)]
    bins = pack_rows(lengths, rng.randint(200, 900), rng.randint(1, 40))
    by_hand, tokens = [[] for _ in bins], [0] * len(bins)
    for row in sorted(range(600), key=lambda row: -lengths[row]):
        emptiest = tokens.index(min(tokens))
        by_hand[emptiest].append(row)
        tokens[emptiest] += lengths[row]
    assert sorted(bins) == sorted(by_hand)


def test_short_examples_share_a_row():
    assert pack_rows([10, 2, 3, 4, 5, 4], 10) == [[0], [4, 2, 1], [3, 5]]


@quick
@given(examples, layouts())
def test_context_ranks_take_two_chunks_of_each_example(items, layout):
    row = PackedBatch.of(GlobalBatch.collate(items, PAD), layout)
    row = replace(row, tokens=torch.arange(row.seq_len)[None])
    parts = [PackedContextBatch.of(row, layout, rank) for rank in range(layout.context)]
    for rank, part in enumerate(parts):
        expected = []
        for start, end in pairwise(row.cu_seqlens.tolist()):
            chunk_of = {
                n: (n - start) * 2 * layout.context // (end - start) for n in range(start, end)
            }
            expected += [
                n for n, c in chunk_of.items() if c in (rank, 2 * layout.context - 1 - rank)
            ]
        assert part.tokens[0].tolist() == expected
        assert torch.equal(part.targets, row.targets[:, expected])
        assert torch.equal(part.position_ids, row.position_ids[:, expected])
        middle = PackedStageInput.of(part, first=False, last=False)
        assert middle.tokens is None and torch.equal(middle.cu_seqlens, row.cu_seqlens)
    total = sum(part.loss_sum(-part.tokens.float()) for part in parts)
    assert total == row.loss_sum(-row.tokens.float())


def test_a_pipelines_rows_are_equally_wide():
    batch = GlobalBatch.collate([Example([1] * n, 1) for n in (9, 8, 3)], PAD)
    assert [row.seq_len for row in pack(batch, Layout(), 0, 9)] == [9, 8, 3]
    assert [row.seq_len for row in pack(batch, Layout(2, pipeline=2), 0, 9)] == [9, 9, 9]


@quick
@given(
    layouts(), st.integers(1, 9), st.integers(2, 11), st.integers(1, 40), st.sampled_from([1, 8])
)
def test_described_shapes_are_those_of_the_fullest_row(layout, rows, seq_len, budget, width):
    sizes = {"seq_len": seq_len, "response_len": 1, "hidden_size": 5, "vocab_size": 12}
    table = describe_shapes(
        layout,
        global_batch_size=rows * layout.data,
        micro_batch_size=2,
        dtype="float32",
        max_tokens=budget,
        width_multiple=width,
        **sizes,
    )
    shapes = {(row.cls, row.field): row.shape for row in table}
    batch = GlobalBatch.collate([Example([1] * seq_len, 1)] * rows * layout.data, PAD)
    row = pack(batch, layout, 0, budget, width_multiple=width)[0]
    part = PackedContextBatch.of(row, layout, 0)
    for item in (row, part, PackedStageInput.of(part, first=True, last=True)):
        for name, tensor in item._tensors().items():
            assert tensor.shape == shapes[type(item).__name__, name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 3, 4], dtype=torch.int32)}, "from 0 to seq_len=5"),
        ({"cu_seqlens": torch.tensor([0, 3, 5])}, "expected dtype int32, got int64"),
        ({"position_ids": torch.arange(5)[None]}, "in each example"),
        ({"tokens": torch.zeros(2, 5).long()}, r"\[batch=1, seq_len\], got \[2, 5\]"),
    ],
)
def test_a_field_that_does_not_fit_is_named(change, message):
    batch = GlobalBatch.collate([Example([1, 2, 3], 1), Example([4, 5], 1)], PAD)
    with pytest.raises(InputError, match=message):
        replace(PackedBatch.of(batch, Layout()), **change)
