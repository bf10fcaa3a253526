"""Writing a store: each rank its own pieces, and rank 0 the manifest."""

import ctypes
import functools
import operator
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from scale_bema.checkpoint import integrity, tensor_file
from scale_bema.checkpoint.store.index import MANIFEST, VERSION, RankedLayout, encode_checksums
from scale_bema.checkpoint.store.rank_file import SPAN_BYTES, span_checksums, stem_of
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, TensorSpec

Pieces = Sequence[tuple[str, LazyShard]]
"""Each with its group."""
Layouts = dict[tuple[str, str, TensorSpec], bytes]
"""By group, name and spec: the rank, offset and size of each piece of a tensor, as int64."""

_fallocate, _KEEP_SIZE = getattr(ctypes.CDLL(None), "fallocate", None), 1


def write(folder: Path, kind: str, groups: Mapping[str, Iterable[LazyShard]], meta: object) -> None:
    """Write the owned pieces of each group. Every rank calls it, with the same group names.

    `folder` should come from `atomic.staged`. `meta` is rank 0's, and anything that JSON holds.
    """
    owned = [(name, p) for name, pieces in groups.items() for p in pieces if p.shard.owned]
    # Rank 0 checks that the pieces make up whole tensors before any rank writes a byte.
    layouts = _gather_layouts(owned)
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MANIFEST}"):
        contents = _contents(groups, layouts)
    stem, written = stem_of(ranks.rank()), {}
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / stem}"):
        folder.mkdir(exist_ok=True)
        if pieces := [(group, piece) for group, piece in owned if piece.shard.numel]:
            pieces.sort(key=lambda pair: (pair[0], pair[1].shard.key))
            index = _write_values(folder / f"{stem}.safetensors", pieces)
            written[stem] = integrity.write_json(folder / f"{stem}.json", index)
    # The manifest comes last and has each index's checksum, so files of two saves cannot mix.
    files = ranks.reduce_dict(written)
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MANIFEST}"):
        if ranks.rank() == 0:
            manifest = {"format": kind, "version": VERSION, "meta": meta, "files": files}
            integrity.write_json(folder / MANIFEST, manifest | contents)


def _gather_layouts(owned: Pieces) -> Layouts:
    """All ranks' layouts on rank 0. A collective.

    Equal layouts stay one object throughout, which pickle sends once. So the work grows with the
    distinct layouts, which are few, and not with ranks × tensors.
    """
    rank = ranks.rank()
    rows: dict[tuple[str, str, TensorSpec], array] = defaultdict(lambda: array("q"))
    for group, (shard, dtype, _) in owned:
        row = (rank, *shard.offset, *shard.size) if shard.numel else ()
        rows[group, shard.key, TensorSpec(shard.shape, dtype)].extend(row)
    distinct: dict[bytes, bytes] = {}
    mine = {}
    for name, numbers in rows.items():
        data = numbers.tobytes()
        mine[name] = distinct.setdefault(data, data)
    return ranks.reduce_dict(mine, functools.cache(operator.add))


def _contents(groups: Iterable[str], layouts: Layouts) -> dict[str, Any]:
    """The manifest's `tensors` and `layouts`. Raises unless the pieces make up whole tensors."""
    tensors: dict[str, dict[str, int]] = {group: {} for group in groups}
    counts: dict[str, dict[tuple[str, TensorSpec], int]] = defaultdict(dict)
    distinct: dict[tuple[TensorSpec, bytes], tuple[int, int]] = {}
    entries: list[dict[str, Any]] = []
    for (group, key, spec), data in layouts.items():
        if (spec, data) not in distinct:
            pieces, code = array("q", data), tensor_file.DTYPE_CODES[spec.dtype]
            nbytes = int(RankedLayout(spec, pieces).piece_bytes.sum())
            distinct[spec, data] = len(entries), nbytes // spec.dtype.itemsize
            entries.append({"shape": spec.shape, "dtype": code, "pieces": pieces.tolist()})
        tensors[group][key], counts[group][key, spec] = distinct[spec, data]
    for each in counts.values():
        assembly.complete_specs(each)
    return {"tensors": tensors, "layouts": entries}


def _write_values(path: Path, pieces: Pieces) -> dict[str, Any]:
    """Write this rank's pieces as one safetensors file, and return its index."""
    specs = {
        f"{group}/{shard.key}@{','.join(map(str, shard.offset))}": TensorSpec(shard.size, dtype)
        for group, (shard, dtype, _) in pieces
    }
    head, checksums = tensor_file.header(specs), []
    with path.open("wb") as file:
        _reserve(file, len(head) + sum(spec.nbytes for spec in specs.values()))
        file.write(head)
        for _, piece in pieces:
            checksums += _write_piece(file, piece)
        file.flush()
        os.fsync(file.fileno())
        return {
            "bytes": file.tell(),
            "header": (len(head), zlib.crc32(head)),
            "checksums": encode_checksums(checksums),
        }


def _reserve(file: BinaryIO, nbytes: int) -> None:
    """Allocate the file's blocks first, which saves ext4 CPU time. Failure is harmless.

    Where the file system cannot do this, `os.posix_fallocate` would write to every block instead.
    """
    if _fallocate:
        _fallocate(file.fileno(), _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def _write_piece(file: BinaryIO, piece: LazyShard) -> list[int]:
    """Append a piece's values, and return the CRC-32 of each span of them."""
    checksums: list[int] = []
    written = 0
    for block in tensor_file.blocks(piece.shard, piece.dtype):
        common = piece.shard.overlap(block)
        assert common is not None
        data = tensor_file.as_bytes(piece.read(common[0]).to(piece.dtype))
        if rest := -written % SPAN_BYTES:  # of a span that began in the previous block
            checksums[-1] = zlib.crc32(data[:rest], checksums[-1])
        checksums += span_checksums(data[rest:])
        written += file.write(data)
    return checksums
