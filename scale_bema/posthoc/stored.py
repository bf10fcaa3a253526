"""Finding the hook's state in anybody's checkpoint, and the weights that it was saved with.

A checkpoint may hold several models, such as a teacher and a student. The weights of a state are
those that have its names and shapes, and the sample of values that the hook saved with it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import weight_sample
from scale_bema.checkpoint.store import MANIFEST, Store
from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import CheckpointError, UnsupportedError
from scale_bema.export.config_files import settings_in
from scale_bema.export.libraries import check_known, meta_model
from scale_bema.export.model_format import ADAPTER
from scale_bema.export.plan import ExportPlan
from scale_bema.export.tensors import Tensors, blocks, first_row, spec_of
from scale_bema.export.weights import Weights, all_weights, open_weights, pickled_dicts, stores
from scale_bema.export.weights.base import find_shards, kind_of, locate, pickles_in
from scale_bema.file_names import AVERAGE_STATE, CALLBACK_STATE
from scale_bema.hook import saved_state, state_dict
from scale_bema.posthoc import megatron_names
from scale_bema.posthoc.layout import layout_of, transformers_config
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import LazyShard, Region

_COMPARED_TENSORS = 32
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default\b")

Align = Callable[[Tensors], Tensors]
"""Gives a state's tensors the names and shapes that the checkpoint's weights have."""


@dataclass(frozen=True)
class StoredState:
    path: Path
    meta: Mapping[str, Any]
    groups: Mapping[str, Tensors]
    """The tensors of each average, such as "power", and those of the weight sample."""

    @property
    def step(self) -> int:
        return self.meta["progress"]["step"]

    @property
    def plan(self) -> ExportPlan | None:
        """None in the states of earlier releases."""
        return ExportPlan(**self.meta["export"]) if self.meta.get("export") else None

    @property
    def tensors(self) -> Tensors:
        """One average's tensors. All have the same names and shapes. Empty before they start."""
        return next((some for name, some in self.groups.items() if name != weight_sample.GROUP), {})


def states_in(checkpoint: Path, allow_pickle: bool) -> Iterator[StoredState]:
    """The states from `bema.save`, or if there are none, those from `bema.state_dict()`."""
    folders = state_folders(checkpoint)
    if kind_of(checkpoint) == "trainer":
        saved = TrainerCheckpoint.open(checkpoint)
        folders = [saved.average_folder()] if saved.run.bema else []
    for folder in folders:
        store = Store(folder, saved_state.KIND)
        yield StoredState(folder, store.meta, {n: stores.group(store, n) for n in store.tensors})
    for pickled in () if folders else pickled_dicts(checkpoint, allow_pickle):
        from scale_bema.export.weights.state_dicts import average_prefixes

        yield from (_from_state_dict(pickled, prefix) for prefix in average_prefixes(pickled))


def state_folders(checkpoint: Path) -> list[Path]:
    """The folders from `bema.save`: `checkpoint` itself, those in it, and those in a ZeRO tag."""
    return [
        manifest.parent
        for levels in ("", "[!.]*/", "*/[!.]*/")
        for manifest in sorted(checkpoint.glob(levels + MANIFEST))
        if manifest.parent.name in (AVERAGE_STATE, CALLBACK_STATE)
        or settings_in(manifest).get("format") == saved_state.KIND
    ]


def _from_state_dict(saved: Any, prefix: str) -> StoredState:
    state_dict.check_version(saved.value(f"{prefix}version"))

    def under(start: str) -> Tensors:
        tensors = saved.tensors(key for key in saved.specs if key.startswith(start))
        return {plain_name(key.removeprefix(start)): tensor for key, tensor in tensors.items()}

    meta = json.loads(saved.value(f"{prefix}meta"))
    averages, progress = saved_state.settings(meta, "power")
    if progress.step != saved.value(f"{prefix}step"):
        raise CheckpointError(
            f"{saved.path} holds a BEMA state dict that was taken some steps before it was saved."
        )
    names = *averages.started(progress), weight_sample.GROUP
    groups = {name: under(f"{prefix}tensors.{name}.") for name in names}
    return StoredState(saved.path, meta, groups)


