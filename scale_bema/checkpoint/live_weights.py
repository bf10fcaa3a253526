"""The live weights beside a state, for a checkpoint whose own files one process cannot read."""

from collections.abc import Collection
from pathlib import Path

from scale_bema.checkpoint import atomic, store
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, with_tensors

KIND = "scale_bema live weights"


def save(adapter: Adapter, target: Path, without: Collection[str] = ()) -> None:
    """Replace `target` with the masters and the other tensors but `without`. A collective."""
    specs = assembly.global_specs(live.trained_shards(adapter))
    masters = with_tensors(adapter.shards, adapter.masters())
    groups = {
        "masters": [LazyShard.of(*pair) for pair in masters],
        "unaveraged": [p for p in live.unaveraged_shards(adapter) if p.shard.key not in without],
    }
    dtypes = {key: DTYPE_CODES[spec.dtype] for key, spec in specs.items()}
    with atomic.staged(target) as staging:
        store.write(staging, KIND, groups, {"dtypes": dtypes})
