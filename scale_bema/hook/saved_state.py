"""The average's saved form: a shard store with one group for each tensor of the state.

Each rank writes the shards that it owns, and reads those that it needs, at any world size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import weight_sample
from scale_bema.averaging.average_set import AverageSet, Choice, Fit, Progress
from scale_bema.averaging.state import AverageState
from scale_bema.checkpoint import atomic, store
from scale_bema.checkpoint.saver import Groups
from scale_bema.checkpoint.store.reader import PendingLoad, SavedTensors
from scale_bema.errors import CheckpointError
from scale_bema.export.plan import plan_for
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shard, with_tensors

KIND = "scale_bema average"


@dataclass(frozen=True)
class Record:
    """All of a saved state but its tensors. The store keeps it as `meta`, under these names."""

    config: dict[str, Any]
    progress: dict[str, Any]
    engine_step: int | None
    """The engine's own count, by which a load tells whether the state fits the weights."""
    origins: dict[str, int] | None = None
    """When each average in the state started. Earlier releases kept one `origin` in `progress`."""
    for_adapter: bool = False
    fit: dict[str, Any] | None = None
    """What `tune` chose at this step."""
    run: str | None = None
    companion: dict[str, Any] | None = None
    """The `gamma` and `origin` of a power average that an earlier release kept for tuning."""
    export: dict[str, Any] | None = None
    """An `ExportPlan`. Earlier releases kept none."""
    follows_working_weights: bool = False
    """Whether the engine hid its masters from the hook. Its checkpoint may still have them."""

    @classmethod
    def of(cls, average: AverageState, engine_step: int | None = None) -> "Record":
        averages, progress = average.averages, average.progress
        fit = progress.fit
        return cls(
            averages.as_json(),
            {"step": progress.step, "origin": progress.origin},
            engine_step,
            origins=dict(progress.origins),
            for_adapter=averages.for_adapter,
            fit=fit.choice.as_json() if fit and fit.step == progress.step else None,
            run=progress.run,
            export=vars(plan_for(average.adapter)),
            follows_working_weights=average.adapter.masters_hidden_by is not None,
        )


def groups(
    average: AverageState,
    names: Sequence[str],
    thetas: Sequence[torch.Tensor],
    *,
    writable: bool = True,
) -> Groups:
    """The tensors of the state that have these `names`, and the weight sample of `thetas`.

    If `writable`, each part of the sample is a tensor of its own, on the host.
    """
    average.placement.synchronize()
    shards, continuity = average.adapter.shards, average.continuity
    state = {
        name: with_tensors(shards, average.state[name]) + average.statistics.pairs(name)
        for name in names
    }
    if not continuity.matches_sample:
        # A loaded state that does not fit the weights must not be saved as if it did.
        saved, taken = continuity.saved_sample, weight_sample.take(shards, thetas)
        sample = [(shard, saved.get(shard, values).clone()) for shard, values in taken]
    elif writable:
        sample = weight_sample.take(shards, thetas)
    else:
        sample = average.sample_packer.take(shards, thetas)
    return state | {weight_sample.GROUP: sample}


def write(folder: Path, record: Record, tensors: Groups) -> None:
    """Write a state inside a folder that is being staged. A collective."""
    pieces = {name: [LazyShard.of(*pair) for pair in pairs] for name, pairs in tensors.items()}
    for name in pieces.keys() - {weight_sample.GROUP}:
        pieces[name] = [*map(assembly.finite, pieces[name])]
    store.write(folder, KIND, pieces, vars(record))


def replace_folder(target: Path, record: Record, tensors: Groups) -> None:
    """Write a state to `target` atomically. It may replace only another state. A collective."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
        for entry in target.iterdir() if ranks.rank() == 0 and target.exists() else ():
            if entry.name != store.MANIFEST and not entry.match("rank-[0-9]*.*"):
                raise CheckpointError(
                    f"{target} holds {entry.name}, which saving there would delete. Give the state "
                    f"a folder of its own, such as {target / 'bema_state'}."
                )
    with atomic.staged(target) as staging:
        write(staging, record, tensors)


def averages_in(folder: Path) -> AverageSet:
    """The settings of the state in `folder`. A collective."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
        return settings(store.Store(atomic.readable(folder), KIND).meta)[0]