def why_no_state(checkpoint: Path, allow_pickle: bool) -> str:
    if location := locate(checkpoint):
        location.check_allowed(allow_pickle)
    if pickles_in(checkpoint) and not allow_pickle:
        return f"{checkpoint} holds no BEMA state, unless in a pickle, which needs --allow_pickle."
    return (
        f"{checkpoint} holds no BEMA state: its run had no hook or no --bema, or saved only the "
        f"model there."
    )


def weights_of(
    state: StoredState,
    checkpoint: Path,
    allow_pickle: bool,
    hf_config: str | None,
    model_key: str | None,
) -> tuple[Weights, Align]:
    """The weights in `checkpoint` that have the state's tensors and its weight sample."""
    fault = "holds no weights with the state's names and shapes"
    # If the user named the state's own folder, the weights may be in its parent.
    for folder in (checkpoint, checkpoint.parent) if checkpoint == state.path else (checkpoint,):
        if location := locate(folder):
            location.check_allowed(allow_pickle)
        for found in all_weights(folder, allow_pickle, model_key):
            for weights, align in _alignments(state, found, hf_config):
                aligned = align(state.tensors)
                shapes = {key: tensor.shard.shape for key, tensor in weights.tensors.items()}
                has_all = all(shapes.get(key) == t.shard.shape for key, t in aligned.items())
                if not has_all or (state.tensors and not aligned):
                    continue
                if _has_weight_sample(state, weights, aligned):
                    weights = _for_export(state, weights, align, allow_pickle)
                    return _at_hook_precision(state, weights), align
                fault = "holds other weights than the state's"
    if model_key:
        fault += f" under --model_key {model_key}. `scale-bema average --method` needs no state"
    elif pickles_in(checkpoint) and not allow_pickle:
        fault += ", unless in a pickle, which needs --allow_pickle"
    raise CheckpointError(f"{state.path} is a BEMA state, but its checkpoint {fault}.")


def _alignments(
    state: StoredState, weights: Weights, hf_config: str | None
) -> Iterator[tuple[Weights, Align]]:
    """Each way in which the names of `weights` may relate to the state's."""
    plan = state.plan
    if weights.is_model_folder:
        plans = [plan] if plan else _possible_plans(state, weights)
        yield from ((weights, each.convert) for each in plans)
        return

    # The hook may have been attached to a part of what was saved, or to what DDP wraps.
    last = next(reversed(state.tensors), None)
    prefixes = [k.removesuffix(last) for k in weights.tensors if last and k.endswith(f".{last}")]
    for prefix in ("", *prefixes):
        inner = weights.under(prefix)
        # safetensors keeps one name of a tied tensor, and not always the first.
        ties = plan.ties.items() if plan else ()
        tied = {first: inner.tensors[name] for name, first in ties if name in inner.tensors}
        yield replace(inner, tensors=tied | inner.tensors), dict

    # If `attach` was given an `hf_config`, a Megatron model's state has the Hugging Face names.
    has_other_names = not megatron_names.used_in(state.tensors)
    is_renamed = megatron_names.used_in(weights.tensors) and has_other_names
    if is_renamed and (settings := layout_of(weights, plan, hf_config).config):
        config = transformers_config(settings)
        yield weights, partial(megatron_names.from_hf, config, weights.tensors)


def _possible_plans(state: StoredState, weights: Weights) -> Iterator[ExportPlan]:
    """The renamings that `save_pretrained` may have made, for a state that has no export plan."""
    if weights.stem == ADAPTER:
        for prefix in ("", "base_model.model."):
            names = {key: [prefix + _ADAPTER_NAME.sub("", key)] for key in state.tensors}
            yield ExportPlan(renamed=names)
        return
    yield ExportPlan()
    if meta_model(weights.config):
        yield ExportPlan(rearranges=True, files={"config.json": json.dumps(weights.config)})


