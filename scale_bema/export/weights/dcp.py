"""Reading any part of a tensor in a `torch.distributed.checkpoint` (DCP) folder, of any layout."""

import pickle
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, LoadPlan, Metadata
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from scale_bema.errors import CheckpointError
from scale_bema.export.tensors import Tensors
from scale_bema.export.weights import torch_file
from scale_bema.export.weights.base import Read, opened_on_demand, reading
from scale_bema.sharding.shard import Region, Shape, Shard, TensorSpec

METADATA = ".metadata"
_COPY_FILE = "__0_0.distcp"


class _PortableUnpickler(pickle.Unpickler):
    """The metadata holds a Path, which Python 3.13 pickles under a module that older ones lack."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module.replace("pathlib._local", "pathlib"), name)


class DcpFolder:
    """A complete DCP folder. Its metadata is large, so its tensors keep no reference to it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        if any(folder.glob("mp_rank_*")):
            raise CheckpointError(
                f"{folder} is in Megatron's old format, and only `torch_dist` is read. Megatron's "
                f"--ckpt-convert-format converts it."
            )
        if not (folder / METADATA).exists():
            raise CheckpointError(
                f"{folder} is incomplete: it has no {METADATA}, which is written last. A copy "
                f"made with `*` also leaves that file out."
            )
        with reading(folder / METADATA), (folder / METADATA).open("rb") as file:
            self._metadata = _PortableUnpickler(file).load()
            self.entries = self._metadata.state_dict_metadata
            self.paths = self._metadata.planner_data or {}
            """The keys that lead to each entry in the nested state dict that was saved."""
            self.specs = {
                key: TensorSpec(tuple(entry.size), entry.properties.dtype)
                for key, entry in self.entries.items()
                if isinstance(entry, TensorStorageMetadata)
            }
            self._check_files()

    def _check_files(self) -> None:
        ends: dict[str, int] = defaultdict(int)
        for place in self._metadata.storage_data.values():
            ends[place.relative_path] = max(ends[place.relative_path], place.offset + place.length)
        for name, end in sorted(ends.items()):
            if not (self.path / name).is_file():
                raise CheckpointError(f"{self.path} is incomplete: it has no {name}.")
            if (size := (self.path / name).stat().st_size) < end:
                raise CheckpointError(
                    f"{self.path / name} is incomplete: it has {size} of {end} bytes."
                )

    def value(self, key: str) -> Any:
        """The value of a non-tensor entry, or the first element of a tensor."""
        if key in self.specs:
            tensor = self.tensors([key])[key]
            return tensor.read((slice(0, 1),) * len(tensor.shard.shape)).item()
        place = self._metadata.storage_data[MetadataIndex(key)]
        return torch_file.load(self.path / place.relative_path, place.offset, place.length)

    def tensors(self, keys: Iterable[str]) -> Tensors:
        with reading(self.path):
            chunks = {key: _Chunks(self.path, key, self._metadata) for key in keys}
        specs = {key: self.specs[key] for key in chunks}
        return opened_on_demand(specs, lambda key: chunks[key].reader())

    def copy(
        self,
        target: Path,
        keys: Collection[str],
        new: Mapping[str, Iterable[tuple[Shape, torch.Tensor]]],
    ) -> None:
        """Copy the entries `keys` to `target`. `new` replaces tensors with (offset, values) chunks.

        DCP's own writer would hold all tensors of a file at once.
        """
        entries: dict[str, Any] = {key: self.entries[key] for key in keys}
        stored, places = self._metadata.storage_data, {}
        in_copy = partial(replace, relative_path=_COPY_FILE)
        with (target / _COPY_FILE).open("wb") as file:
            # The entries that stay are copied as bytes.
            for index, place in stored.items():
                if index.fqn in entries and index.fqn not in new:
                    places[index] = in_copy(place, offset=file.tell())
                    with (self.path / place.relative_path).open("rb") as source:
                        source.seek(place.offset)
                        file.write(source.read(place.length))
            plain = in_copy(next(iter(stored.values())), transform_descriptors=None)
            for key, chunks in new.items():
                entries[key] = replace(entries[key], chunks=[])
                for offset, values in chunks:
                    start = file.tell()
                    torch.save(values.clone(memory_format=torch.contiguous_format), file)
                    place = replace(plain, offset=start, length=file.tell() - start)
                    places[MetadataIndex(key, offset)] = place
                    entries[key].chunks.append(
                        ChunkStorageMetadata(torch.Size(offset), values.shape)
                    )
        metadata = replace(self._metadata, state_dict_metadata=entries, storage_data=places)
        (target / METADATA).write_bytes(pickle.dumps(metadata))


