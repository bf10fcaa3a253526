"""The sharded store: named groups of tensors, written by each rank and read in any layout.

docs/checkpoints.md describes the files. They are JSON and safetensors; nothing is pickled.
"""

import itertools
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from scale_bema.checkpoint import checksummed_json, tensor_file
from scale_bema.checkpoint.tensor_file import DTYPE_CODES, DTYPES
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

MANIFEST = "manifest.json"
VERSION = 1
SPAN_BYTES = 1 << 18
"""The bytes that one checksum covers. Few, so that a rank verifies little more than it reads."""


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int
    meta: Any
    tensors: dict[str, dict[str, Any]]
    """The shape and dtype of each whole tensor, by group and name."""
    files: dict[str, int]
    """The checksum of each rank's index, by the stem of its files."""


@dataclass(frozen=True)
class _RankIndex:
    """What one rank's safetensors file holds."""

    bytes: int
    header: Sequence[int]
    """The length and the checksum of the file's header."""
    pieces: list[list[Any]]
    """For each piece: group, name, offset, size, position in the file, and checksums."""


def write(folder: Path, kind: str, groups: Mapping[str, Iterable[LazyShard]], meta: object) -> None:
    """Write the owned pieces of each group. Every rank calls it, with the same group names.

    `folder` should come from `atomic.staged`. `meta` is rank 0's, and anything that JSON holds.
    """
    owned = {name: [p for p in pieces if p.shard.owned] for name, pieces in groups.items()}
    tensors = {
        name: {
            key: {"shape": spec.shape, "dtype": DTYPE_CODES[spec.dtype]}
            for key, spec in assembly.global_specs(pieces).items()
        }
        for name, pieces in owned.items()
    }
    stem, checksum = f"rank-{ranks.rank():05d}", None
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / stem}"):
        folder.mkdir(exist_ok=True)
        if any(owned.values()):
            index = _write_values(folder / f"{stem}.safetensors", owned)
            checksum = checksummed_json.write(folder / f"{stem}.json", vars(index))
    files = {name: crc for name, crc in ranks.gather_object((stem, checksum)) if crc is not None}
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MANIFEST}"):
        if ranks.rank() == 0:
            manifest = _Manifest(kind, VERSION, meta, tensors, files)
            checksummed_json.write(folder / MANIFEST, vars(manifest))


def _write_values(path: Path, groups: Mapping[str, Sequence[LazyShard]]) -> _RankIndex:
    named = {
        f"{group}/{piece.shard.key}@{','.join(map(str, piece.shard.offset))}": (group, piece)
        for group, pieces in groups.items()
        for piece in pieces
    }
    head = tensor_file.header({n: TensorSpec(p.shard.size, p.dtype) for n, (_, p) in named.items()})
    entries = []
    with path.open("wb") as file:
        file.write(head)
        for group, piece in named.values():
            shard, position = piece.shard, file.tell()
            checksums = _write_piece(file, piece)
            entries.append([group, shard.key, shard.offset, shard.size, position, checksums])
        file.flush()
        os.fsync(file.fileno())
        return _RankIndex(file.tell(), (len(head), zlib.crc32(head)), entries)


def _write_piece(file: BinaryIO, piece: LazyShard) -> list[int]:
    """Append a piece's values, and return the CRC-32 of each span of them."""
    checksums: dict[int, int] = defaultdict(int)
    written = 0
    for block in tensor_file.blocks(piece.shard, piece.dtype):
        common = piece.shard.overlap(block)
        assert common is not None
        data = tensor_file.raw(piece.read(common[0]).to(piece.dtype))
        file.write(data)
        while data:  # a span may have begun in the previous block
            span, filled = divmod(written, SPAN_BYTES)
            part, data = data[: SPAN_BYTES - filled], data[SPAN_BYTES - filled :]
            checksums[span] = zlib.crc32(part, checksums[span])
            written += len(part)
    return list(checksums.values())