def _has_weight_sample(state: StoredState, weights: Weights, aligned: Tensors) -> bool:
    """Compare the first values of a few tensors, skipping any that were split or joined."""
    saved = state.groups.get(weight_sample.GROUP, {})
    keys = {id(tensor.read): key for key, tensor in state.tensors.items() if key in saved}
    same = [(saved[keys[id(t.read)]], name) for name, t in aligned.items() if id(t.read) in keys]
    sample = same[:: 1 + len(same) // _COMPARED_TENSORS]
    taken = [(s.shard, first_row(weights.tensors[name])[: s.shard.numel]) for s, name in sample]
    return weight_sample.matches(taken, {s.shard: first_row(s) for s, _ in sample})


def _for_export(state: StoredState, weights: Weights, align: Align, allow_pickle: bool) -> Weights:
    """`weights` with fp32 masters if the checkpoint has them, and with tied tensors only once."""
    plan, tensors = state.plan, weights.tensors
    if weights.kind == "trainer":
        return weights
    if weights.is_model_folder:
        if not plan and (skeleton := meta_model(weights.config)):
            check_known(state.tensors, skeleton.state_dict().keys(), type(skeleton).__name__)
        masters = align(_masters_beside(state, weights.path, allow_pickle))
        precise = {key: tensors[key]._replace(read=master.read) for key, master in masters.items()}
        return replace(weights, tensors=tensors | precise)
    if not plan:
        return replace(weights, tensors=_without_ties(tensors, align(state.tensors)))
    if lacking := [key for key in plan.untrained if key not in tensors]:
        raise CheckpointError(
            f"{weights.path} was saved without {lacking[0]}, which is not trained but is a part of "
            f"the model."
        )
    return replace(weights, tensors={k: t for k, t in tensors.items() if k not in plan.ties})


def _masters_beside(state: StoredState, folder: Path, allow_pickle: bool) -> Tensors:
    """DeepSpeed's fp32 masters, which Transformers saves beside its own 16-bit weights."""
    shards = find_shards(folder)
    if shards and (shards.kind == "store" or (shards.kind == "zero" and allow_pickle)):
        with suppress(UnsupportedError):
            tag = shards.path.parent if shards.kind == "store" else shards.path
            masters = open_weights(tag, allow_pickle=allow_pickle).tensors
            return {
                k: masters[k]._replace(dtype=torch.float32) for k in state.tensors if k in masters
            }
    return {}


def _without_ties(tensors: Tensors, trained: Tensors) -> Tensors:
    """Drop the copies of trained tensors, for a state that does not record its ties.

    Loading a tie's second name would overwrite the average with the live values.
    """

    def signature(tensor: LazyShard) -> tuple[object, ...]:
        return spec_of(tensor), first_row(tensor).numpy().tobytes()

    def is_copy(one: LazyShard, other: LazyShard) -> bool:
        """Constant tensors do not count: two norms that are still all ones need not be tied."""
        pairs = ((one.read(block).float(), other.read(block).float()) for block in blocks(one))
        return all(torch.equal(a, b) and a.min() < a.max() for a, b in pairs)

    others = {key: tensor for key, tensor in tensors.items() if key not in trained}
    specs = set(map(spec_of, others.values()))
    twins = {signature(tensors[k]): tensors[k] for k in trained if spec_of(tensors[k]) in specs}
    tied = {k for k, t in others.items() if (twin := twins.get(signature(t))) and is_copy(t, twin)}
    return {key: tensor for key, tensor in tensors.items() if key not in tied}


def _at_hook_precision(state: StoredState, weights: Weights) -> Weights:
    """Round the masters if the hook averaged the working weights, since a blend uses both."""
    if not state.meta.get("follows_working_weights"):
        return weights

    def read(tensor: LazyShard, region: Region) -> torch.Tensor:
        return tensor.read(region).to(tensor.dtype)

    rounded = {key: t._replace(read=partial(read, t)) for key, t in weights.tensors.items()}
    return replace(weights, tensors=rounded, description="the working weights, as the hook did")
