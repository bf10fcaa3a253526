"""Opening the checkpoints that `scale-bema average` merges, and θ₀, and checking that they match.

They may come from different tools and layouts, so all are given the last checkpoint's names. A
weights file does not say which of its tensors are buffers or tied. Where there is a config, the
model's class is built without weights to find out.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
    aliases,
    blocks,
    first_row,
    placeholders_of,
    read_whole,
)
from scale_bema.export.weights import Weights, open_weights
from scale_bema.export.weights.base import kind_of
from scale_bema.export.weights.model_folder import fetch
from scale_bema.posthoc import megatron_names
from scale_bema.posthoc.inputs import TRANSFORMERS_CHECKPOINT, TRANSFORMERS_STATE, Inputs, Say
from scale_bema.posthoc.layout import Layout, initial_model, layout_of, transformers_config
from scale_bema.posthoc.output import Options
from scale_bema.posthoc.recipe import Recipe
from scale_bema.posthoc.stored import states_in
from scale_bema.sharding.shard import LazyShard
from scale_bema.text import first_few

# BatchNorm's statistics, and the biases with which routers balance their experts.
_USUAL_BUFFERS = ("running_mean", "running_var", "e_score_correction_bias", "expert_bias")
# The names in early BERT checkpoints, which Transformers still loads.
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
# Adapters can be averaged only if they agree on these settings, which scale their tensors.
_ADAPTER_SCALE = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")

_FAULTS_SHOWN = 10
_WITHOUT_ORIGIN = "`--method power`, without --shrink, needs no θ₀."


@dataclass(frozen=True)
class History:
    """A run's opened checkpoints, which all have the `parameters` under the same names."""

    origin: Weights | None
    """θ₀, if it is needed."""
    checkpoints: Mapping[int, Weights]
    """The checkpoints after θ₀, by step and in order."""
    parameters: Collection[str]
    """The tensors to average. All others are copied from the last checkpoint."""
    layout: Layout
    """Converts the tensors to the result's names, and writes its other files."""

    @property
    def last(self) -> Weights:
        return self.checkpoints[max(self.checkpoints)]


def open_history(
    inputs: Inputs, recipe: Recipe, initial: str | None, options: Options, say: Say
) -> History:
    """Open and check all that `recipe` reads. `initial` is the value of `--initial`."""
    steps = sorted({*recipe.updates, max(inputs.checkpoints)})
    models = _open_checkpoints(inputs, steps, options)
    if "quantization_config" in models[-1].config:
        raise UnsupportedError(
            f"{models[-1].path} is quantised, and its weights cannot be averaged."
        )
    if recipe.origin is not None:
        models.insert(0, _open_origin(inputs, recipe.origin, initial, models[-1], options))

    models, layout = _with_common_names(models, options, say)
    skeleton = None if models[-1].kind == "megatron" else meta_model(layout.config)
    if skeleton is not None:
        models = _in_disk_layout(skeleton, models)
    last = models[-1]
    matcher = _Matcher(last, skeleton)
    checkpoints, faults = {}, {}
    for step, model in zip(steps, models[-len(steps) :], strict=True):
        try:
            checkpoints[step] = matcher.match(model, may_hold_more=False)
        except CheckpointError as error:
            faults[step] = str(error)
    if faults:
        raise CheckpointError(_describe_faults(faults, inputs))

    parameters = set(matcher.parameters)
    if skeleton is None and last.buffers is None:  # buffers must be recognised by their values
        tensors = [model.tensors for model in checkpoints.values()]
        kept = [k for k in matcher.parameters if _is_mask_or_unit_vector([t[k] for t in tensors])]
        if kept:
            say(f"Masks and unit vectors are the last checkpoint's: {first_few(kept, 3)}.")
        parameters -= set(kept)
    try:
        origin = None if recipe.origin is None else matcher.match(models[0], may_hold_more=True)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It cannot be θ₀. {_origin_advice(last, steps)}") from None
    return History(origin, checkpoints, parameters, layout)


def _open(path: Path, options: Options) -> Weights:
    return open_weights(path, allow_pickle=options.allow_pickle, model_key=options.model_key)


def _open_checkpoints(inputs: Inputs, steps: Sequence[int], options: Options) -> list[Weights]:
    """The error names every damaged checkpoint, so that one round of repairs is enough."""
    models, faults = [], {}
    for step in steps:
        try:
            models.append(_open(inputs.checkpoints[step], options))
        except CheckpointError as error:
            faults[step] = str(error)
    # The last checkpoint also supplies the config and tokenizer, so all of it must be there.
    *earlier, last = inputs.checkpoints.values()
    is_from_transformers = earlier and (earlier[-1] / TRANSFORMERS_STATE).exists()
    is_checkpoint = TRANSFORMERS_CHECKPOINT.fullmatch(last.name)
    if is_from_transformers and is_checkpoint and not (last / TRANSFORMERS_STATE).exists():
        faults.setdefault(steps[-1], f"{last} is incomplete: it has no {TRANSFORMERS_STATE}.")
    if not faults:
        return models

    good = [step for step in steps if step not in faults]
    if not good:
        advice = ""
    elif not inputs.run:
        advice = " To average the others, leave what is named here out of the list."
    elif good[-1] < min(faults):
        advice = f" To end before that, pass --last_step {good[-1]}."
    else:
        advice = " To average the others, move each checkpoint named here out of the folder."
    raise CheckpointError(_describe_faults(faults, inputs) + advice)


