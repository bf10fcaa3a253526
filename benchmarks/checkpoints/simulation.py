"""A large job's checkpoints, simulated in one process.

The layouts work out which shards of Llama 3.1 70B each rank has, without an engine. `SimulatedJob`
plays those ranks one after the other, from the last to the first. They run the store's own code and
pickle their real messages. Only the network is left out.
"""

import functools
import math
import multiprocessing
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO
from unittest import mock

import torch

from scale_bema.checkpoint.store import rank_file, writer
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import LazyShard, Shape, Shard, slice_shards

Shapes = dict[str, Shape]
Layout = Callable[[Shapes, int, int], list[Shard]]
"""Takes the model, a rank and the world size."""

TP_SIZE, PP_SIZE = 8, 4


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


def _share(shards: Iterable[Shard], index: int, parts: int) -> list[Shard]:
    """One of `parts` equal parts of a flat buffer that holds `shards`."""
    flat, length = [], 0
    for shard in shards:
        flat.append(replace(shard, start=length))
        length += shard.numel
    share = math.ceil(length / parts)
    return slice_shards(flat, index * share, (index + 1) * share)


def zero3(model: Shapes, rank: int, world_size: int) -> list[Shard]:
    """A share of each tensor. FSDP2 differs only in that it keeps rows whole."""
    shares = {
        shape: _share([Shard.whole("", shape)], rank, world_size) for shape in {*model.values()}
    }
    return [Shard(k, shape, s.offset, s.size) for k, shape in model.items() for s in shares[shape]]


def zero2(model: Shapes, rank: int, world_size: int) -> list[Shard]:
    """A share of one flat buffer, as under ZeRO-1 too."""
    return _share((Shard.whole(*entry) for entry in model.items()), rank, world_size)


def megatron(model: Shapes, rank: int, world_size: int) -> list[Shard]:
    """TP 8 × PP 4, with each bucket of the distributed optimizer split over the data ranks."""
    stage, rest = divmod(rank, world_size // PP_SIZE)
    (data_rank, tensor_rank), data_ranks = divmod(rest, TP_SIZE), world_size // PP_SIZE // TP_SIZE
    keys = list(model)
    per_stage = (len(keys) - 3) // PP_SIZE
    first, end = 1 + stage * per_stage, 1 + (stage + 1) * per_stage
    shards, bucket = [], []
    for key in reversed(keys[first if stage else 0 : end if stage < PP_SIZE - 1 else None]):
        shard = Shard.whole(key, model[key], owned=tensor_rank == 0)
        if len(shard.shape) == 2:
            offset, size = [0, 0], list(shard.shape)
            dim = int("o_proj" in key or "down_proj" in key)
            size[dim] //= TP_SIZE
            offset[dim] = tensor_rank * size[dim]
            shard = Shard(key, shard.shape, tuple(offset), tuple(size))
        bucket.append(shard)
        # Megatron's default bucket has 40M elements, or 1M for each data rank if that is more.
        if sum(each.numel for each in bucket) >= max(40, data_ranks) * 10**6:
            shards, bucket = shards + _share(bucket, data_rank, data_ranks), []
    return shards + _share(bucket, data_rank, data_ranks)


LAYOUTS: dict[str, Layout] = {"ZeRO-3": zero3, "ZeRO-2": zero2, "Megatron": megatron}


class SimulatedJob:
    """Stands in for `torch.distributed`. It serves collectives whose data flows to lower ranks."""

    def __init__(self, size: int) -> None:
        self.size, self._rank = size, 0
        self._sent: dict[int, list[bytes]] = defaultdict(list)
        self._inbox: dict[int, Iterator[bytes]] = {}

    @contextmanager
    def as_rank(self, rank: int) -> Iterator[None]:
        """A rank can be played again, and then gets the same messages."""
        self._rank, self._inbox = rank, {src: iter(sent) for src, sent in self._sent.items()}
        place = {
            "rank": lambda: rank,
            "world_size": lambda: self.size,
            "_object_group": lambda: None,  # there is no process group to look into
        }
        with mock.patch.multiple(ranks, dist=self, **place):
            yield

    def is_initialized(self) -> bool:
        return False

    def all_reduce(self, *_: object, **__: object) -> None:
        pass

    def broadcast_object_list(self, box: list[Any], **_: object) -> None:
        pickle.dumps(box)

    def send_object_list(self, box: list[Any], **_: object) -> None:
        self._sent[self._rank].append(pickle.dumps(box))

    def recv_object_list(self, box: list[Any], group_src: int, **_: object) -> None:
        box[:] = pickle.loads(next(self._inbox[group_src]))


@contextmanager
def sparse_files() -> Iterator[None]:
    """Let `store.write` leave holes, with the checksums of zeros, where the values would be."""
    of_zeros = functools.cache(
        lambda nbytes: rank_file.span_checksums(memoryview(bytearray(nbytes)))
    )

    def skip(file: BinaryIO, piece: LazyShard) -> list[int]:
        nbytes = piece.shard.numel * piece.dtype.itemsize
        file.seek(nbytes, os.SEEK_CUR)
        full, rest = divmod(nbytes, rank_file.SPAN_BYTES)
        return of_zeros(rank_file.SPAN_BYTES) * full + of_zeros(rest)

    def extend(descriptor: int) -> None:
        os.ftruncate(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR))

    holes = mock.patch.multiple(writer, _write_piece=skip, _fallocate=None)
    with holes, mock.patch.object(os, "fsync", extend):
        yield


def without_values(shards: list[Shard]) -> list[LazyShard]:
    return [LazyShard(shard, torch.float32, NotImplemented) for shard in shards]


def cpu_seconds(work: Callable[[], object]) -> float:
    """User and system time, of all threads."""
    started = time.process_time()
    work()
    return time.process_time() - started


def in_child(function: Callable[..., Any], *args: object) -> Any:
    """So that no measurement reuses the memory that another has freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *args).result()
