"""Opening the checkpoints that are averaged, and θ₀, and checking that they match."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import CheckpointError, InputError, UnsupportedError
from scale_bema.export.conversion import rearranged
from scale_bema.export.libraries import meta_model
from scale_bema.export.model_format import ADAPTER
from scale_bema.export.tensors import (
    Tensors,
    blocks,
    first_row,
    live_spec,
    placeholders,
    read_whole,
)
from scale_bema.export.weights import Weights, open_weights
from scale_bema.export.weights.base import kind_of
from scale_bema.export.weights.model_folder import fetch
from scale_bema.posthoc import layout as trainer
from scale_bema.posthoc import megatron_names
from scale_bema.posthoc.inputs import NAME, TRAINER_STATE, Inputs
from scale_bema.posthoc.layout import Layout, layout_of, transformers_config
from scale_bema.posthoc.output import Options
from scale_bema.posthoc.stored import states_in
from scale_bema.sharding.shard import LazyShard
from scale_bema.text import first_few

# JOINED posthoc.architecture:
# What a weights file does not say: which tensors are buffers, and which names mean the same.

# BatchNorm's statistics, and the biases with which routers balance their experts.
_USUAL_BUFFERS = frozenset(
    {"running_mean", "running_var", "e_score_correction_bias", "expert_bias"}
)
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Architecture:
    """The defaults are for a model whose class is not known."""

    buffers: Collection[str] = _USUAL_BUFFERS
    """Whole names, and last parts of names."""
    ties: Mapping[str, list[str]] = field(default_factory=dict)
    prefix: str = ""
    """What a model with a head puts before the names of its base model."""

    @classmethod
    def of(cls, model: Any) -> "Architecture":
        """From a Transformers model, which needs no weights."""
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        # Transformers renames some modules as it loads, which leaves a name's last part alone.
        endings = set(map(_ending, buffers)) - {_ending(same[0]) for same in names.values()}
        return cls(
            buffers | endings | _USUAL_BUFFERS,
            {name: same for same in names.values() if len(same) > 1 for name in same},
            f"{model.base_model_prefix}.",
        )

    def is_buffer(self, key: str) -> bool:
        return key in self.buffers or _ending(key) in self.buffers

    def spellings(self, key: str) -> Iterator[str]:
        """The names under which another folder may hold this tensor, the likeliest first."""
        for name in (key, *self.ties.get(key, ())):
            for moved in (name, name.removeprefix(self.prefix), self.prefix + name):
                yield moved
                for new, old in _OLD_NAMES.items():
                    yield moved.replace(new, old)
                    yield moved.replace(old, new)


def is_mask_or_direction(versions: Sequence[LazyShard]) -> bool:
    """Whether one tensor is a mask in every checkpoint, or a unit vector. A mean would be neither.

    It tells such buffers by their values, where no class names them. The newest version is last.
    """
    newest = versions[-1]
    if newest.shard.numel < 2:
        return False
    if newest.shard.numel == max(newest.shard.shape):
        tolerance = max(torch.finfo(newest.dtype).eps / 2, 1e-5)
        if all(
            abs(read_whole(each).double().norm() - 1) <= tolerance for each in reversed(versions)
        ):
            return True
    # Nearly every weight fails on its first row. A tensor of only zeros or only ones may be any.
    row = first_row(newest)
    if not _has_mask_values(row) or all((newest.read(b) == row[0]).all() for b in blocks(newest)):
        return False
    return all(_has_mask_values(each.read(b)) for each in versions for b in blocks(each))


def _has_mask_values(values: torch.Tensor) -> bool:
    return bool(((values == 0) | (values == 1) | (values == -torch.inf)).all())


def _ending(key: str) -> str:
    return key.rpartition(".")[2]


# JOINED posthoc.history:
# Opening the checkpoints that are averaged, and θ₀, and checking that they match.

_FAULTS_SHOWN = 10
_WITHOUT_ORIGIN = "`--method power`, without --shrink, needs no θ₀."
# Equal tensors mean other weights if one of these differs.
_ADAPTER_SCALE = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


@dataclass(frozen=True)
class History:
    """All have the averaged tensors under the last checkpoint's names."""

    origin: Weights | None
    """θ₀, if it is needed."""
    checkpoints: Mapping[int, Weights]
    """Those after θ₀, by step and in order."""
    averaged: Collection[str]
    """The parameters. Any other tensor is the last checkpoint's."""
    layout: Layout
    """From those names to the result."""


