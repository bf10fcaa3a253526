"""The sharded store: named groups of tensors, written by each rank and read in any layout.

docs/checkpoints.md describes the files. They are JSON and safetensors; nothing is pickled.
"""

import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging.shard import Piece, Region, Shard
from scale_bema.checkpoint import assembly, sealed, tensor_file
from scale_bema.checkpoint.tensor_file import BLOCK_BYTES, DTYPE_CODES, DTYPES, Spec
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks

MANIFEST = "manifest.json"
VERSION = 1


def write(folder: Path, kind: str, groups: Mapping[str, Iterable[Piece]], meta: object) -> None:
    """Write the owned pieces of each group. Every rank calls it, with the same group names.

    `folder` should come from `atomic.staged`. `meta` is rank 0's, and anything that JSON holds.
    """
    owned = {name: [p for p in pieces if p.shard.owned] for name, pieces in groups.items()}
    tensors = {
        name: {
            key: {"shape": spec.shape, "dtype": DTYPE_CODES[spec.dtype]}
            for key, spec in assembly.catalogue(pieces).items()
        }
        for name, pieces in owned.items()
    }
    stem, seal = f"rank-{ranks.rank():05d}", None
    with ranks.together(CheckpointError, f"Writing {folder / stem}"):
        folder.mkdir(exist_ok=True)
        if any(owned.values()):
            index = _write_values(folder / f"{stem}.safetensors", owned)
            seal = sealed.write(folder / f"{stem}.json", index)
    files = {name: seal for name, seal in ranks.to_first((stem, seal)) if seal is not None}
    with ranks.together(CheckpointError, f"Writing {folder / MANIFEST}"):
        if ranks.rank() == 0:
            content = {"meta": meta, "tensors": tensors, "files": files}
            sealed.write(folder / MANIFEST, {"format": kind, "version": VERSION, **content})


def _write_values(path: Path, groups: Mapping[str, Sequence[Piece]]) -> dict[str, Any]:
    named = {
        f"{group}/{piece.shard.key}@{','.join(map(str, piece.shard.offset))}": (group, piece)
        for group, pieces in groups.items()
        for piece in pieces
    }
    head = tensor_file.header({n: Spec(p.shard.size, p.dtype) for n, (_, p) in named.items()})
    entries = []
    with path.open("wb") as file:
        file.write(head)
        for group, (shard, dtype, read) in named.values():
            position, crc = file.tell(), 0
            for block in tensor_file.blocks(shard, dtype):
                common = shard.overlap(block)
                assert common is not None
                data = tensor_file.raw(read(common[0]).to(dtype))
                file.write(data)
                crc = zlib.crc32(data, crc)
            entries.append([group, shard.key, shard.offset, shard.size, position, crc])
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "header": [len(head), zlib.crc32(head)], "pieces": entries}


@dataclass(frozen=True)
class _Stored:
    """One piece in a file."""

    shard: Shard
    dtype: torch.dtype
    path: Path
    position: int
    crc: int

    def verify(self) -> None:
        length = self.shard.numel * self.dtype.itemsize
        _verify(self.path, self.position, length, self.crc, f"the values of {self.shard.key}")

    def read(self, region: Region) -> torch.Tensor:
        size, skipped = self.shard.size, 0
        if region:  # rows are contiguous on disk, so only those asked for are read
            skipped = region[0].start * math.prod(size[1:]) * self.dtype.itemsize
            size, region = (region[0].stop - region[0].start, *size[1:]), (slice(None), *region[1:])
        values = torch.empty(size, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.position + skipped)
            if file.readinto(tensor_file.raw(values)) != values.nbytes:
                raise CheckpointError(f"{self.path} was cut short while it was being read.")
        return values[region]


def _verify(path: Path, position: int, length: int, expected: int, what: str) -> None:
    crc = 0
    with path.open("rb") as file:
        file.seek(position)
        for done in range(0, length, BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(BLOCK_BYTES, length - done)), crc)
    if crc != expected:
        raise CheckpointError(f"{path} is damaged: the checksum of {what} does not match.")


