"""Context-parallel attention without Transformer Engine."""

from types import SimpleNamespace

import pytest
import torch

from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow


def _compare(heads, kv_heads, lengths):
    from megatron.core import parallel_state

    from scale_bema.train.backends.megatron import model

    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    parallel_state.initialize_model_parallel(context_parallel_size=ranks)
    torch.manual_seed(0)
    whole = [
        torch.randn(sum(lengths), n, 8, requires_grad=True) for n in (heads, kv_heads, kv_heads)
    ]
    query, key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in whole)
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    scores = torch.einsum("qhd,khd->hqk", query, key) / 8**0.5
    weights = scores.masked_fill(~(example == example[:, None]).tril(), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value).flatten(1)
    expected.square().sum().backward()

    chunks = [some.chunk(2 * ranks) for some in torch.arange(sum(lengths)).split(lengths)]
    mine = torch.cat([some[index] for some in chunks for index in (rank, -1 - rank)])
    local = [part.detach()[mine].requires_grad_() for part in whole]
    attention = model.CausalAttention(
        SimpleNamespace(context_parallel_size=ranks, attention_dropout=0)
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        output = attention(*local, packed_seq_params=SimpleNamespace(lengths=lengths))[:, 0]
        output.square().sum().backward()
    torch.testing.assert_close(output, expected[mine])
    for part, reference in zip(local, whole, strict=True):
        torch.testing.assert_close(part.grad, reference.grad[mine], rtol=1e-4, atol=1e-4)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    return max(torch.Size(shape).numel() for shape in shapes)


@pytest.mark.parametrize(("ranks", "heads", "kv_heads"), [(2, 4, 2), (2, 3, 1), (3, 2, 2)])
def test_it_equals_attention_over_whole_examples_and_builds_no_mask(ranks, heads, kv_heads):
    largest = launch(ranks, _compare, heads, kv_heads, [12, 600, 24])
    assert max(largest) < 600 * 600 // ranks // 4
