import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from scale_bema.sharding.shard import Shard, slice_shards

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def box_of(whole, shard):
    return whole[tuple(slice(a, a + n) for a, n in zip(shard.offset, shard.size, strict=True))]


@given(shapes, st.integers(-3, 200), st.integers(0, 200), st.integers(0, 4))
def test_a_flat_range_is_a_few_boxes_with_the_same_elements(shape, begin, length, at):
    whole = torch.arange(math.prod(shape)).view(shape)
    shards = slice_shards([Shard.whole("w", shape)], begin, begin + length, at=at)
    local = torch.tensor([-1] * at + list(range(begin, begin + length)), dtype=torch.long)
    assert len(shards) <= max(1, 2 * len(shape) - 1)
    for shard in shards:
        assert torch.equal(shard.view(local), box_of(whole, shard))
    found = [index for shard in shards for index in box_of(whole, shard).flatten().tolist()]
    assert found == [index for index in range(whole.numel()) if begin <= index < begin + length]


@given(shapes, st.integers(0, 50), st.integers(0, 50))
def test_an_overlap_is_exactly_the_common_elements(shape, first, second):
    whole, shard = torch.arange(math.prod(shape)).view(shape), Shard.whole("w", shape)
    for a in slice_shards([shard], first, first + 30):
        for b in slice_shards([shard], second, second + 30):
            common = set(box_of(whole, a).flatten().tolist())
            common &= set(box_of(whole, b).flatten().tolist())
            regions = a.overlap(b)
            assert (regions is None) == (not common)
            for box, region in zip((a, b), regions or (), strict=False):
                assert set(box_of(whole, box)[region].flatten().tolist()) == common
