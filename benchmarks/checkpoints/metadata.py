"""Rank 0's time for a trainer's save at 70B, and a rank's cost of a load in another layout.

A checkpoint is two stores of three groups: the masters and Adam's moments, and the averages. One
such store is written for each layout, with sparse data files, and stands for both.
"""

import argparse
import itertools
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from benchmarks.checkpoints.simulation import (
    LAYOUTS,
    PP_SIZE,
    TP_SIZE,
    Shapes,
    SimulatedJob,
    cpu_seconds,
    in_child,
    llama_70b,
    sparse_files,
    without_values,
)
from benchmarks.hook.report import Table
from benchmarks.hook.timing import extra_mib
from scale_bema.checkpoint import store
from scale_bema.checkpoint.store.rank_file import RankFile
from scale_bema.checkpoint.store.reader import PendingLoad
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shard

KIND, GROUPS, STORES = "benchmark", ("a", "b", "c"), 2
DCP_PIECES = 30_000
"""DCP gets as many tensors as have about this many pieces. Its figures are scaled up to all."""


def _save(folder: Path, pieces: list[LazyShard]) -> None:
    """One store, and the collectives with which the trainer collects its `meta`."""
    specs = assembly.global_specs(pieces)
    counts = ranks.reduce_dict({piece.shard.key: {"step": 1} for piece in pieces})
    meta = {"dtypes": dict.fromkeys(specs, "BF16"), "counts": counts}
    store.write(folder, KIND, dict.fromkeys(GROUPS, pieces), meta)


def measure_save(folder: Path, model: Shapes, layout: str, size: int) -> tuple[dict, float]:
    """A row of the table, and the factor by which DCP's figures are scaled."""
    job, shards_of, counts = (
        SimulatedJob(size),
        partial(LAYOUTS[layout], model, world_size=size),
        Counter(),
    )
    with sparse_files():
        for rank in reversed(range(size)):
            shards = shards_of(rank)
            counts.update(shard.key for shard in shards if shard.owned)
            with job.as_rank(rank):
                alone = cpu_seconds(partial(_save, folder, without_values(shards)))
    pieces = [LazyShard.of(shard, torch.zeros(shard.size)) for shard in shards]
    save = job.as_rank(0)(partial(_save, folder, [*map(assembly.finite, pieces)]))
    whole = min(cpu_seconds(save) for _ in range(3))

    in_layers = [key for key in model if ".layers." in key]
    totals = itertools.accumulate(counts[key] for key in in_layers)
    keys = {key for key, total in zip(in_layers, totals, strict=True) if total <= DCP_PIECES}
    scale = STORES * len(GROUPS) * counts.total() / sum(counts[key] for key in keys)
    sample = [[s for s in shards_of(rank) if s.owned and s.key in keys] for rank in range(size)]
    return {
        "Layout": layout,
        "Pieces": f"{STORES * len(GROUPS) * counts.total():,}",
        "Manifest, MB": (folder / store.MANIFEST).stat().st_size / 1e6,
        "Without values, s": STORES * alone,
        "DCP without values, s": scale * _dcp_save_seconds(folder / "dcp", sample),
        "With values, s": STORES * whole,
    }, scale


def _plan_load(folder: Path, shards: list[Shard]) -> None:
    """All of a load but the reading of values."""
    loads = []
    with mock.patch.object(RankFile, "verify", lambda *_: None):
        for _ in range(STORES):
            saved = store.Store(folder, KIND)
            loads.append(PendingLoad(saved))
            for group in GROUPS:
                loads[-1].check(group, [(shard, None) for shard in shards])


def _cost(plan: partial, rank: int, size: int) -> tuple[float, float]:
    seconds = []
    # The ranks that are not played hold all other tensors.
    held = mock.patch.object(ranks, "all_reduce_sum", lambda v: [1] * len(v) if v[1:] else v)
    with SimulatedJob(size).as_rank(rank), held:
        mib = extra_mib(lambda: seconds.append(cpu_seconds(plan)))
    return seconds[0], mib * 2**20 / 1e6


def measure_load(folder: Path, model: Shapes, layout: str, size: int, scale: float) -> dict:
    ours = []
    for rank in (0, size // 2 + 1, size - 1):
        shards = LAYOUTS[layout](model, rank, size)
        ours.append(in_child(_cost, partial(_plan_load, folder, shards), rank, size))
    theirs = in_child(_cost, partial(_dcp_plan_load, folder / "dcp", shards), rank, size)
    return {
        "Loaded as": f"{layout} on {size:,}",
        "Seconds": max(seconds for seconds, _ in ours),
        "MB": round(max(memory for _, memory in ours)),
        "DCP, s": scale * theirs[0],
        "DCP, MB": round(scale * theirs[1]),
    }


# The planning that `torch.distributed.checkpoint` (DCP) does for the same shards, by its own code.


def _dcp_chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offset), torch.Size(shard.size))


def _dcp_save_seconds(folder: Path, shards_by_rank: Sequence[Sequence[Shard]]) -> float:
    """Rank 0 receives each rank's plan, answers it, receives its results and writes `.metadata`."""
    plans, results = [], []
    for rank, shards in enumerate(shards_by_rank):
        items = [
            WriteItem(
                MetadataIndex(s.key, s.offset),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_dcp_chunk(s), TensorProperties(), torch.Size(s.shape)),
            )
            for s in shards
        ]
        file = f"__{rank}_0.distcp"
        plans.append(pickle.dumps(SavePlan(items)))
        written = [WriteResult(item.index, 0, _StorageInfo(file, 0, 0)) for item in items]
        results.append(pickle.dumps(written))
    folder.mkdir()

    def coordinate() -> None:
        planner, storage = DefaultSavePlanner(flatten_state_dict=False), FileSystemWriter(folder)
        answers, metadata = planner.create_global_plan([*map(pickle.loads, plans)])
        for answer in storage.prepare_global_plan(answers):
            pickle.dumps(answer)
        storage.finish(metadata, [*map(pickle.loads, results)])

    return cpu_seconds(coordinate)


def _dcp_plan_load(folder: Path, shards: Sequence[Shard]) -> None:
    """What each rank does before it reads a weight."""
    stored, wanted = FileSystemReader(folder).read_metadata().state_dict_metadata, defaultdict(list)
    for shard in shards:
        wanted[shard.key].append(_dcp_chunk(shard))
    for key in wanted.keys() & stored.keys():
        create_read_items_for_chunk_list(key, stored[key], wanted[key])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=80, help="a multiple of 4")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    args = parser.parse_args()
    model = llama_70b(args.layers)
    saves = Table(f"Rank 0's CPU time for a save on {args.ranks:,} ranks", [])
    loads = Table("A rank's CPU time and memory for a load, without reading values", [])
    for saved in args.layouts:
        with tempfile.TemporaryDirectory() as name:
            row, scale = in_child(measure_save, Path(name), model, saved, args.ranks)
            saves.rows.append(row)
            targets = [(layout, args.ranks) for layout in LAYOUTS if layout != saved]
            for target in (*targets, ("ZeRO-3", 64), ("Megatron", 2 * TP_SIZE * PP_SIZE)):
                row = measure_load(Path(name), model, *target, scale)
                loads.rows.append({"Saved as": saved} | row)
    print(saves.markdown(), loads.markdown(), sep="\n\n")


if __name__ == "__main__":
    main()
