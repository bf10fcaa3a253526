"""Writing a model folder, whose tensors are streamed from the ranks that hold their pieces.

Rank 0 writes the small files. The weight files are written by several ranks at once, where those
share a file system. Each file has one writer, which opens it once and writes it from start to end.
That is safe on any mount: hosts that write to one page of a file on NFS can undo each other's
writes, and most bucket mounts allow neither seeking nor appending.
"""

import json
import os
import secrets
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export import source_files, tensors
from scale_bema.export.config_files import settings_in
from scale_bema.export.earlier_outputs import keep_other_files, replacing
from scale_bema.export.model_format import ADAPTER, ModelFormat
from scale_bema.export.peft_adapter import copy_for_diffusers
from scale_bema.export.record import ExportRecord
from scale_bema.export.tensors import Tensors
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.parallel import ranks
from scale_bema.sharding.exchange import Exchange
from scale_bema.sharding.shard import LazyShard, TensorSpec

MAX_FILE_BYTES = 5 * 10**9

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
    is_rank_0, action = ranks.rank() == 0, f"Exporting to {target}"
    exchange = Exchange(pieces, tensor_file.BLOCK_BYTES)
    with ranks.raise_on_all_ranks(CheckpointError, action):
        # Every rank now has all names and shapes. Values move only when a writer reads them.
        weights = model_format.convert(tensors.from_reader(exchange.read, exchange.specs))
    specs = tensors.specs_of(weights)
    files = _plan_files(specs, model_format.stem, max_file_bytes)

    with replacing(target) as staging:
        # The small files go first, so that a fault in them does not wait for the weights.
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if is_rank_0:
                _write_extras(staging, target, model_format, main_dtype(specs.values()))
                if len(files) > 1:
                    _write_index(staging / f"{model_format.stem}.safetensors.index.json", files)
                stated = record.as_json_replacing(target)
                (staging / EXPORT_RECORD).write_text(json.dumps(stated, indent=2))
        contents = {name: {key: weights[key] for key in keys} for name, keys in files.items()}
        _write_weights(staging, contents, exchange, action)
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if is_rank_0 and model_format.diffusers_lora:
                copy_for_diffusers(staging)


def rehearse(model_format: ModelFormat, beside: Path | None = None) -> None:
    """A dry run of all but the weights, in a temporary folder, so that errors come up early."""
    model_format.check()
    existing = beside and next(folder for folder in beside.resolve().parents if folder.exists())
    with (
        tempfile.TemporaryDirectory(prefix=".scale_bema-", dir=existing) as folder,
        warnings.catch_warnings(action="ignore"),  # the export itself will warn
    ):
        model_format.write_extras(Path(folder), torch.float32)


def main_dtype(specs: Iterable[TensorSpec]) -> torch.dtype:
    """The floating-point dtype that most of a model's bytes have."""
    sizes = defaultdict(int, {torch.float32: 0})
    for spec in specs:
        sizes[spec.dtype] += spec.nbytes if spec.dtype.is_floating_point else 0
    return max(sizes, key=sizes.__getitem__)


def _plan_files(specs: Specs, stem: str, limit: int) -> dict[str, Specs]:
    """The tensors of each file. A file has at most `limit` bytes, or else one tensor."""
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


def _write_extras(
    staging: Path, target: Path, model_format: ModelFormat, dtype: torch.dtype
) -> None:
    """Write the files other than weights, and carry over those of `target` that still apply."""
    keep_other_files(target, staging, model_format.stem)
    model_format.write_extras(staging, dtype)
    # An earlier export's tokenizer files stay, unless they contradict the new tokenizer.
    if (target / EXPORT_RECORD).exists():
        before, now = (settings_in(each / "tokenizer_config.json") for each in (target, staging))
        source_files.copy_tokenizer(target, staging, assume_same=before == now)
    source_files.drop_credentials(staging)


def _write_index(path: Path, files: Mapping[str, Specs]) -> None:
    size = sum(spec.nbytes for contents in files.values() for spec in contents.values())
    weight_map = {key: name for name, contents in files.items() for key in contents}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2))


def _write_weights(
    folder: Path, files: Mapping[str, Tensors], exchange: Exchange, action: str
) -> None:
    """Write `files`, whose tensors read from `exchange`, to rank 0's `folder`. A collective."""
    for writers in _schedule(folder, files):
        name = writers.get(ranks.rank())
        with ranks.raise_on_all_ranks(CheckpointError, action), ExitStack() as opened:
            file = None
            # Every rank serves its pieces here, whether or not it writes a file.
            with exchange.serving(writers):
                if name:
                    file = opened.enter_context((folder / name).open("wb"))
                    file.write(tensor_file.header(tensors.specs_of(files[name])))
                    for tensor in files[name].values():
                        for region in tensors.blocks(tensor):
                            file.write(tensor_file.as_bytes(tensor.read(region)))
            if file:  # sync outside `serving`, so that the other writers do not wait for it
                file.flush()
                os.fsync(file.fileno())
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if ranks.rank() == 0:
            for name, contents in files.items():
                _check_size(folder / name, tensors.specs_of(contents))


def _check_size(path: Path, specs: Specs) -> None:
    """A mount that uploads in the background may not show rank 0 another host's file yet."""
    size = len(tensor_file.header(specs)) + sum(spec.nbytes for spec in specs.values())
    if (found := path.stat().st_size) != size:
        raise CheckpointError(f"Rank 0 sees {found:,} of the {size:,} bytes written to {path}.")


def _schedule(folder: Path, files: Mapping[str, Tensors]) -> list[dict[int, str]]:
    """For each round of writing, the file that each writer takes, by rank. A collective."""
    # The results of one computation stay with one writer, or its inputs would be sent to several.
    bundles = tensors.connected_groups(
        {name: tensors.computations(contents.values()) for name, contents in files.items()}
    )
    # Evenly spaced ranks spread the writers over as many hosts as possible.
    count = min(len(bundles), ranks.world_size())
    writers = _ranks_that_share(folder, [n * ranks.world_size() // count for n in range(1, count)])
    rounds: dict[int, dict[int, str]] = defaultdict(dict)
    file_counts = dict.fromkeys(writers, 0)
    for bundle in sorted(bundles, key=len, reverse=True):
        writer = min(file_counts, key=file_counts.__getitem__)
        for name in bundle:
            rounds[file_counts[writer]][writer] = name
            file_counts[writer] += 1
    return list(rounds.values())


def _ranks_that_share(folder: Path, candidates: list[int]) -> list[int]:
    """Rank 0, and the `candidates` that share its file system. A collective.

    Each writes a probe file, which rank 0 must see at once: leaving a rank out only costs speed.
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
    if ranks.rank() == 0:
        for rank, probe in probes.items():
            with suppress(OSError):
                probe.unlink()
                seen.append(rank)
    seen = ranks.broadcast_object(seen)
    if mine and ranks.rank() not in seen:
        with suppress(OSError):
            mine.unlink()
    return [0, *seen]