def _describe_faults(faults: Mapping[int, str], inputs: Inputs) -> str:
    lines = [faults[step] for step in sorted(faults)]
    if len(lines) > _FAULTS_SHOWN:
        rest = ", ".join(map(str, sorted(faults)[_FAULTS_SHOWN:]))
        keys = "places in the list" if inputs.why_no_steps else "steps"
        lines[_FAULTS_SHOWN:] = [f"The checkpoints at these {keys} cannot be used either: {rest}."]
    return "\n".join(lines)


def _open_origin(
    inputs: Inputs, start: int, initial: str | None, last: Weights, options: Options
) -> Weights:
    """θ₀ is `initial`, or else the checkpoint of step `start`, or else our trainer's `--model`."""
    if initial is not None:
        path = fetch(initial, weights=True)
        # A published model has no wrapper for --model_key to name.
        return open_weights(path) if kind_of(path) == "safetensors" else _open(path, options)
    if start in inputs.checkpoints:
        return _open(inputs.checkpoints[start], options)
    if start:
        raise InputError(
            f"--update_after {start} takes θ₀ from {inputs.name(start)}, which is not there. "
            f"{inputs.nearest(start)} {_WITHOUT_ORIGIN}"
        )
    is_our_whole_model = last.kind == "trainer" and last.stem != ADAPTER
    if is_our_whole_model and (model := initial_model(TrainerCheckpoint.open(last.path))):
        return open_weights(model)
    advice = _origin_advice(last, inputs.checkpoints)
    raise InputError(f"There is no {inputs.name(0)} to take θ₀ from. {advice}")


def _origin_advice(last: Weights, steps: Collection[int]) -> str:
    if last.stem == ADAPTER:
        advice = (
            "--initial must name the adapter as it was before the first step, and not the base "
            "model: LoRA's A starts random. Repeat the run's set-up with its seed, and call "
            "`trainer.save_model(DIR)` in place of `train()`."
        )
    else:
        advice = "--initial must name the model as it was before the first step, with any new head."
    if len(steps) > 1:
        advice += f" Or start the average at the first checkpoint: --update_after {min(steps)}."
    return f"{advice} {_WITHOUT_ORIGIN}"


def _with_common_names(
    models: list[Weights], options: Options, say: Say
) -> tuple[list[Weights], Layout]:
    """Give all models the export's names, or Megatron's if it wrote the last checkpoint."""
    last = models[-1]
    # Model folders have the export's names already. The newest of the others shows how to convert.
    newest = next((model for model in reversed(models) if not model.is_model_folder), last)
    state = next(states_in(newest.path, options.allow_pickle), None)
    fits = state and (newest.kind == "megatron" or state.tensors.keys() <= newest.tensors.keys())
    folders = [model.path for model in reversed(models)]
    layout = layout_of(newest, state.plan if state and fits else None, options.hf_config, folders)
    if newest.kind != "safetensors":
        say(f"Reading {newest.description}.")
    for note in layout.notes:
        say(note)

    if last.kind == "megatron":
        return [_with_megatron_names(model, last) for model in models], layout
    models = [_with_export_names(model, newest, layout) for model in models]
    if newest is not last:  # the result's files are always the last checkpoint's
        layout = layout_of(last, None, None)
    return models, replace(layout, convert=dict)


def _with_megatron_names(model: Weights, last: Weights) -> Weights:
    if model.is_model_folder:
        config = transformers_config(model.config)
        return replace(model, tensors=megatron_names.from_hf(config, last.tensors, model.tensors))
    return replace(model, tensors=megatron_names.padded_like(last.tensors, model.tensors))


def _with_export_names(model: Weights, newest: Weights, layout: Layout) -> Weights:
    if model.is_model_folder or (model.kind == "safetensors" and newest.kind != "safetensors"):
        return model
    try:
        tensors = layout.convert(model.tensors)
    except InputError as error:
        raise CheckpointError(f"{model.path} does not match {newest.path}. {error}") from None
    # A renamed tensor keeps its `read`, so that identifies the buffers under their new names.
    reads = {id(model.tensors[key].read) for key in model.buffers or () if key in model.tensors}
    buffers = model.buffers and {key for key, t in tensors.items() if id(t.read) in reads}
    config = model.config or layout.config
    return replace(model, tensors=tensors, buffers=buffers, stem=layout.stem, config=config)


