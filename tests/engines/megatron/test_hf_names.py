"""Renaming stacked experts, of which a rank may hold any box."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MixtralConfig

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import HuggingFaceNames
from scale_bema.sharding.shard import LazyShard, Shard

EXPERTS, INNER, HIDDEN = 3, 5, 8


def slices(length):
    ends = st.sets(st.integers(0, length), min_size=2, max_size=2)
    return ends.map(lambda pair: slice(*sorted(pair)))


@given(st.tuples(slices(EXPERTS), slices(2 * INNER), slices(HIDDEN)))
def test_any_box_of_stacked_experts_keeps_its_values(box):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_local_experts": EXPERTS}
    config = MixtralConfig(num_hidden_layers=1, num_attention_heads=8, **sizes)
    matrices = {name: torch.randn(EXPERTS, INNER, HIDDEN) for name in ("w1", "w3")}
    fused = torch.cat([*matrices.values()], dim=1)
    local, corner = fused[box].contiguous(), tuple(part.start for part in box)
    key = "decoder.layers.0.mlp.experts.experts.linear_fc1.weight"
    piece = LazyShard.of(Shard(key, tuple(fused.shape), corner, tuple(local.shape)), local)

    parts = HuggingFaceNames(Architecture.of(config)).lazy([piece])
    assert sum(part.shard.numel for part in parts) == local.numel()
    for part in parts:
        shard, (*_, expert, name, _) = part.shard, part.shard.key.split(".")
        (top, left), (rows, columns) = shard.offset, shard.size
        expected = matrices[name][int(expert), top : top + rows, left : left + columns]
        assert torch.equal(shard.view(local), expected)
        last_rows = slice(rows // 2, rows), slice(0, columns)
        assert torch.equal(part.read(last_rows), expected[last_rows])
