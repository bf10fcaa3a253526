"""Whole tensors in safetensors files, streamed from the ranks that hold their pieces."""

import json
import mimetypes
import os
import re
import secrets
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import torch

from scale_bema.checkpoint import atomic, tensor_file
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export import source_files, tensors
from scale_bema.export.config_files import settings_in
from scale_bema.export.model_format import ADAPTER, STEMS, ModelFormat
from scale_bema.export.peft_adapter import DIFFUSERS_LORA, copy_for_diffusers
from scale_bema.export.record import ExportRecord
from scale_bema.export.tensors import Tensors
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.parallel import ranks
from scale_bema.sharding.exchange import Exchange
from scale_bema.sharding.shard import LazyShard, TensorSpec

# JOINED export.weight_files:
# Writing an export's weight files, on several ranks at once where they share a file system.
#
# Each file has one writer, which opens it once and writes it from start to end. That is safe on any
# mount. Hosts that write to one page of a file on NFS can undo each other's writes, and most bucket
# mounts allow neither seeking nor appending.


def write(folder: Path, files: Mapping[str, Tensors], exchange: Exchange, action: str) -> None:
    """Write `files`, whose tensors read from `exchange`, to rank 0's `folder`. A collective."""
    for turn in _turns(folder, files):
        name = turn.get(ranks.rank())
        with ranks.raise_on_all_ranks(CheckpointError, action), ExitStack() as opened:
            file = None
            with exchange.serving(turn):
                if name:
                    file = opened.enter_context((folder / name).open("wb"))
                    _stream(file, files[name])
            if file:  # only now, because the other writers would have had to wait for this one
                file.flush()
                os.fsync(file.fileno())
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if ranks.rank() == 0:
            for name, contents in files.items():
                _check_size(folder / name, contents)


def _stream(file: BinaryIO, contents: Tensors) -> None:
    file.write(tensor_file.header(tensors.specs_of(contents)))
    for tensor in contents.values():
        for region in tensors.blocks(tensor):
            file.write(tensor_file.raw(tensor.read(region)))


def _check_size(path: Path, contents: Tensors) -> None:
    """A mount that uploads in the background may not show rank 0 another host's file yet."""
    specs = tensors.specs_of(contents)
    size = len(tensor_file.header(specs)) + sum(spec.nbytes for spec in specs.values())
    if (found := path.stat().st_size) != size:
        raise CheckpointError(f"Rank 0 sees {found:,} of the {size:,} bytes written to {path}.")