def settings(meta: Mapping[str, Any], weights: str = "bema") -> tuple[AverageSet, Progress]:
    """Read the `Record` of any release. `weights` are those that the caller will ask for."""
    record = Record(**meta)
    config = {"method": "bema"} | record.config  # the oldest states name no method
    step, origin = record.progress["step"], record.progress["origin"]
    companion = record.companion
    # BEMA with a power average is the state of "auto". Beside another method, the power average
    # can still be read by its name.
    if companion and (config["method"] == "bema" or weights == "power"):
        config = config | {"method": "auto", "gamma": companion["gamma"]}
    averages = AverageSet.from_json(config, for_adapter=record.for_adapter)
    origins = record.origins
    if origins is None:
        origins = {method.key: origin for method in averages.methods if origin is not None}
        origins |= {"power": companion["origin"]} if companion else {}
    fit = Fit(step, Choice.from_json(record.fit)) if record.fit else None
    return averages, Progress(step, origins, fit, record.run)


class PendingState:
    """A saved state that all ranks have checked against `average`. `apply` takes it over."""

    @classmethod
    def from_folder(cls, average: AverageState, folder: Path) -> "PendingState":
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
            saved = store.Store(atomic.readable(folder), KIND)
        return cls(average, saved)

    def __init__(self, average: AverageState, saved: SavedTensors) -> None:
        folder = saved.folder
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
            averages, self._progress = settings(saved.meta)
            if changes := average.averages.changes_since(averages):
                raise CheckpointError(
                    f"The BEMA settings differ from those saved in {folder}: {'; '.join(changes)}. "
                    f"Use the saved ones to go on with that average."
                )
            self._keys = {key for keys in saved.tensors.values() for key in keys}
            average.follow_model(self._keys)

        origins, kept = self._progress.origins, [m.key for m in average.averages.methods]
        self._progress.origins = {key: origins[key] for key in kept if key in origins}
        if self._progress.origins != origins:
            self._progress.fit = None  # it may mix in an average that this run drops

        self.engine_step = Record(**saved.meta).engine_step
        self._average, self._restore = average, PendingLoad(saved)
        self._names = average.averages.started(self._progress)
        targets = groups(average, self._names, average.adapter.masters())
        for name in self._names:
            self._restore.check(name, (pair for pair in targets[name] if pair[0].key in self._keys))
        self._sample, fits = self._read_sample(saved)

        # The state may lack a tensor that was frozen in the saved run. That is believed only if
        # the model has that run's weights, and no tied weight could be stored under another name.
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
            lacking = {s.key for some in average.adapter.shards for s in some} - self._keys
            if self._names and lacking and (not fits or average.adapter.splits_ties):
                raise CheckpointError(
                    f"{folder} is from another model: it has no {min(lacking)}. If that was only "
                    f"frozen in the saved run, restore the weights before the state."
                )

    def _read_sample(self, saved: SavedTensors) -> tuple[dict[Shard, torch.Tensor], bool]:
        """This rank's part of the weight sample, and whether the model matches it on all ranks."""
        if weight_sample.GROUP not in saved.tensors:  # the first release kept none
            return {}, False
        adapter = self._average.adapter
        taken = weight_sample.take(adapter.shards, adapter.masters())
        stored = {shard: values.clone() for shard, values in taken if shard.key in self._keys}
        load = PendingLoad(saved)
        load.check(weight_sample.GROUP, stored.items())
        load.apply()
        [differs] = ranks.all_reduce_max([not weight_sample.matches(taken, stored)])
        return stored, not differs

    def apply(self) -> None:
        """Take over the state. A tensor that it lacks was frozen, so its average is its value."""
        average = self._average
        try:
            self._restore.apply()
        except CheckpointError as error:  # on all ranks, whose state is now partly overwritten
            average.restart(Progress(average.progress.step))
            raise type(error)(f"{error} The average in memory starts again.") from error
        average.statistics.keep_only(self._keys if self._names else ())
        thetas = with_tensors(average.adapter.shards, average.adapter.masters())
        for name in self._names:
            states = with_tensors(average.adapter.shards, average.state[name])
            for (shard, state), (_, theta) in zip(states, thetas, strict=True):
                if shard.key not in self._keys:
                    shard.view(state).copy_(shard.view(theta.detach()))
        average.restart(self._progress, self._sample)
