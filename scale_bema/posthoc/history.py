"""Opening the checkpoints that are averaged, and θ₀, and checking that they match."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from scale_bema.errors import CheckpointError, InputError, UnsupportedError
from scale_bema.export.conversion import rearranged
from scale_bema.export.libraries import meta_model
from scale_bema.export.reader import TRAINER_STATE, ModelFolder
from scale_bema.export.tensors import live_spec, placeholders
from scale_bema.posthoc.architecture import Architecture
from scale_bema.posthoc.formats import trainer
from scale_bema.posthoc.inputs import NAME, Inputs
from scale_bema.posthoc.sharded import (
    Folder,
    ReadOptions,
    ShardedCheckpoint,
    choose_layout,
    open_folder,
)
from scale_bema.sharding.shard import LazyShard, TensorSpec
from scale_bema.text import first_few

_FAULTS_SHOWN = 10
_WITHOUT_ORIGIN = "`--method power`, without --shrink, needs no θ₀."
# Equal tensors mean other weights if one of these differs.
_ADAPTER_SCALE = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


@dataclass(frozen=True)
class Source:
    """A folder, read by the names that the last checkpoint uses."""

    model: Folder
    renamed: Mapping[str, str]

    def piece(self, key: str) -> LazyShard:
        return self.model.piece(self.renamed.get(key, key))


@dataclass(frozen=True)
class History:
    origin: Source | None
    """θ₀, if it is needed."""
    checkpoints: Mapping[int, Source]
    """Those after θ₀, by step and in order."""
    averaged: Collection[str]
    """The parameters. Any other tensor is the last checkpoint's."""


def open_history(
    inputs: Inputs,
    used: Collection[int],
    start: int | None,
    initial: str | None,
    options: ReadOptions,
    say: Callable[[str], None],
) -> History:
    """Check the `used` checkpoints. With a `start`, also θ₀: `initial`, or else that checkpoint."""
    models = _open_all(inputs, used, options)
    last = models[max(models)]
    if "quantization_config" in last.config:
        raise UnsupportedError(f"{last.folder} is quantised, and its weights cannot be averaged.")
    origin = None if start is None else _open_origin(inputs, start, initial, last, options)
    folders = [*filter(None, [origin, *models.values()])]
    choose_layout(folders, options, say)

    skeleton = meta_model(last.config)
    if skeleton is not None:
        _use_disk_layout(skeleton, folders)
    elif isinstance(last, ModelFolder) and not last.is_adapter:
        say("Transformers does not know this model's class, so buffers are told by their names.")
    architecture = Architecture() if skeleton is None else Architecture.of(skeleton)
    if isinstance(last, ShardedCheckpoint):
        architecture = replace(
            architecture, buffers={*architecture.buffers, *last.contents.buffers}
        )
    matcher = _Matcher(last, architecture)
    sources, faults = {}, {}
    for step, model in models.items():
        try:
            sources[step] = matcher.match(model, may_hold_more=False)
        except CheckpointError as error:
            faults[step] = str(error)
    if faults:
        raise CheckpointError(_listed(faults, inputs))
    if origin is None:
        return History(None, sources, matcher.averaged)
    try:
        return History(matcher.match(origin, may_hold_more=True), sources, matcher.averaged)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It cannot be θ₀. {_ways(last, used)}") from None


def _use_disk_layout(skeleton: Any, folders: Iterable[Folder]) -> None:
    """Convert the folders that have the names of the model in memory, such as fused experts."""
    in_memory = placeholders({key: live_spec(t) for key, t in skeleton.state_dict().items()})
    only_in_memory = in_memory.keys() - rearranged(skeleton, in_memory).keys()
    for folder in folders:
        keys = folder.specs().keys()
        if keys & only_in_memory and keys <= in_memory.keys():
            folder.convert(partial(rearranged, skeleton))


def _open_origin(
    inputs: Inputs, start: int, initial: str | None, last: Folder, options: ReadOptions
) -> Folder:
    if initial is not None:
        is_folder = Path(initial).is_dir()
        return open_folder(Path(initial), options) if is_folder else ModelFolder.find(initial)
    if start in inputs.folders:
        return open_folder(inputs.folders[start], options)
    if start:
        raise InputError(
            f"--update_after {start} takes θ₀ from {inputs.name(start)}, which is not there. "
            f"{inputs.nearest(start)} {_WITHOUT_ORIGIN}"
        )
    by_our_trainer = isinstance(last, ShardedCheckpoint) and last.shards.kind == "trainer"
    if by_our_trainer and not last.is_adapter and (model := trainer.initial_model(last.folder)):
        return ModelFolder(model)
    raise InputError(f"There is no {inputs.name(0)} to take θ₀ from. {_ways(last, inputs.folders)}")


def _open_all(inputs: Inputs, used: Collection[int], options: ReadOptions) -> dict[int, Folder]:
    folders = {step: inputs.folders[step] for step in used}
    models, faults = {}, {}
    for step, folder in folders.items():
        try:
            models[step] = open_folder(folder, options)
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

    def __init__(self, last: Folder, architecture: Architecture) -> None:
        self._last, self._specs, self._architecture = last, last.specs(), architecture
        self.averaged = {
            key: spec
            for key, spec in self._specs.items()
            if spec.dtype.is_floating_point and not architecture.is_buffer(key)
        }
        if not self.averaged:
            raise InputError(f"{last.folder} has no floating-point parameters to average.")

    def match(self, model: Folder, *, may_hold_more: bool) -> Source:
        def mismatch(how: str) -> CheckpointError:
            return CheckpointError(
                f"{model.folder} does not match {self._last.folder.name}: {how}."
            )

        if model.is_adapter != self._last.is_adapter:
            raise mismatch(f"it holds {'an adapter' if model.is_adapter else 'a whole model'}")
        for name in _ADAPTER_SCALE if model.is_adapter else ():
            theirs, ours = model.config.get(name), self._last.config.get(name)
            if (theirs or None) != (ours or None):
                raise mismatch(f"its {name} is {theirs}, not {ours}")
        specs = model.specs()
        names = {key: self._find(key, specs) for key in self.averaged}
        if missing := [key for key, name in names.items() if name is None]:
            raise mismatch(f"it lacks {first_few(missing, 3)}")
        for key, (shape, _) in self.averaged.items():
            found = specs[names[key] or key]
            if found.shape != shape:
                raise mismatch(f"its {names[key]} has shape {found.shape}, not {shape}")
            if not found.dtype.is_floating_point or found.dtype.itemsize == 1:
                raise mismatch(f"its {names[key]} is quantised to {found.dtype}")
        if not may_hold_more:
            more = [
                key
                for key, spec in specs.items()
                if spec.dtype.is_floating_point and self._find(key, self._specs) is None
            ]
            if more := [key for key in more if not self._architecture.is_buffer(key)]:
                raise mismatch(f"it also has {first_few(more, 3)}")
        return Source(model, {key: name for key, name in names.items() if name and name != key})

    def _find(self, key: str, specs: Mapping[str, TensorSpec]) -> str | None:
        return next((name for name in self._architecture.spellings(key) if name in specs), None)


def _ways(last: Folder, found: Collection[int]) -> str:
    """How to come by a θ₀."""
    if last.is_adapter:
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
