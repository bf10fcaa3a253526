"""The shards that each rank of a large job has of Llama 3.1 70B, worked out without an engine."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from scale_bema.sharding.shard import Shape, Shard, slice_shards

Shapes = dict[str, Shape]
Layout = Callable[[Shapes, int, int], list[Shard]]
"""Takes the model, a rank and the world size."""

TENSOR, PIPELINE = 8, 4


def llama_70b(layers: int = 80) -> Shapes:
    hidden, columns, kv, vocabulary = 8192, 28672, 1024, 128256
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (columns, hidden),
        "mlp.up_proj": (columns, hidden),
        "mlp.down_proj": (hidden, columns),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        **{f"model.layers.{n}.{k}.weight": s for n in range(layers) for k, s in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }


def _share(shards: Iterable[Shard], rank: int, ranks: int) -> list[Shard]:
    """One of `ranks` equal parts of a flat buffer that holds `shards`."""
    flat, length = [], 0
    for shard in shards:
        flat.append(replace(shard, start=length))
        length += shard.numel
    share = math.ceil(length / ranks)
    return slice_shards(flat, rank * share, (rank + 1) * share)


def zero3(model: Shapes, rank: int, ranks: int) -> list[Shard]:
    """A share of each tensor. FSDP2 differs only in that it keeps rows whole."""
    shares = {shape: _share([Shard.whole("", shape)], rank, ranks) for shape in {*model.values()}}
    return [Shard(k, shape, s.offset, s.size) for k, shape in model.items() for s in shares[shape]]


def zero2(model: Shapes, rank: int, ranks: int) -> list[Shard]:
    """A share of one flat buffer, as under ZeRO-1 too."""
    return _share((Shard.whole(*entry) for entry in model.items()), rank, ranks)


def megatron(model: Shapes, rank: int, ranks: int) -> list[Shard]:
    """TP 8 × PP 4, with each bucket of the distributed optimizer split over the data ranks."""
    stage, rest = divmod(rank, ranks // PIPELINE)
    (data_rank, tensor_rank), data_ranks = divmod(rest, TENSOR), ranks // PIPELINE // TENSOR
    keys = list(model)
    per_stage = (len(keys) - 3) // PIPELINE
    first, end = 1 + stage * per_stage, 1 + (stage + 1) * per_stage
    shards, bucket = [], []
    for key in reversed(keys[first if stage else 0 : end if stage < PIPELINE - 1 else None]):
        shard = Shard.whole(key, model[key], owned=tensor_rank == 0)
        if len(shard.shape) == 2:
            offset, size = [0, 0], list(shard.shape)
            dim = int("o_proj" in key or "down_proj" in key)
            size[dim] //= TENSOR
            offset[dim] = tensor_rank * size[dim]
            shard = Shard(key, shard.shape, tuple(offset), tuple(size))
        bucket.append(shard)
        if sum(each.numel for each in bucket) >= max(40, data_ranks) * 10**6:
            shards, bucket = shards + _share(bucket, data_rank, data_ranks), []
    return shards + _share(bucket, data_rank, data_ranks)


LAYOUTS: dict[str, Layout] = {"ZeRO-3": zero3, "ZeRO-2": zero2, "Megatron": megatron}