@dataclass(frozen=True)
class _StoredPiece:
    shard: Shard
    dtype: torch.dtype
    path: Path
    position: int
    unverified: dict[int, int]
    """The checksums of the spans that have not been checked yet, by their number."""

    def verify(self, region: Region) -> None:
        """Check the spans from the first element of `region` to its last."""
        first = last = 0
        for part, length in zip(region, self.shard.size, strict=True):
            first, last = first * length + part.start, last * length + part.stop - 1
        width, total = self.dtype.itemsize, self.shard.numel * self.dtype.itemsize
        with self.path.open("rb") as file:
            for span in range(first * width // SPAN_BYTES, last * width // SPAN_BYTES + 1):
                if span in self.unverified:
                    file.seek(self.position + span * SPAN_BYTES)
                    data = file.read(min(SPAN_BYTES, total - span * SPAN_BYTES))
                    what = f"the values of {self.shard.key}"
                    _check(data, self.unverified[span], self.path, what)
                    del self.unverified[span]

    def read(self, region: Region) -> torch.Tensor:
        spec = TensorSpec(self.shard.size, self.dtype)
        return tensor_file.read(self.path, self.position, spec, region)


def _check(data: bytes, expected: int, path: Path, what: str) -> None:
    if zlib.crc32(data) != expected:
        raise CheckpointError(f"{path} is damaged: the checksum of {what} does not match.")


def _sizes(numbers: Sequence[Any], key: str) -> tuple[int, ...]:
    """A shape or an offset. A checksum shows that it is as written, not that it is possible."""
    whole = len(numbers) <= 64 and all(type(n) is int and n >= 0 for n in numbers)
    if not whole or math.prod(n or 1 for n in numbers) >= 2**48:
        raise ValueError(f"{key:.200} has the impossible size {numbers!r:.80}")
    return tuple(numbers)


def _check_place(piece: _StoredPiece, file_bytes: int) -> None:
    shard, length = piece.shard, piece.shard.numel * piece.dtype.itemsize
    dims = itertools.zip_longest(shard.offset, shard.size, shard.shape)
    if any(None in (start, n, end) or start + n > end for start, n, end in dims):
        raise ValueError(f"a piece of {shard.key} lies outside its tensor")
    in_file = type(piece.position) is int and 0 <= piece.position <= file_bytes - length
    if not in_file or len(piece.unverified) != -(-length // SPAN_BYTES):
        raise ValueError(f"a piece of {shard.key} does not fit its file")


class Store:
    """A written store, opened by one rank. No method makes a collective call."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        content, _ = checksummed_json.read(folder / MANIFEST)
        with self._well_formed():
            if content["format"] != kind:
                raise CheckpointError(f"{folder} holds a {content['format']}, not a {kind}.")
            if content["version"] != VERSION:
                raise CheckpointError(
                    f"{folder} has format version {content['version']}, and this release reads "
                    f"version {VERSION}. Upgrade scale_bema."
                )
            manifest = _Manifest(**content)
            self.meta = manifest.meta
            self.tensors = {
                group: {
                    k: TensorSpec(_sizes(t["shape"], k), DTYPES[t["dtype"]])
                    for k, t in tensors.items()
                }
                for group, tensors in manifest.tensors.items()
            }
            # Indexes are read only until the wanted elements are found: first this rank's own,
            # then the first, which has what all ranks replicate, then the nearest.
            files = list(manifest.files.items())
            own = ranks.rank() * len(files) // ranks.world_size()
            order = sorted(range(len(files)), key=lambda n: (n != own, n != 0, abs(n - own)))
            self._unread = [files[number] for number in order]
        self._found: dict[tuple[str, str], list[_StoredPiece]] = defaultdict(list)

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        """The stored pieces that hold the elements of `shard`, after checking their checksums."""
        spec = self.tensors[group].get(shard.key)
        if spec is None:
            raise CheckpointError(f"{self.folder} is from another model: it has no {shard.key}.")
        first_dim = 1 if shard.padded else 0  # the number of padding rows depends on the layout
        if spec.shape[first_dim:] != shard.shape[first_dim:]:
            raise CheckpointError(
                f"{self.folder} is from another model: {shard.key} has shape {spec.shape} there "
                f"and {shard.shape} here."
            )
        missing = shard.overlap_numel(Shard.whole(shard.key, spec.shape))
        found, seen, pieces = self._found[group, shard.key], 0, []
        while missing > 0:
            if seen == len(found):
                self._read_index(wanted=shard.key)
                continue
            stored, seen = found[seen], seen + 1
            if common := shard.overlap(stored.shard):
                stored.verify(common[1])
                pieces.append(LazyShard(stored.shard, stored.dtype, stored.read))
                missing -= shard.overlap_numel(stored.shard)
        return pieces

    def whole(self, group: str, key: str) -> LazyShard:
        """A whole tensor, of which only the parts asked for are ever in memory."""
        shape, dtype = self.tensors[group][key]
        pieces = self.pieces(group, Shard.whole(key, shape))

        def read(region: Region) -> torch.Tensor:
            size = tuple(part.stop - part.start for part in region)
            values = torch.empty(size, dtype=dtype, device="cpu")
            box = Shard(key, shape, tuple(part.start for part in region), size)
            assembly.fill(box, values, pieces)
            return values

        return LazyShard(Shard.whole(key, shape), dtype, read)

    def _read_index(self, wanted: str) -> None:
        if not self._unread:
            raise CheckpointError(f"{self.folder} is incomplete: no file has all of {wanted}.")
        stem, checksum = self._unread.pop(0)
        with self._well_formed():
            path = self.folder / f"{Path(stem).name}.safetensors"
            content, found_checksum = checksummed_json.read(path.with_suffix(".json"))
            if found_checksum != checksum:
                raise CheckpointError(f"{path.with_suffix('.json')} belongs to another checkpoint.")
            index = _RankIndex(**content)
            if not path.is_file():
                raise CheckpointError(f"{path} is missing.")
            if (size := path.stat().st_size) != index.bytes:
                raise CheckpointError(
                    f"{path} is {'truncated' if size < index.bytes else 'damaged'}: it has "
                    f"{size} bytes and was written with {index.bytes}."
                )
            with path.open("rb") as file:
                _check(file.read(min(index.header[0], size)), index.header[1], path, "its header")
            for group, key, offset, box, position, checksums in index.pieces:
                shape, dtype = self.tensors[group][key]
                shard = Shard(key, shape, _sizes(offset, key), _sizes(box, key))
                stored = _StoredPiece(shard, dtype, path, position, dict(enumerate(checksums)))
                _check_place(stored, size)
                self._found[group, key].append(stored)

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{self.folder} is not a valid store: {error!r}.") from error
