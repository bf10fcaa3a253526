from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.batches import (
    ContextBatch,
    Example,
    GlobalBatch,
    StageActivation,
    StageInput,
    TensorRankView,
    describe_shapes,
)
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from tests.batches.strategies import layouts

LAYOUT = Layout(8, tensor=2, pipeline=2, context=2, sequence_parallel=True)


def micro_for(layout):
    batch = GlobalBatch.collate([Example([10, 11, 12, 13, 14, 15, 16], 3)], 0)
    return batch.share(layout, 0, 1).micro_batches(1, layout)[0]


def test_a_context_rank_takes_one_chunk_from_each_end():
    outer, inner = (ContextBatch.of(micro_for(LAYOUT), LAYOUT, rank) for rank in (0, 1))
    assert outer.position_ids.tolist() == [[0, 1, 6, 7]]
    assert outer.tokens.tolist() == [[10, 11, 16, 0]]
    assert outer.targets.tolist() == [[11, 12, 0, 0]]
    assert outer.loss_weights.tolist() == [[0, 0, 0, 0]]
    assert inner.position_ids.tolist() == [[2, 3, 4, 5]]
    assert inner.targets.tolist() == [[13, 14, 15, 16]]
    assert inner.loss_weights.tolist() == [[1, 1, 1, 1]]


def test_a_micro_batch_padded_for_another_layout_is_refused():
    with pytest.raises(InputError, match=r"seq_len: expected a multiple of 8 .* got 7"):
        ContextBatch.of(micro_for(Layout()), LAYOUT, 0)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_only_the_end_stages_take_data(first, last):
    stage = StageInput.of(ContextBatch.of(micro_for(LAYOUT), LAYOUT, 0), first=first, last=last)
    fields = (stage.tokens, stage.position_ids, stage.targets, stage.loss_weights)
    assert [field is not None for field in fields] == [first, first, last, last]
    assert stage.to("meta").seq_len == 8


def test_targets_without_their_weights_are_refused():
    stage = StageInput.of(ContextBatch.of(micro_for(LAYOUT), LAYOUT, 0), first=False, last=True)
    with pytest.raises(InputError, match="both targets and loss_weights"):
        replace(stage, loss_weights=None)


@pytest.mark.parametrize(("sequence_parallel", "length"), [(False, 4), (True, 2)])
def test_sequence_parallelism_shortens_the_activation(sequence_parallel, length):
    layout = replace(LAYOUT, sequence_parallel=sequence_parallel)
    part = ContextBatch.of(micro_for(layout), layout, 0)
    assert StageActivation.of(torch.zeros(length, 1, 6), part, 6).hidden.shape[0] == length
    with pytest.raises(InputError) as caught:
        StageActivation.of(torch.zeros(1, length, 6), part, 6)
    assert str(caught.value) == (
        f"StageActivation.hidden: expected shape [hidden_seq_len={length}, batch=1, "
        f"hidden_size=6], got [1, {length}, 6]."
    )


def test_gathered_logits_are_not_a_tensor_ranks_view():
    part = ContextBatch.of(micro_for(LAYOUT), LAYOUT, 0)
    with pytest.raises(InputError, match=r"logits: .*local_vocab=10\], got \[1, 4, 20\]"):
        TensorRankView.of(torch.zeros(1, 4, 20), part, 20)
    with pytest.raises(InputError, match="expected a multiple of 2"):
        TensorRankView.of(torch.zeros(1, 4, 10), part, 21)


@given(layouts(), st.integers(1, 7), st.integers(1, 3), st.integers(4, 13))
def test_described_shapes_are_those_of_built_batches(layout, rows, micro_size, seq_len):
    batch = GlobalBatch.collate([Example([1] * seq_len, seq_len - 3)] * rows, 0)
    share = batch.share(layout, 0, micro_size)
    micro = share.micro_batches(micro_size, layout)[0]
    part = ContextBatch.of(micro, layout, 0)
    local = part.tokens.shape[1]
    between = local // layout.tensor if layout.sequence_parallel else local
    built = [
        *(batch, share, micro, part),
        micro.score(torch.zeros(micro.tokens.shape)),
        StageInput.of(part, first=True, last=True),
        TensorRankView.of(torch.zeros(micro_size, local, 12 // layout.tensor).half(), part, 12),
        StageActivation.of(torch.zeros(between, micro_size, 5).half(), part, 5),
    ]
    described = describe_shapes(
        layout,
        global_batch_size=rows,
        micro_batch_size=micro_size,
        seq_len=seq_len,
        response_len=3,
        hidden_size=5,
        vocab_size=12,
        dtype=torch.float16,
    )
    assert {(row.cls, row.field): (row.shape, f"torch.{row.dtype}") for row in described} == {
        (type(item).__name__, name): (tuple(value.shape), str(value.dtype))
        for item in built
        for name, value in vars(item).items()
        if isinstance(value, torch.Tensor)
    }
