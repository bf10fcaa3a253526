import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.batches import ContextBatch, Example, GlobalBatch
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from tests.batches.strategies import PAD, VOCAB, as_rows, examples, layouts, unpadded

# A model small enough to evaluate by hand: log p(next | position, token).
TABLE = torch.randn(32, VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)).double()
micro_sizes = st.integers(1, 4)


def shares(items, layout, micro_size):
    batch = GlobalBatch.collate(items, PAD)
    return [batch.share(layout, rank, micro_size) for rank in range(layout.data)]


def rate(batch):
    return TABLE[batch.position_ids, batch.tokens, batch.targets]


@given(examples, layouts(), micro_sizes)
def test_every_row_goes_to_one_rank_and_ranks_run_equally_often(items, layout, micro_size):
    seen = []
    for share in shares(items, layout, micro_size):
        micros = share.micro_batches(micro_size, layout)
        steps = math.ceil(len(items) / (layout.data * micro_size))
        assert [len(micro) for micro in micros] == [micro_size] * steps
        seen += [row for micro in micros for row in unpadded(micro)]
    assert sorted(seen) == sorted(as_rows(items))


@pytest.mark.slow
@given(examples, layouts(), micro_sizes)
def test_token_counts_differ_by_at_most_one_row(items, layout, micro_size):
    tokens = [share.real_tokens for share in shares(items, layout, micro_size)]
    assert sum(tokens) == sum(len(item.tokens) for item in items)
    assert max(tokens) - min(tokens) <= max(len(item.tokens) for item in items)


def test_long_rows_are_spread_over_ranks():
    items = [Example([1] * length, 1) for length in (100, 2, 90, 12)]
    assert [share.real_tokens for share in shares(items, Layout(2), 1)] == [102, 102]


@pytest.mark.slow
@given(examples, layouts(), micro_sizes)
def test_micro_batches_are_no_wider_than_the_layout_needs(items, layout, micro_size):
    for share in shares(items, layout, micro_size):
        micros = share.micro_batches(micro_size, layout)
        for micro in micros:
            longest = int(micro.attention_mask.sum(1).max())
            assert micro.seq_len % layout.seq_multiple == 0
            assert 2 <= longest <= micro.seq_len < longest + layout.seq_multiple
        alike = share.micro_batches(micro_size, layout, same_width=True)
        assert {micro.seq_len for micro in alike} == {max(micro.seq_len for micro in micros)}


@given(examples, layouts(), micro_sizes, st.booleans())
def test_no_way_of_dividing_a_step_changes_its_loss(items, layout, micro_size, same_width):
    expected = -sum(
        weight * TABLE[at - 1, item.tokens[at - 1], item.tokens[at]].item()
        for item in items
        for at, weight in enumerate(item.loss_mask, item.prompt_len)
    )
    scored = by_context = 0.0
    for share in shares(items, layout, micro_size):
        for micro in share.micro_batches(micro_size, layout, same_width):
            scored += micro.score(rate(micro)).loss_sum.item()
            for rank in range(layout.context):
                part = ContextBatch.of(micro, layout, rank)
                by_context += part.loss_sum(rate(part)).item()
    assert scored == pytest.approx(expected)
    assert by_context == pytest.approx(expected)


@pytest.fixture
def micro():
    (share,) = shares([Example([1, 2, 3, 4, 5], 2, [1, 0, 1]), Example([6, 7], 1)], Layout(), 2)
    return share.micro_batches(2, Layout())[0]


def test_log_probs_line_up_with_the_response(micro):
    scored = micro.score(-torch.arange(1.0, 11.0).reshape(2, 5))
    assert scored.log_probs.tolist() == [[-2, -3, -4], [-6, 0, 0]]
    assert scored.loss_sum.item() == 12


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_masked_positions_reach_neither_the_loss_nor_the_gradient(micro, bad):
    log_probs = torch.tensor([[bad, -1, bad, -2, bad], [-4, *[bad] * 4]], requires_grad=True)
    loss = micro.score(log_probs).loss_sum
    loss.backward()
    assert loss.item() == 7
    assert log_probs.grad.tolist() == [[0, -1, 0, -1, 0], [-1, 0, 0, 0, 0]]


def test_half_precision_scores_are_summed_in_float32(micro):
    loss = micro.score(torch.full((2, 5), -60000.0, dtype=torch.float16)).loss_sum
    assert (loss.dtype, loss.item()) == (torch.float32, 180000)


def test_scores_that_were_already_shifted_are_refused(micro):
    with pytest.raises(InputError, match=r"token_log_probs: .*seq_len=5\], got \[2, 4\]"):
        micro.score(torch.zeros(2, 4))


def test_rows_are_widened_but_never_cut(micro):
    wide = micro.pad_width(micro.seq_len + 3)
    assert wide.tokens.tolist() == [[*row, PAD, PAD, PAD] for row in micro.tokens.tolist()]
    assert wide.attention_mask.sum() == micro.attention_mask.sum()
    with pytest.raises(InputError, match="cannot be padded to 1"):
        micro.pad_width(1)


def test_sizes_that_do_not_fit_are_refused():
    batch = GlobalBatch.collate([Example([1, 2], 1)], PAD)
    with pytest.raises(InputError, match="data_rank must be from 0 to 1, not 2"):
        batch.share(Layout(4, tensor=2), 2, 1)
    with pytest.raises(InputError, match="micro_batch_size must be at least 1"):
        batch.share(Layout(), 0, 0)
    with pytest.raises(InputError, match="3 rows does not divide"):
        batch.share(Layout(), 0, 3).micro_batches(2, Layout())


@pytest.mark.slow
def test_padded_micro_batches_give_the_loss_and_gradient_that_transformers_gives_unpadded():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, **sizes))
    weight = model.model.embed_tokens.weight
    items = [Example([1, 2, 3, 4, 5, 6], 2), Example([7, 8], 1), Example([9, 1, 2, 3], 3)]

    expected = 0
    for item in items:
        labels = [-100] * item.prompt_len + item.tokens[item.prompt_len :]
        mean = model(torch.tensor([item.tokens]), labels=torch.tensor([labels])).loss
        expected += mean * item.response_len

    loss = 0
    for share in shares(items, Layout(4), 2):
        for micro in share.micro_batches(2, Layout(4)):
            log_probs = model(micro.tokens).logits.log_softmax(-1)
            loss += micro.score(log_probs.gather(2, micro.targets[..., None])[..., 0]).loss_sum
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, weight) for x in (loss, expected)))
