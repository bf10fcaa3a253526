"""Whole tensors in safetensors files, streamed from the ranks that hold their pieces."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from scale_bema.checkpoint import atomic, tensor_file
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shard, TensorSpec

MAX_FILE_BYTES = 5 * 10**9

_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".bin")
_OUR_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

Specs = dict[str, TensorSpec]


def export(
    target: Path,
    pieces: Iterable[LazyShard],
    model_format: ModelFormat,
    record: ExportRecord,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write the model that the owned `pieces` make up. All ranks call it; rank 0 writes."""
    if max_file_bytes < 1:
        raise InputError(f"max_file_bytes must be positive, not {max_file_bytes}.")
    first, action = ranks.rank() == 0, f"Exporting to {target}"
    mine: dict[str, list[LazyShard]] = defaultdict(list)
    with ranks.raise_on_all_ranks(CheckpointError, action):
        kept = _files_to_keep(target) if first else []
        for piece in pieces:
            if piece.shard.owned and (key := model_format.rename(piece.shard.key)):
                mine[key].append(piece._replace(shard=replace(piece.shard, key=key)))
    specs = assembly.global_specs(piece for some in mine.values() for piece in some)
    files = _plan_files(specs, model_format.stem, max_file_bytes)

    with atomic.staged(target, shared=False) as staging:
        for name, contents in files.items():
            _write_file(staging / name, contents, mine, action)
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if first:
                for path in kept:
                    shutil.copyfile(path, staging / path.name)
                if len(files) > 1:
                    _write_index(staging / f"{model_format.stem}.safetensors.index.json", files)
                model_format.write_extras(staging, main_dtype(specs.values()))
                (staging / EXPORT_RECORD).write_text(json.dumps(record.as_json(), indent=2))


def main_dtype(specs: Iterable[TensorSpec]) -> torch.dtype:
    """The floating-point dtype that most of a model's bytes have."""
    sizes = defaultdict(int, {torch.float32: 0})
    for spec in specs:
        sizes[spec.dtype] += spec.nbytes if spec.dtype.is_floating_point else 0
    return max(sizes, key=sizes.__getitem__)


def _files_to_keep(target: Path) -> list[Path]:
    """The files in `target` that are not weights. Raises if replacing it would lose anything."""
    if not target.exists():
        return []
    if not target.is_dir() or target.samefile("."):
        raise InputError(f"Cannot export to {target}: it must be a folder of its own.")
    ours = (target / EXPORT_RECORD).exists()
    entries = sorted(target.iterdir())
    for entry in entries:
        if entry.is_dir() or (entry.name.endswith(_WEIGHT_SUFFIXES) and not ours):
            raise InputError(
                f"{target} already holds {entry.name}, which no earlier export wrote. "
                f"Choose a new folder."
            )
    return [entry for entry in entries if not _OUR_WEIGHTS.fullmatch(entry.name)]


def _plan_files(specs: Specs, stem: str, limit: int) -> dict[str, Specs]:
    groups: list[Specs] = [{}]
    used = 0
    # Wide dtypes come first, so that every tensor is aligned when its file is mapped.
    for key in sorted(specs, key=lambda key: (-specs[key].dtype.itemsize, key)):
        # PEFT reads an adapter from one file only.
        if used and used + specs[key].nbytes > limit and stem == "model":
            groups.append({})
            used = 0
        groups[-1][key] = specs[key]
        used += specs[key].nbytes
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {
        f"{stem}-{number:05d}-of-{len(groups):05d}.safetensors": group
        for number, group in enumerate(groups, start=1)
    }


def _write_index(path: Path, files: Mapping[str, Specs]) -> None:
    size = sum(spec.nbytes for contents in files.values() for spec in contents.values())
    weight_map = {key: name for name, contents in files.items() for key in contents}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2))


def _write_file(
    path: Path, specs: Specs, mine: Mapping[str, Sequence[LazyShard]], action: str
) -> None:
    """Write one file, a block at a time. A reduce needs no link from rank 0 to every rank."""
    first = ranks.rank() == 0
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if first:
            path.write_bytes(tensor_file.header(specs))
    for key, (shape, dtype) in specs.items():
        for block in tensor_file.blocks(Shard.whole(key, shape), dtype):
            with ranks.raise_on_all_ranks(CheckpointError, action):
                buffer, values = assembly.reduce_buffer(block, dtype, mine.get(key, ()))
            if ranks.world_size() > 1:
                dist.reduce(buffer, group=ranks.group(), group_dst=0)
            with ranks.raise_on_all_ranks(CheckpointError, action):
                if first:
                    with path.open("ab") as file:
                        file.write(tensor_file.raw(values))
