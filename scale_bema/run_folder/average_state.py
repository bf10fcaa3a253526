"""Saving and loading the average."""

import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import AverageSet, Progress
from scale_bema.averaging.state import AverageState
from scale_bema.checkpoint import atomic, store
from scale_bema.checkpoint.restore import PendingLoad
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, with_tensors

KIND = "scale_bema average"


@dataclass(frozen=True)
class _Record:
    """The store's `meta`."""

    config: dict[str, Any]
    progress: dict[str, Any]
    engine_step: int | None
    """The engine's own count, by which a load tells whether the state fits the weights."""
    companion: dict[str, Any] | None = None
    """The `gamma` and `origin` of the companion power average, if the state has one."""


def save(average: AverageState, target: Path) -> None:
    """Replace `target` with the state, in one step."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
        if ranks.rank() == 0:
            _check_replaceable(target)
    groups = {
        name: [
            assembly.finite(LazyShard.of(*pair))
            for pair in with_tensors(average.adapter.shards, tensors)
        ]
        for name, tensors in _tensors(average, average.progress).items()
    }
    averages, progress, companion = average.averages, asdict(average.progress), None
    if (origin := progress.pop("companion_origin")) is not None:
        companion = {"gamma": averages.main.gamma, "origin": origin}
    record = _Record(averages.as_json(), progress, average.adapter.applied_steps(), companion)
    with atomic.staged(target) as staging:
        store.write(staging, KIND, groups, vars(record))


def settings(saved: store.Store) -> tuple[AverageSet, Progress]:
    record = _Record(**saved.meta)
    if record.companion is None:
        return AverageSet.from_json(record.config), Progress(**record.progress)
    config = record.config | {"gamma": record.companion["gamma"]}
    averages = AverageSet.from_json(config, keep_power=True)
    return averages, Progress(**record.progress, companion_origin=record.companion["origin"])


class PendingState:
    """A saved state that all ranks have checked against `average`, ready to be taken over."""

    def __init__(self, average: AverageState, folder: Path) -> None:
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
            saved = store.Store(atomic.readable(folder), KIND)
            averages, self._progress = settings(saved)
            if changes := average.averages.changes_since(averages):
                raise CheckpointError(
                    f"The BEMA settings differ from those saved in {folder}: {'; '.join(changes)}. "
                    f"Use the saved ones to go on with that average."
                )
        now, before = average.averages.companion, averages.companion
        if now and before and now != before:
            warnings.warn(
                f"The power average in {folder} has gamma={before.config.gamma:g}, not "
                f"{now.config.gamma:g}, so it starts again.",
                stacklevel=2,
            )
        if now != before:
            self._progress.companion_origin = None
        self.engine_step = _Record(**saved.meta).engine_step
        self._average, self._restore = average, PendingLoad(saved)
        for name, tensors in _tensors(average, self._progress).items():
            self._restore.check(name, with_tensors(average.adapter.shards, tensors))

    def apply(self) -> None:
        self._restore.apply()
        self._average.restart(self._progress)


def _tensors(average: AverageState, progress: Progress) -> dict[str, list]:
    average.placement.synchronize()
    return {name: average.state[name] for name in average.averages.started(progress)}


def _check_replaceable(target: Path) -> None:
    for entry in target.iterdir() if target.exists() else ():
        if entry.name != store.MANIFEST and not entry.match("rank-[0-9]*.*"):
            raise CheckpointError(
                f"{target} holds {entry.name}, which saving there would delete. Give the state a "
                f"folder of its own, such as {target / 'bema_state'}."
            )
