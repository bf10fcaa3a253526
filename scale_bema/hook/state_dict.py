"""The average as a `state_dict`, whose entries docs/development.md describes.

It holds views of the state, so `torch.distributed.checkpoint` (DCP) saves and loads it in place.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from scale_bema.averaging.average_set import Progress
from scale_bema.averaging.state import AverageState
from scale_bema.averaging.weight_sample import GROUP
from scale_bema.callers import called_by
from scale_bema.checkpoint.local_parts import LocalParts
from scale_bema.checkpoint.saver import Groups
from scale_bema.checkpoint.store.reader import describe_extra_tensor
from scale_bema.errors import CheckpointError
from scale_bema.hook import saved_state
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import LazyShard, Shard, TensorSpec

VERSION = 1

_ENTRIES = {"version", "meta", "step", "names"}
_SHARDED_ADVICE = "Save a sharded state with `torch.distributed.checkpoint` or `bema.save`."


def is_sharded(shards: Iterable[Iterable[Shard]]) -> bool:
    """Whether any rank holds less than all of the state. A collective."""
    mine = [shard for some in shards for shard in some]
    [total] = ranks.all_reduce_sum([sum(shard.numel for shard in mine if shard.owned)])
    [is_partial] = ranks.all_reduce_max([sum(shard.numel for shard in mine) < total])
    return bool(is_partial)


def build(
    average: AverageState, thetas: Sequence[torch.Tensor], *, sharded: bool
) -> dict[str, Any]:
    """Views of the state. The entries are the same at every step, so that a load can fill them."""
    groups = _entries(average, thetas)
    trained = {shard.key for some in average.adapter.shards for shard in some}
    # Replicas have the same weights, but norm statistics of their own, of which rank 0's are saved.
    replicated = set() if sharded else trained
    return {
        "version": VERSION,
        "meta": _meta(average),
        "step": average.step_tensor,
        "names": json.dumps(sorted(trained)),
        "tensors": {name: _by_key(pairs, replicated) for name, pairs in groups.items()},
    }


def load(average: AverageState, state: Mapping[str, Any]) -> None:
    """Take over `state`, once every rank has found all that it needs there."""
    source = _StateDictTensors(state)
    # DCP hands back the very dict that `build` gave it, after reading into its views.
    in_place = state["step"] is average.step_tensor
    if in_place and average.progress.origin is None and state["meta"] == _meta(average):
        average.restart(Progress(average.progress.step))  # DCP found no state, and allowed that
        return
    try:
        source.check_names(state["names"])
        pending = saved_state.PendingState(average, source)
    except CheckpointError as error:
        if not in_place:
            raise
        # The old state is overwritten, so there is nothing to go back to.
        average.restart(Progress(average.progress.step))
        raise CheckpointError(f"{error} The average in memory starts again.") from error
    pending.apply()


def check_version(version: int) -> None:
    if version != VERSION:
        raise CheckpointError(
            f"The state dict has format version {version}, and this release reads version "
            f"{VERSION}. Upgrade scale_bema."
        )


def _meta(average: AverageState) -> str:
    return json.dumps(vars(saved_state.Record.of(average)))


def _entries(average: AverageState, thetas: Sequence[torch.Tensor]) -> Groups:
    """All of the state, or while DCP loads, the entries that its checkpoint has.

    DCP would refuse the whole checkpoint if we asked for an entry that it lacks. And it would skip
    the state of a tensor that is frozen here but was trained there, unless we ask for that.
    """
    names = average.averages.state_names
    if not (saved := _saved_by_dcp(names)):
        return saved_state.groups(average, names, thetas)
    average.follow_model({key for _, key in saved})
    groups = saved_state.groups(average, names, average.adapter.masters())
    return {
        name: [(shard, tensor) for shard, tensor in pairs if (name, shard.key) in saved]
        for name, pairs in groups.items()
    }


def _saved_by_dcp(names: Sequence[str]) -> set[tuple[str, str]]:
    """The group and key of each tensor of the state in the checkpoint that DCP is loading."""
    if not (loading := called_by("torch.distributed.checkpoint.state_dict_loader", "load")):
        return set()
    try:
        entries = loading.f_locals["storage_reader"].read_metadata().state_dict_metadata
    except Exception:  # DCP reads it next, and reports that on all ranks
        return set()
    found = ((n, e.partition(f"tensors.{n}.")[2]) for n in (*names, GROUP) for e in entries)
    return {(name, key) for name, key in found if key}


def _by_key(
    pairs: Iterable[tuple[Shard, torch.Tensor]], replicated: set[str]
) -> dict[str, torch.Tensor]:
    """A plain tensor where this rank holds all of one, and else `LocalParts`.

    `replicated` are the keys of which every rank has the same, whole tensor.
    """
    views: dict[str, dict[Shard, torch.Tensor]] = defaultdict(dict)
    for shard, local in pairs:
        views[shard.key][shard] = shard.view(local)
    tensors = {}
    for key, parts in views.items():
        first = next(iter(parts))
        if first.size == first.shape and (first.owned or key in replicated) and not first.padded:
            tensors[key] = parts[first]
        else:
            by_offset = {shard.offset: view for shard, view in parts.items()}
            owned = [shard.offset for shard in parts if shard.owned]
            tensors[key] = LocalParts(first.shape, by_offset, owned, first.padded)
    return tensors


class _StateDictTensors:
    """A state dict, read like a store."""

    folder = "BEMA's state dict"

    def __init__(self, state: Mapping[str, Any]) -> None:
        with ranks.raise_on_all_ranks(CheckpointError, "Reading BEMA's state dict"):
            if not isinstance(state, Mapping) or not state.keys() >= _ENTRIES:
                raise CheckpointError("`load_state_dict` takes what `bema.state_dict()` gives.")
            check_version(state["version"])
            self.meta = json.loads(state["meta"])
            if (step := self.meta["progress"]["step"]) != int(state["step"]):
                raise CheckpointError(
                    f"The state dict of step {step} has moved on with the run, because like "
                    f"torch's own it holds views. Keep `copy.deepcopy(bema.state_dict())` instead."
                )
            self._tensors = state.get("tensors", {})
            mine = {
                group: {key: TensorSpec(tuple(t.shape), t.dtype) for key, t in tensors.items()}
                for group, tensors in self._tensors.items()
            }
        # Like a store's index, `tensors` lists what any rank has.
        merged: dict[str, dict[str, TensorSpec]] = {}
        steps = set()
        for their_step, theirs in ranks.gather_object((step, mine)):
            steps.add(their_step)
            for group, specs in theirs.items():
                merged.setdefault(group, {}).update(specs)
        self.tensors, steps = ranks.broadcast_object((merged, steps))
        if len(steps) > 1:
            raise CheckpointError(f"The ranks' state dicts are of different steps: {steps}.")

    def check_names(self, names: str) -> None:
        """DCP reads only the entries that it is given, and would drop a frozen tensor's state."""
        found = {key for tensors in self.tensors.values() for key in tensors}
        with ranks.raise_on_all_ranks(CheckpointError, "Reading BEMA's state dict"):
            if missing := sorted(set(json.loads(names)) - found):
                raise CheckpointError(describe_extra_tensor(self.folder, missing[0]))

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        tensor = self._tensors.get(group, {}).get(shard.key)
        if tensor is None:
            raise CheckpointError(
                f"The state dict has no {shard.key}: it is from another model, or holds only "
                f"another rank's part. {_SHARDED_ADVICE}"
            )
        whole = Shard.whole(shard.key, tensor.shape)
        first_dim = 1 if shard.padded else 0
        if whole.shape[first_dim:] != shard.shape[first_dim:]:
            raise CheckpointError(
                f"The state dict is from another model: {shard.key} has shape {whole.shape} there "
                f"and {shard.shape} here."
            )
        parts = tensor.parts if isinstance(tensor, LocalParts) else {whole.offset: tensor}
        pieces = [
            LazyShard.of(Shard(shard.key, whole.shape, offset, tuple(part.shape)), part)
            for offset, part in parts.items()
        ]
        if sum(shard.overlap_numel(p.shard) for p in pieces) < shard.overlap_numel(whole):
            raise CheckpointError(
                f"The state dict holds only another rank's part of {shard.key}, and rank "
                f"{ranks.rank()} needs its own. {_SHARDED_ADVICE}"
            )
        return pieces
