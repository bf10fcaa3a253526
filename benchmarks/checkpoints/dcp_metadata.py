"""The planning that `torch.distributed.checkpoint` does for the same shards, by its own code."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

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

from benchmarks.checkpoints.simulation import cpu_seconds
from scale_bema.sharding.shard import Shard


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offset), torch.Size(shard.size))


def save_seconds(folder: Path, shards_by_rank: Sequence[Sequence[Shard]]) -> float:
    """Rank 0 receives each rank's plan, answers it, receives its results and writes `.metadata`."""
    plans, results = [], []
    for rank, shards in enumerate(shards_by_rank):
        items = [
            WriteItem(
                MetadataIndex(s.key, s.offset),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(s), TensorProperties(), torch.Size(s.shape)),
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


def plan_load(folder: Path, shards: Sequence[Shard]) -> None:
    """What each rank does before it reads a weight."""
    stored, wanted = FileSystemReader(folder).read_metadata().state_dict_metadata, defaultdict(list)
    for shard in shards:
        wanted[shard.key].append(_chunk(shard))
    for key in wanted.keys() & stored.keys():
        create_read_items_for_chunk_list(key, stored[key], wanted[key])