def open_history(
    inputs: Inputs,
    used: Collection[int],
    start: int | None,
    initial: str | None,
    options: Options,
    say: Callable[[str], None],
) -> History:
    """Check the `used` checkpoints. With a `start`, also θ₀: `initial`, or else that checkpoint."""
    opened = _open_all(inputs, used, options)
    last = opened[max(opened)]
    if "quantization_config" in last.config:
        raise UnsupportedError(f"{last.path} is quantised, and its weights cannot be averaged.")
    origins = [] if start is None else [_open_origin(inputs, start, initial, last, options)]
    models, layout = _under_one_set_of_names([*origins, *opened.values()], options, say)

    skeleton = None if last.kind == "megatron" else meta_model(layout.config)
    architecture = Architecture()
    if skeleton is not None:
        architecture, models = Architecture.of(skeleton), _in_disk_layout(skeleton, models)
    last = models[-1]
    architecture = replace(architecture, buffers={*architecture.buffers, *(last.buffers or ())})
    matcher = _Matcher(last, architecture)
    checkpoints, faults = {}, {}
    for step, model in zip(opened, models[len(origins) :], strict=True):
        try:
            checkpoints[step] = matcher.match(model, may_hold_more=False)
        except CheckpointError as error:
            faults[step] = str(error)
    if faults:
        raise CheckpointError(_listed(faults, inputs))
    averaged = set(matcher.averaged)
    if skeleton is None and last.buffers is None:
        tensors = [model.tensors for model in checkpoints.values()]
        kept = [key for key in matcher.averaged if is_mask_or_direction([t[key] for t in tensors])]
        if kept:
            say(f"Masks and unit vectors are the last checkpoint's: {first_few(kept, 3)}.")
        averaged -= set(kept)
    try:
        origin = matcher.match(models[0], may_hold_more=True) if origins else None
    except CheckpointError as error:
        raise CheckpointError(f"{error} It cannot be θ₀. {_ways(last, used)}") from None
    return History(origin, checkpoints, averaged, layout)


def _under_one_set_of_names(
    models: list[Weights], options: Options, say: Callable[[str], None]
) -> tuple[list[Weights], Layout]:
    """Megatron's names stay, for a result that it can load. Any others become the export's."""
    last = models[-1]
    newest = next((model for model in reversed(models) if not model.is_model_folder), last)
    state = next(states_in(newest.path, options.allow_pickle), None)
    fits = state and (newest.kind == "megatron" or state.tensors.keys() <= newest.tensors.keys())
    homes = [model.path for model in reversed(models)]
    layout = layout_of(newest, state.plan if state and fits else None, options.hf_config, homes)
    if newest.kind != "safetensors":
        say(f"Reading {newest.description}.")
    for note in layout.notes:
        say(note)

    def converted(model: Weights) -> Weights:
        if last.kind == "megatron" and model.is_model_folder:
            config = transformers_config(model.config)
            return replace(
                model, tensors=megatron_names.from_hf(config, last.tensors, model.tensors)
            )
        if last.kind == "megatron":
            return replace(model, tensors=megatron_names.padded_like(last.tensors, model.tensors))
        if model.is_model_folder or (model.kind == "safetensors" and newest.kind != "safetensors"):
            return model
        try:
            tensors = layout.convert(model.tensors)
        except InputError as error:
            raise CheckpointError(f"{model.path} does not match {newest.path}. {error}") from None
        reads = {id(model.tensors[key].read) for key in model.buffers or () if key in model.tensors}
        buffers = model.buffers and {key for key, t in tensors.items() if id(t.read) in reads}
        config = model.config or layout.config
        return replace(model, tensors=tensors, buffers=buffers, stem=layout.stem, config=config)

    models = [*map(converted, models)]
    if last.kind == "megatron":
        return models, layout
    return models, replace(layout if newest is last else layout_of(last, None, None), convert=dict)


def _in_disk_layout(skeleton: Any, models: Iterable[Weights]) -> list[Weights]:
    """Convert the folders that have the names of the model in memory, such as fused experts."""
    in_memory = placeholders({key: live_spec(t) for key, t in skeleton.state_dict().items()})
    only_in_memory = in_memory.keys() - rearranged(skeleton, in_memory).keys()
    return [
        replace(model, tensors=rearranged(skeleton, model.tensors))
        if model.tensors.keys() & only_in_memory and model.tensors.keys() <= in_memory.keys()
        else model
        for model in models
    ]


def _open(path: Path, options: Options) -> Weights:
    return open_weights(path, allow_pickle=options.allow_pickle, model_key=options.model_key)


def _open_origin(
    inputs: Inputs, start: int, initial: str | None, last: Weights, options: Options
) -> Weights:
    if initial is not None:
        path = fetch(initial, weights=True)
        # A published model has no wrapper for --model_key to name.
        return open_weights(path) if kind_of(path) == "safetensors" else _open(path, options)
    if start in inputs.folders:
        return _open(inputs.folders[start], options)
    if start:
        raise InputError(
            f"--update_after {start} takes θ₀ from {inputs.name(start)}, which is not there. "
            f"{inputs.nearest(start)} {_WITHOUT_ORIGIN}"
        )
    is_our_whole_model = last.kind == "trainer" and last.stem != ADAPTER
    if is_our_whole_model and (model := trainer.initial_model(TrainerCheckpoint.open(last.path))):
        return open_weights(model)
    raise InputError(f"There is no {inputs.name(0)} to take θ₀ from. {_ways(last, inputs.folders)}")


