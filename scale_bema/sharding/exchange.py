"""Ranks fetch boxes of whole tensors straight from the ranks that own the elements."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, Shard

Part = tuple[LazyShard, Region, Region]
"""A piece, and what it shares with a requested box: as an index into the box, and into itself."""

# A rank's status. All ranks act on the largest.
_IDLE, _BUSY, _MORE_TO_SEND, _FAILED = range(4)


class _OtherRankFailed(BaseException):
    """Not an `Exception`, so that a library that calls `read` cannot swallow it."""


class Exchange:
    """Serves this rank's owned pieces, so that an element that is read is sent once at most.

    It works in rounds. In each, every reader asks for a box of its own, and all are served at once.
    A rank sends about `max_send_bytes` at a time, however many readers want its pieces.
    """

    def __init__(self, pieces: Iterable[LazyShard], max_send_bytes: int) -> None:
        """A collective."""
        self._mine, self.specs = assembly.owned_pieces(pieces)
        self._keys = list(self.specs)
        self._numbers = {key: number for number, key in enumerate(self._keys, start=1)}
        self._width = 1 + 2 * max((len(spec.shape) for spec in self.specs.values()), default=0)
        """The length of a row that describes a box: a number, its corner and its size."""
        self._max_send_bytes = max_send_bytes
        self._group, self._device = ranks.group(), ranks.collective_device()
        self._rank, self._world_size = ranks.rank(), ranks.world_size()
        self._readers: Sequence[int] = ()

    @contextmanager
    def serving(self, readers: Iterable[int]) -> Iterator[None]:
        """Let `readers` call `read` in the block, and then serve until all of them are done.

        All ranks enter it, inside `ranks.raise_on_all_ranks`: if one fails, the others leave the
        block quietly. Ranks go separate ways in the block, so there each is a group of its own.
        """
        self._readers = sorted(readers)
        with suppress(_OtherRankFailed), ranks.use_process_group(ranks.SELF):
            try:
                yield
                while self._round(None, torch.empty(0, device=self._device)):
                    pass
            except Exception:
                self._agree(_FAILED)
                raise

    def read(self, key: str, region: Region) -> torch.Tensor:
        """A box of the whole tensor `key`, on the device of collectives."""
        spec = self.specs[key]
        box = Shard.whole(key, spec.shape).part(region)
        values = torch.empty(box.size, dtype=spec.dtype, device=self._device)
        assembly.fill(box, values, self._mine.get(key, ()))
        self._round(box, values)
        return values

    def _round(self, box: Shard | None, values: torch.Tensor) -> bool:
        """Receive the rest of `box` into `values`, and send. Returns whether any rank asked."""
        if self._world_size == 1:
            return False
        status, requests = self._agree(_BUSY if box else _IDLE, box)
        if status == _IDLE:
            return False
        queues = {r: self._parts(row) for r, row in requests.items() if r != self._rank}
        inbox = values.new_empty(values.numel())
        status = _MORE_TO_SEND
        while status == _MORE_TO_SEND:
            status = self._transfer(queues, inbox, values)
        return True

    def _agree(self, status: int, box: Shard | None = None) -> tuple[int, dict[int, list[int]]]:
        """The largest status, and each reader's request.

        This is the next collective after any work that can fail, so a rank that has failed always
        meets the others here.
        """
        if self._world_size == 1:
            return status, {}
        # Row 0 has the status, and each reader fills its own row, so a maximum merges them.
        table = torch.zeros(1 + len(self._readers), self._width, dtype=torch.int64, device="cpu")
        table[0, 0] = status
        if box:
            row = self._row(self._numbers[box.key], box.offset, box.size)
            table[1 + self._readers.index(self._rank)] = table.new_tensor(row)
        table = table.to(self._device)
        dist.all_reduce(table, dist.ReduceOp.MAX, self._group)
        (largest, *_), *rows = table.tolist()
        if largest == _FAILED and status != _FAILED:
            raise _OtherRankFailed
        return largest, {r: row for r, row in zip(self._readers, rows, strict=True) if row[0]}

    def _parts(self, request: list[int]) -> deque[Part]:
        key = self._keys[request[0] - 1]
        shape = self.specs[key].shape
        box = Shard.whole(key, shape).part(_region(request, len(shape)))
        overlaps = ((piece, box.overlap(piece.shard)) for piece in self._mine.get(key, ()))
        return deque((piece, *common) for piece, common in overlaps if common)

    def _transfer(
        self, queues: Mapping[int, deque[Part]], inbox: torch.Tensor, values: torch.Tensor
    ) -> int:
        """Send each reader one part at most, and receive likewise. Returns the ranks' status."""
        rows, outbox = self._pack(queues)
        is_reader = self._rank in self._readers
        sent = torch.tensor(list(rows.values()), dtype=torch.int64, device=self._device)
        received = sent.new_empty(self._world_size * is_reader, self._width)
        status, _ = self._agree(_MORE_TO_SEND if any(queues.values()) else _BUSY)

        # First each reader learns the size and place of what every rank sends it, then the bytes.
        everyone = range(self._world_size)
        splits = [int(is_reader)] * self._world_size, [int(rank in rows) for rank in everyone]
        dist.all_to_all_single(received, sent, *splits, group=self._group)
        arriving = received.tolist()
        sizes_in = [row[0] for row in arriving] or [0] * self._world_size
        sizes_out = [rows[rank][0] if rank in rows else 0 for rank in everyone]
        data = inbox.view(torch.uint8)[: sum(sizes_in)]
        dist.all_to_all_single(data, outbox, sizes_in, sizes_out, group=self._group)

        for row, part in zip(arriving, data.split(sizes_in), strict=False):
            if row[0]:
                place = values[_region(row, values.ndim)]
                place.copy_(part.view(values.dtype).view(place.shape))
        return status

    def _pack(self, queues: Mapping[int, deque[Part]]) -> tuple[dict[int, list[int]], torch.Tensor]:
        """For each reader, the bytes, corner and size of its next part; and all those bytes."""
        rows = {reader: [0] * self._width for reader in self._readers}
        parts = []
        lengths: list[int] = []
        for reader, queue in queues.items():
            if queue and sum(lengths) < self._max_send_bytes:
                piece, in_box, in_piece = queue.popleft()
                size = [axis.stop - axis.start for axis in in_box]
                parts.append((piece, in_piece))
                lengths.append(math.prod(size) * piece.dtype.itemsize)
                rows[reader] = self._row(lengths[-1], [axis.start for axis in in_box], size)
        outbox = torch.empty(sum(lengths), dtype=torch.uint8, device=self._device)
        for (piece, region), place in zip(parts, outbox.split(lengths or [0]), strict=False):
            # Copied as bytes, since after a part of another dtype `place` may not be aligned.
            values = piece.read(region).to(piece.dtype).contiguous()
            place.copy_(values.as_strided((values.numel(),), (1,)).view(torch.uint8))
        return rows, outbox

    def _row(self, number: int, corner: Sequence[int], size: Sequence[int]) -> list[int]:
        return [number, *corner, *size] + [0] * (self._width - 1 - 2 * len(size))


def _region(row: Sequence[int], ndim: int) -> Region:
    return tuple(slice(row[1 + d], row[1 + d] + row[1 + ndim + d]) for d in range(ndim))
