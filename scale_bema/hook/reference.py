"""Copying weights into a reference model, and keeping that model's weights across a restart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from scale_bema.checkpoint import atomic, store, tensor_file
from scale_bema.checkpoint.store.reader import PendingLoad
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.peft_adapter import active_adapter
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import LazyShard, Shard, TensorSpec

_KIND = "scale_bema reference model"

Target = tuple[Shard, torch.Tensor]


class ReferenceWriter:
    """All of a reference model, or one PEFT adapter in it. Every rank calls every method."""

    def __init__(self, reference: ReferenceAdapter, adapter: str | None) -> None:
        if adapter is not None and adapter not in getattr(reference.module, "peft_config", ()):
            raise InputError(f"The reference model has no PEFT adapter named {adapter!r}.")
        self._reference, self._adapter = reference, adapter

    def check(self, source: Any, pieces: Iterable[LazyShard], live: Iterable[torch.Tensor]) -> None:
        """Raise unless `fill` would succeed and leave the tensors in `live` alone."""
        mine, targets = self._by_key(source, pieces), self._targets()
        specs = assembly.global_specs(chain(*mine.values()))
        trained = {tensor.untyped_storage().data_ptr() for tensor in live if tensor.numel()}
        with ranks.raise_on_all_ranks():
            for shard, local in targets:
                _check_target(shard, local, specs.get(shard.key), trained)
        # Under a pipeline each rank holds only some tensors, so all ranks count together.
        held = {shard.key for shard, _ in targets}
        holders = ranks.all_reduce_sum([key in held for key in specs])
        for key, count in zip(specs, holders, strict=True):
            if not count:
                raise InputError(f"The reference model lacks {key}, which the trained model has.")

    @torch.no_grad()
    def fill(self, source: Any, pieces: Iterable[LazyShard]) -> None:
        """Copy the `pieces` of the model `source`. Only what a rank lacks is communicated."""
        mine = self._by_key(source, pieces)
        gather = assembly.Gather(chain(*mine.values()), "Copying to the reference model")
        specs = gather.specs
        wanted: dict[str, list[Target]] = defaultdict(list)
        with self._reference.writing():
            for shard, local in self._targets():
                wanted[shard.key].append((shard, shard.view(local.data)))
            # A tensor is sent only if some rank needs a part of it that it does not hold.
            lacking = [not all(_covers(mine[key], s) for s, _ in wanted[key]) for key in specs]
            from_other_ranks = dict(zip(specs, ranks.all_reduce_sum(lacking), strict=True))
            with ranks.raise_on_all_ranks(action="Copying to the reference model"):
                for key in (key for key in specs if not from_other_ranks[key]):
                    for shard, out in wanted[key]:
                        assembly.fill(shard, out, mine[key])
            for key in filter(from_other_ranks.get, specs):
                _gather_into(gather, key, wanted[key])
        torch.clear_autocast_cache()

    def save(self, folder: Path) -> None:
        with atomic.staged(folder) as staging:
            weights = [LazyShard.of(*target) for target in self._targets()]
            store.write(staging, _KIND, {"weights": weights}, meta=None)

    def load(self, folder: Path) -> None:
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
            restore = PendingLoad(store.Store(folder, _KIND))
        with self._reference.writing():
            restore.check("weights", self._targets())
            restore.apply()

    def _targets(self) -> list[Target]:
        """This rank's shards of what is to be overwritten."""
        return [
            (replace(shard, key=plain_name(shard.key)), local)
            for shard, local in self._reference.tensors()
            if self._adapter is None or self._adapter in shard.key.split(".")
        ]

    def _by_key(self, source: Any, pieces: Iterable[LazyShard]) -> dict[str, list[LazyShard]]:
        """The pieces to copy, under the names that they have in the reference model."""
        active = None if self._adapter is None else active_adapter(source)
        found: dict[str, list[LazyShard]] = defaultdict(list)
        for piece in pieces:
            parts = plain_name(piece.shard.key).split(".")
            if self._adapter is not None:
                if active not in parts:
                    continue
                parts = [self._adapter if part == active else part for part in parts]
            key = ".".join(parts)
            found[key].append(piece._replace(shard=replace(piece.shard, key=key)))
        return found


def _check_target(
    shard: Shard, local: torch.Tensor, spec: TensorSpec | None, trained: set[int]
) -> None:
    if spec is None:
        raise InputError(f"The reference model has {shard.key}, which the trained model lacks.")
    if spec.shape != shard.shape:
        raise InputError(
            f"{shard.key} has shape {shard.shape} in the reference model and {spec.shape} in the "
            f"trained one."
        )
    if local.is_meta or local.is_floating_point() != spec.dtype.is_floating_point:
        raise InputError(
            f"The reference model's {shard.key} cannot take {spec.dtype} values: it is "
            f"{local.dtype} on device {local.device}."
        )
    if local.untyped_storage().data_ptr() in trained:
        raise InputError(
            f"The reference model shares {shard.key} with the trained one, so copying would "
            f"overwrite the live weights. Use a separate copy of the model."
        )


def _covers(pieces: Iterable[LazyShard], box: Shard) -> bool:
    return sum(box.overlap_numel(piece.shard) for piece in pieces) == box.numel


def _gather_into(gather: assembly.Gather, key: str, wanted: Sequence[Target]) -> None:
    """Send one tensor to all ranks, a block at a time."""
    shape, dtype = gather.specs[key]
    for block in tensor_file.blocks(Shard.whole(key, shape), dtype):
        values = gather.read(key, block.region)
        for shard, out in wanted:
            assembly.fill(shard, out, [LazyShard.of(block, values)])
