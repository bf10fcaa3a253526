"""An optimizer's state by parameter instead of by rank, so that it loads in any layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from scale_bema.checkpoint.restore import PendingLoad
from scale_bema.checkpoint.saver import Groups
from scale_bema.checkpoint.store import Store
from scale_bema.errors import CheckpointError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard

PREFIX = "optimizer."
"""Starts the name of each group of moments in a store, as in `optimizer.exp_avg`."""

States = Sequence[dict[str, Any]]
"""The optimizer's state dict of each of an adapter's masters."""
Counts = dict[str, dict[str, float]]
"""Single numbers such as Adam's step, by parameter and name."""


def collect(adapter: Adapter, states: States) -> tuple[Groups, Counts]:
    """This rank's moments and counts. Every rank calls it."""
    moments: dict[str, list[tuple[Shard, torch.Tensor]]] = {}
    counts: Counts = {}
    with ranks.raise_on_all_ranks(CheckpointError, "Reading the optimizer's state"):
        for shards, master, state in zip(adapter.shards, adapter.masters(), states, strict=True):
            for name, value in state.items():
                if name != "step" and getattr(value, "shape", None) == master.shape:
                    moments.setdefault(PREFIX + name, []).extend((s, value) for s in shards)
                elif value is not None:
                    count = _as_count(name, value)
                    for shard in shards:
                        counts.setdefault(shard.key, {})[name] = count
    return moments, counts


def _as_count(name: str, value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    raise UnsupportedError(
        f"The optimizer's {name!r} is neither one number nor one for each weight, so it cannot "
        f"be saved by shard."
    )


def prepare(
    adapter: Adapter, states: States, saved: Store, counts: Mapping, restore: PendingLoad
) -> None:
    """Give a fresh optimizer its counts, and room for the moments that `restore` will fill in."""
    slots = list(zip(adapter.shards, adapter.masters(), states, strict=True))
    for group, specs in saved.tensors.items():
        if not group.startswith(PREFIX):
            continue
        name, targets = group.removeprefix(PREFIX), []
        for shards, master, state in slots:
            if stored := [shard for shard in shards if shard.key in specs]:
                if state.get(name) is None:
                    state[name] = torch.zeros_like(master, dtype=specs[stored[0].key].dtype)
                targets += [(shard, state[name]) for shard in stored]
        restore.check(group, targets)
    stepped = {key for group, specs in saved.tensors.items() if PREFIX in group for key in specs}
    for shards, master, state in slots:
        if shards and not any(s.key in stepped or s.key in counts for s in shards):
            state.clear()  # it may be from a newer checkpoint, whose average was damaged
        for name, count in next((counts[s.key] for s in shards if s.key in counts), {}).items():
            # torch keeps `step` as an fp32 tensor. `load_counters` converts it for other kinds.
            state[name] = torch.tensor(count, dtype=torch.float32, device=master.device)