def _in_disk_layout(skeleton: Any, models: Iterable[Weights]) -> list[Weights]:
    """Convert the checkpoints that were saved in the in-memory layout, as with fused experts."""
    in_memory = placeholders_of(skeleton.state_dict())
    only_in_memory = in_memory.keys() - rearranged(skeleton, in_memory).keys()
    return [
        replace(model, tensors=rearranged(skeleton, model.tensors))
        if model.tensors.keys() & only_in_memory and model.tensors.keys() <= in_memory.keys()
        else model
        for model in models
    ]


class _Matcher:
    """Finds the last checkpoint's parameters in other checkpoints."""

    def __init__(self, last: Weights, skeleton: Any) -> None:
        """`skeleton` is the Transformers model without weights, or None."""
        self._last = last
        self._buffers = {*_USUAL_BUFFERS, *(last.buffers or ())}
        """Buffers' full names, or their last components, such as `running_mean`."""
        self._ties: dict[str, Sequence[str]] = {}
        self._prefix = ""
        """What a model with a head puts before the names of its base model."""
        if skeleton is not None:
            tied = aliases(dict(skeleton.named_parameters(remove_duplicate=False)))
            buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
            # Transformers renames some modules as it loads, which leaves a name's last part alone.
            endings = set(map(_last_component, buffers)) - {
                _last_component(names[0]) for names in tied
            }
            self._buffers |= buffers | endings
            self._ties = {name: names for names in tied for name in names}
            self._prefix = f"{skeleton.base_model_prefix}."
        self.parameters = self._parameters_in(last.tensors)
        if not self.parameters:
            raise InputError(f"{last.path} has no floating-point parameters to average.")

    def match(self, model: Weights, *, may_hold_more: bool) -> Weights:
        """`model`, with its parameters also under the last checkpoint's names."""

        def mismatch(how: str) -> CheckpointError:
            return CheckpointError(f"{model.path} does not match {self._last.path.name}: {how}.")

        last, tensors, is_adapter = self._last, model.tensors, model.stem == ADAPTER
        if is_adapter != (last.stem == ADAPTER):
            raise mismatch(f"it holds {'an adapter' if is_adapter else 'a whole model'}")
        for setting in _ADAPTER_SCALE if is_adapter else ():
            theirs, ours = model.config.get(setting), last.config.get(setting)
            if (theirs or None) != (ours or None):
                raise mismatch(f"its {setting} is {theirs}, not {ours}")
        names = {key: name for key in self.parameters if (name := self._find(key, tensors))}
        if missing := [key for key in self.parameters if key not in names]:
            raise mismatch(f"it lacks {first_few(missing, 3)}")
        for key, name in names.items():
            found, shape = tensors[name], last.tensors[key].shard.shape
            if found.shard.shape != shape:
                raise mismatch(f"its {name} has shape {found.shard.shape}, not {shape}")
            if not found.dtype.is_floating_point or found.dtype.itemsize == 1:
                raise mismatch(f"its {name} is quantised to {found.dtype}")
        more = [key for key in self._parameters_in(tensors) if not self._find(key, last.tensors)]
        if more and not may_hold_more:
            raise mismatch(f"it also has {first_few(more, 3)}")
        return replace(model, tensors=tensors | {key: tensors[name] for key, name in names.items()})

    def _parameters_in(self, tensors: Tensors) -> list[str]:
        return [
            key
            for key, tensor in tensors.items()
            if tensor.dtype.is_floating_point
            and self._buffers.isdisjoint((key, _last_component(key)))
        ]

    def _find(self, key: str, tensors: Tensors) -> str | None:
        return next((name for name in self._spellings(key) if name in tensors), None)

    def _spellings(self, key: str) -> Iterator[str]:
        """The names under which `from_pretrained` would find this tensor, its own first."""
        for name in (key, *self._ties.get(key, ())):
            for moved in (name, name.removeprefix(self._prefix), self._prefix + name):
                yield moved
                for new, old in _OLD_NAMES.items():
                    yield moved.replace(new, old)
                    yield moved.replace(old, new)


def _last_component(key: str) -> str:
    return key.rpartition(".")[2]


def _is_mask_or_unit_vector(versions: Sequence[LazyShard]) -> bool:
    """Whether a tensor is a mask or a unit vector in every checkpoint. A mean would spoil it.

    Pruning and `spectral_norm` keep such buffers. The newest version is last.
    """

    def has_mask_values(values: torch.Tensor) -> bool:
        return bool(((values == 0) | (values == 1) | (values == -torch.inf)).all())

    newest = versions[-1]
    if newest.shard.numel < 2:
        return False
    if newest.shard.numel == max(newest.shard.shape):
        tolerance = max(torch.finfo(newest.dtype).eps / 2, 1e-5)
        norms = (read_whole(version).double().norm() for version in reversed(versions))
        if all(abs(norm - 1) <= tolerance for norm in norms):
            return True
    # Nearly every weight fails on its first row, so the rest is seldom read.
    row = first_row(newest)
    if not has_mask_values(row):
        return False
    # All zeros or all ones is also how biases and norms start.
    if all((newest.read(block) == row[0]).all() for block in blocks(newest)):
        return False
    return all(has_mask_values(each.read(block)) for each in versions for block in blocks(each))
