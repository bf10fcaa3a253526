"""A job's ranks, played one after the other in one process, from the last to the first.

They run the store's own code and pickle their real messages. Only the network is left out.
"""

import functools
import multiprocessing
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO
from unittest import mock

import torch

from scale_bema.checkpoint.store import rank_file, writer
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import LazyShard, Shard


class Job:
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
    of_zeros = functools.cache(lambda nbytes: rank_file.of_spans(memoryview(bytearray(nbytes))))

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