class Store:
    """A written store, opened by one rank. No method makes a collective call."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        manifest, _ = sealed.read(folder / MANIFEST)
        with self._well_formed():
            if manifest["format"] != kind:
                raise CheckpointError(f"{folder} holds a {manifest['format']}, not a {kind}.")
            if manifest["version"] != VERSION:
                raise CheckpointError(
                    f"{folder} has format version {manifest['version']}, and this release reads "
                    f"version {VERSION}. Upgrade scale_bema."
                )
            self.meta: Any = manifest["meta"]
            self.tensors = {
                group: {k: Spec(tuple(t["shape"]), DTYPES[t["dtype"]]) for k, t in tensors.items()}
                for group, tensors in manifest["tensors"].items()
            }
            # Indexes are read only until the wanted elements are found. Starting at this rank's
            # own place means one index each when the layout has not changed.
            files = list(manifest["files"].items())
            own = ranks.rank() * len(files) // ranks.world_size()
            self._unread = files[own:] + files[:own]
        self._found: dict[tuple[str, str], list[_Stored]] = defaultdict(list)
        self._verified: set[_Stored] = set()

    def pieces(self, group: str, shard: Shard) -> list[Piece]:
        """The stored pieces that hold the elements of `shard`, after checking their checksums."""
        spec = self.tensors[group].get(shard.key)
        if spec is None:
            raise CheckpointError(f"{self.folder} is from another model: it has no {shard.key}.")
        fixed = 1 if shard.padded else 0
        if spec.shape[fixed:] != shard.shape[fixed:]:
            raise CheckpointError(
                f"{self.folder} is from another model: {shard.key} has shape {spec.shape} there "
                f"and {shard.shape} here."
            )
        missing = _common_elements(shard, Shard.whole(shard.key, spec.shape))
        found, seen, pieces = self._found[group, shard.key], 0, []
        while missing > 0:
            if seen == len(found):
                self._read_index(wanted=shard.key)
                continue
            stored, seen = found[seen], seen + 1
            if common := _common_elements(shard, stored.shard):
                if stored not in self._verified:
                    stored.verify()
                    self._verified.add(stored)
                pieces.append(Piece(stored.shard, stored.dtype, stored.read))
                missing -= common
        return pieces

    def whole(self, group: str, key: str) -> Piece:
        """A whole tensor, of which only the parts asked for are ever in memory."""
        shape, dtype = self.tensors[group][key]
        pieces = self.pieces(group, Shard.whole(key, shape))

        def read(region: Region) -> torch.Tensor:
            size = tuple(part.stop - part.start for part in region)
            values = torch.empty(size, dtype=dtype, device="cpu")
            box = Shard(key, shape, tuple(part.start for part in region), size)
            assembly.fill(box, values, pieces)
            return values

        return Piece(Shard.whole(key, shape), dtype, read)

    def _read_index(self, wanted: str) -> None:
        if not self._unread:
            raise CheckpointError(f"{self.folder} is incomplete: no file has all of {wanted}.")
        stem, seal = self._unread.pop(0)
        with self._well_formed():
            path = self.folder / f"{Path(stem).name}.safetensors"
            index, found_seal = sealed.read(path.with_suffix(".json"))
            if found_seal != seal:
                raise CheckpointError(f"{path.with_suffix('.json')} belongs to another checkpoint.")
            if not path.is_file():
                raise CheckpointError(f"{path} is missing.")
            if (size := path.stat().st_size) != index["bytes"]:
                raise CheckpointError(
                    f"{path} is {'truncated' if size < index['bytes'] else 'damaged'}: it has "
                    f"{size} bytes and was written with {index['bytes']}."
                )
            _verify(path, 0, index["header"][0], index["header"][1], "its header")
            for group, key, offset, box, position, crc in index["pieces"]:
                shape, dtype = self.tensors[group][key]
                shard = Shard(key, shape, tuple(offset), tuple(box))
                self._found[group, key].append(_Stored(shard, dtype, path, position, crc))

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{self.folder} is not a valid store: {error!r}.") from error


def _common_elements(a: Shard, b: Shard) -> int:
    common = a.overlap(b)
    return math.prod(part.stop - part.start for part in common[0]) if common else 0