def _open_all(inputs: Inputs, used: Collection[int], options: Options) -> dict[int, Weights]:
    folders = {step: inputs.folders[step] for step in used}
    models, faults = {}, {}
    for step, folder in folders.items():
        try:
            models[step] = _open(folder, options)
        except CheckpointError as error:
            faults[step] = str(error)
    # Whole weights are enough of the others. The last one also gives its config and tokenizer.
    *earlier, last = inputs.folders
    by_trainer = earlier and (inputs.folders[earlier[-1]] / TRAINER_STATE).exists()
    is_checkpoint = last in models and NAME.fullmatch(folders[last].name)
    if by_trainer and is_checkpoint and not (folders[last] / TRAINER_STATE).exists():
        faults[last] = f"{folders[last]} is incomplete: it has no {TRAINER_STATE}."
    if faults:
        good = [step for step in folders if step not in faults]
        hint = ""
        if good and not inputs.root:
            hint = " To average the others, leave what is named here out of the list."
        elif good and good[-1] < min(faults):
            hint = f" To end before that, pass --last_step {good[-1]}."
        elif good:
            hint = " To average the others, move each checkpoint named here out of the folder."
        raise CheckpointError(_listed(faults, inputs) + hint)
    return models


class _Matcher:
    """Finds the last checkpoint's parameters in other folders."""

    def __init__(self, last: Weights, architecture: Architecture) -> None:
        self._last, self._architecture = last, architecture
        self.averaged = [key for key in last.tensors if self._is_parameter(key, last.tensors)]
        if not self.averaged:
            raise InputError(f"{last.path} has no floating-point parameters to average.")

    def match(self, model: Weights, *, may_hold_more: bool) -> Weights:
        def mismatch(how: str) -> CheckpointError:
            return CheckpointError(f"{model.path} does not match {self._last.path.name}: {how}.")

        last, tensors, is_adapter = self._last, model.tensors, model.stem == ADAPTER
        if is_adapter != (last.stem == ADAPTER):
            raise mismatch(f"it holds {'an adapter' if is_adapter else 'a whole model'}")
        for setting in _ADAPTER_SCALE if is_adapter else ():
            theirs, ours = model.config.get(setting), last.config.get(setting)
            if (theirs or None) != (ours or None):
                raise mismatch(f"its {setting} is {theirs}, not {ours}")
        names = {key: name for key in self.averaged if (name := self._find(key, tensors))}
        if missing := [key for key in self.averaged if key not in names]:
            raise mismatch(f"it lacks {first_few(missing, 3)}")
        for key, name in names.items():
            found, shape = tensors[name], last.tensors[key].shard.shape
            if found.shard.shape != shape:
                raise mismatch(f"its {name} has shape {found.shard.shape}, not {shape}")
            if not found.dtype.is_floating_point or found.dtype.itemsize == 1:
                raise mismatch(f"its {name} is quantised to {found.dtype}")
        parameters = (key for key in tensors if self._is_parameter(key, tensors))
        more = [key for key in parameters if self._find(key, last.tensors) is None]
        if more and not may_hold_more:
            raise mismatch(f"it also has {first_few(more, 3)}")
        return replace(model, tensors=tensors | {key: tensors[name] for key, name in names.items()})

    def _is_parameter(self, key: str, tensors: Tensors) -> bool:
        return tensors[key].dtype.is_floating_point and not self._architecture.is_buffer(key)

    def _find(self, key: str, tensors: Tensors) -> str | None:
        return next((name for name in self._architecture.spellings(key) if name in tensors), None)


def _ways(last: Weights, found: Collection[int]) -> str:
    """How to come by a θ₀."""
    if last.stem == ADAPTER:
        way = (
            "--initial must name the adapter as it was before the first step, and not the base "
            "model: LoRA's A starts random. Repeat the run's set-up with its seed, and call "
            "`trainer.save_model(DIR)` in place of `train()`."
        )
    else:
        way = "--initial must name the model as it was before the first step, with any new head."
    if len(found) > 1:
        way += f" Or start the average at the first checkpoint: --update_after {min(found)}."
    return f"{way} {_WITHOUT_ORIGIN}"


def _listed(faults: Mapping[int, str], inputs: Inputs) -> str:
    lines = [faults[step] for step in sorted(faults)]
    if len(lines) > _FAULTS_SHOWN:
        rest = ", ".join(map(str, sorted(faults)[_FAULTS_SHOWN:]))
        keys = "places in the list" if inputs.why_no_steps else "steps"
        lines[_FAULTS_SHOWN:] = [f"The checkpoints at these {keys} cannot be used either: {rest}."]
    return "\n".join(lines)