class _Chunks:
    """Where one tensor's chunks are, in compact arrays: a checkpoint has ranks × tensors chunks."""

    def __init__(self, folder: Path, key: str, metadata: Metadata) -> None:
        entry: Any = metadata.state_dict_metadata[key]
        chunks = [chunk for chunk in entry.chunks if chunk.sizes.numel()]
        if sum(chunk.sizes.numel() for chunk in chunks) != entry.size.numel():
            raise CheckpointError(f"{folder} is incomplete: its chunks do not make up {key}.")
        places = [metadata.storage_data[MetadataIndex(key, chunk.offsets)] for chunk in chunks]
        self._folder, self._spec = folder, TensorSpec(tuple(entry.size), entry.properties.dtype)
        self._offsets = np.array([tuple(chunk.offsets) for chunk in chunks], dtype=np.int64)
        self._sizes = np.array([tuple(chunk.sizes) for chunk in chunks], dtype=np.int64)
        self._files = [place.relative_path for place in places]
        self._spans = np.array([(place.offset, place.length) for place in places])
        self._first_place = places[0] if places else None

    def reader(self) -> Read:
        return partial(self._read, cache(self._on_disk))

    def _read(self, on_disk: Any, region: Region) -> torch.Tensor:
        corner, size = tuple(s.start for s in region), tuple(s.stop - s.start for s in region)
        box = Shard("", self._spec.shape, corner, size)
        values = torch.empty(size, dtype=self._spec.dtype)
        if not values.numel():
            return values
        touched = (self._offsets < np.add(corner, size)) & (self._offsets + self._sizes > corner)
        for n in np.flatnonzero(touched.all(axis=1)).tolist():
            chunk = replace(box, offset=self._offsets[n].tolist(), size=self._sizes[n].tolist())
            common = box.overlap(chunk)
            assert common is not None
            target = values[common[0]]
            # DCP's reader loads all of a chunk for any part of it, and one may have gigabytes.
            if target.numel() < chunk.numel and not self._place(n).transform_descriptors:
                target.copy_(on_disk(n).read(common[1]))
            else:
                self._load(n, common[1], target)
        return values

    def _place(self, n: int) -> Any:
        offset, length = self._spans[n].tolist()
        first: Any = self._first_place
        return replace(first, relative_path=self._files[n], offset=offset, length=length)

    def _on_disk(self, n: int) -> torch_file.DiskTensor:
        return torch_file.load(self._folder / self._files[n], *self._spans[n].tolist())

    def _load(self, n: int, part: Region, target: torch.Tensor) -> None:
        """Read `part` of chunk `n` with DCP's own reader, which also undoes any compression."""
        index, corner = MetadataIndex("chunk"), torch.Size(s.start for s in part)
        origin = torch.Size([0] * len(part))
        item = ReadItem(LoadItemType.TENSOR, index, origin, index, corner, target.shape)
        reader, planner = FileSystemReader(self._folder), DefaultLoadPlanner()
        reader.set_up_storage_reader(Metadata({}, storage_data={index: self._place(n)}), True)
        planner.state_dict = {"chunk": target}
        with reading(self._folder / self._files[n]):
            reader.read_data(LoadPlan([item]), planner).wait()