def _turns(folder: Path, files: Mapping[str, Tensors]) -> list[dict[int, str]]:
    """The files that are written at the same time, each under its writer's rank."""
    # The results of one computation stay with one writer, or its inputs would be sent to several.
    bundles = tensors.connected(
        {name: tensors.computations(contents.values()) for name, contents in files.items()}
    )
    # Evenly spaced ranks are on as many hosts as can be.
    count = min(len(bundles), ranks.world_size())
    writers = _sharing(folder, [n * ranks.world_size() // count for n in range(1, count)])
    turns: dict[int, dict[int, str]] = defaultdict(dict)
    loads = dict.fromkeys(writers, 0)
    for bundle in sorted(bundles, key=len, reverse=True):
        writer = min(loads, key=loads.__getitem__)
        for name in bundle:
            turns[loads[writer]][writer] = name
            loads[writer] += 1
    return list(turns.values())


def _sharing(folder: Path, candidates: list[int]) -> list[int]:
    """Rank 0, and those `candidates` whose new file in `folder` it sees at once. A collective.

    Nobody waits for a slow mount: leaving a rank out only costs speed.
    """
    if not candidates:
        return [0]
    prefix = ranks.broadcast_object(f".writer-{secrets.token_hex(8)}")
    probes = {rank: folder / f"{prefix}-{rank}" for rank in candidates}
    mine = probes.get(ranks.rank())
    if mine:
        with suppress(OSError):
            os.scandir(folder.parent).close()  # makes NFS drop what it has cached of the parent
            mine.touch()
    ranks.all_reduce_sum([0])  # a barrier
    seen = []
    for rank, probe in probes.items() if ranks.rank() == 0 else ():
        with suppress(OSError):
            probe.unlink()
            seen.append(rank)
    seen = ranks.broadcast_object(seen)
    if mine and ranks.rank() not in seen:
        with suppress(OSError):
            mine.unlink()
    return [0, *seen]


# JOINED export.writer:
# Whole tensors in safetensors files, streamed from the ranks that hold their pieces.

MAX_FILE_BYTES = 5 * 10**9

_WEIGHT_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_HARMLESS_BINARIES = ("image/", "audio/", "video/", "application/pdf")
_OUR_WEIGHTS = re.compile(rf"({'|'.join(STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

Specs = dict[str, TensorSpec]


def export(
    target: Path,
    pieces: Iterable[LazyShard],
    model_format: ModelFormat,
    record: ExportRecord,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write the model that the owned `pieces` make up. All ranks call it."""
    if max_file_bytes < 1:
        raise InputError(f"max_file_bytes must be positive, not {max_file_bytes}.")
    first, action = ranks.rank() == 0, f"Exporting to {target}"
    check_target(target)
    exchange = Exchange(pieces, tensor_file.BLOCK_BYTES)
    with ranks.raise_on_all_ranks(CheckpointError, action):
        weights = model_format.convert(tensors.read_by(exchange.read, exchange.specs))
    specs = tensors.specs_of(weights)
    files = _plan_files(specs, model_format.stem, max_file_bytes)

    with atomic.staged(target, shared=False) as staging:
        # The small files go first, so that a fault in them does not wait for the weights.
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if first:
                _write_extras(staging, target, model_format, main_dtype(specs.values()))
                if len(files) > 1:
                    _write_index(staging / f"{model_format.stem}.safetensors.index.json", files)
                (staging / EXPORT_RECORD).write_text(json.dumps(record.replacing(target), indent=2))
        contents = {name: {key: weights[key] for key in keys} for name, keys in files.items()}
        write(staging, contents, exchange, action)
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if first and model_format.diffusers_lora:
                copy_for_diffusers(staging)


def check_target(target: Path) -> None:
    """Raise on all ranks if an export would lose anything in `target`."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Exporting to {target}"):
        if ranks.rank() or not target.exists():
            return
        if not target.is_dir() or target.samefile("."):
            raise InputError(f"Cannot export to {target}: it must be a folder of its own.")
        if entry := foreign_entry(target):
            raise InputError(
                f"{target} already holds {entry.name}, which no earlier export wrote. "
                f"Move it away, or choose a new folder."
            )


def foreign_entry(folder: Path) -> Path | None:
    """What keeps an export from replacing `folder`: a subfolder, or weights that no export wrote.

    Such weights can be neither deleted nor carried over, where they would pass for the new ones.
    """
    ours = (folder / EXPORT_RECORD).exists()
    tokenizer = source_files.tokenizer_files(folder)
    our_folders = {
        source_files.TEMPLATE_FOLDER,
        *(n.split("/")[0] for n in source_files.needed_code(folder)),
    }
    for entry in sorted(folder.iterdir()):
        is_our_weights = entry.name == DIFFUSERS_LORA or _OUR_WEIGHTS.fullmatch(entry.name)
        if ours and (is_our_weights or entry.name in our_folders):
            continue
        if entry.is_dir() or (entry not in tokenizer and _may_be_weights(entry)):
            return entry
    return None


def _may_be_weights(file: Path) -> bool:
    """Formats are too many to list, so any binary file counts that is not hidden and not media."""
    if file.name.endswith(_WEIGHT_SUFFIXES):
        return True
    kind = mimetypes.guess_type(file.name)[0] or ""
    if file.name.startswith(".") or kind.startswith(_HARMLESS_BINARIES):
        return False
    with file.open("rb") as content:
        return b"\0" in content.read(1 << 16)


def rehearse(model_format: ModelFormat, beside: Path | None = None) -> None:
    """Write all but the weights to a temporary folder, to raise now what an export would later."""
    model_format.check()
    existing = beside and next(folder for folder in beside.resolve().parents if folder.exists())
    with (
        tempfile.TemporaryDirectory(prefix=".scale_bema-", dir=existing) as folder,
        warnings.catch_warnings(action="ignore"),  # the export itself gives them
    ):
        model_format.write_extras(Path(folder), torch.float32)


def main_dtype(specs: Iterable[TensorSpec]) -> torch.dtype:
    """The floating-point dtype that most of a model's bytes have."""
    sizes = defaultdict(int, {torch.float32: 0})
    for spec in specs:
        sizes[spec.dtype] += spec.nbytes if spec.dtype.is_floating_point else 0
    return max(sizes, key=sizes.__getitem__)


def _write_extras(
    staging: Path, target: Path, model_format: ModelFormat, dtype: torch.dtype
) -> None:
    """The format's files, and those in `target` that neither they nor the weights supersede."""
    old = {path.name: path for path in target.glob("*")}
    ours = EXPORT_RECORD in old
    superseded = {path.name for path in source_files.tokenizer_files(target)} if ours else set()
    # A config of the other kind would make loaders look for weights that are gone.
    if ours and (f"{ADAPTER}.safetensors" in old) != (model_format.stem == ADAPTER):
        superseded |= {"config.json", "generation_config.json", "adapter_config.json"}
    for name, path in old.items():
        if name in {*superseded, DIFFUSERS_LORA} or _OUR_WEIGHTS.fullmatch(name):
            continue
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / name)
    model_format.write_extras(staging, dtype)
    if ours:
        before, now = (settings_in(each / "tokenizer_config.json") for each in (target, staging))
        source_files.copy_tokenizer(target, staging, is_origin=before == now)
    source_files.drop_credentials(staging)


def _plan_files(specs: Specs, stem: str, limit: int) -> dict[str, Specs]:
    groups: list[Specs] = [{}]
    used = 0
    # Wide dtypes come first, so that every tensor is aligned when its file is mapped.
    for key in sorted(specs, key=lambda key: (-specs[key].dtype.itemsize, key)):
        # PEFT reads an adapter from one file only.
        if used and used + specs[key].nbytes > limit and stem != ADAPTER:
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
