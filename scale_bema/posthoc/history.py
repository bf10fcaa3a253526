"""The `checkpoint-N` folders of a Transformers run: which ones count, and whether they match."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from scale_bema.errors import CheckpointError, InputError, UnsupportedError
from scale_bema.export.reader import TRAINER_STATE, ModelFolder
from scale_bema.file_names import CHECKPOINTS
from scale_bema.posthoc.architecture import Architecture
from scale_bema.run_folder import steps
from scale_bema.sharding.shard import LazyShard, TensorSpec
from scale_bema.text import first_few

NAME = re.compile(r"checkpoint-([0-9]{1,18})")

_FAULTS_SHOWN = 10
# Equal tensors mean other weights if one of these differs.
_ADAPTER_SCALE = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


@dataclass(frozen=True)
class Source:
    """A folder, read by the names that the last checkpoint uses."""

    model: ModelFolder
    renamed: Mapping[str, str]

    def piece(self, key: str) -> LazyShard:
        return self.model.piece(self.renamed.get(key, key))


@dataclass(frozen=True)
class History:
    origin: Source
    """θ₀"""
    checkpoints: Mapping[int, Source]
    """Those after θ₀, by step and in order."""
    averaged: Collection[str]
    """The parameters. Any other tensor is the last checkpoint's."""


def list_checkpoints(root: Path, last_step: int | None) -> dict[int, Path]:
    """By step and in order."""
    try:
        paths = sorted(root.iterdir())
    except OSError as error:
        raise InputError(f"{root} cannot be read as a folder: {error.strerror}.") from None
    found: dict[int, Path] = {}
    for path in paths:
        match = NAME.fullmatch(path.name)
        if match and not path.is_file() and found.setdefault(int(match[1]), path) != path:
            raise InputError(f"{found[int(match[1])]} and {path} are the same step. Keep one.")
    if not found:
        hint = ""
        if NAME.fullmatch(root.resolve().name):
            hint = " Name the folder above it."
        elif steps.checkpoints(root) or steps.checkpoints(root / CHECKPOINTS):
            hint = " It is from scale_bema's trainer, whose averages `scale-bema export` writes."
        raise InputError(f"{root} has no checkpoint-N folders.{hint}")
    if last_step is not None and last_step not in found:
        raise InputError(f"{root} has no checkpoint-{last_step}. {_nearest(found, last_step)}")
    return {step: found[step] for step in sorted(found) if last_step is None or step <= last_step}


def open_history(
    folders: Mapping[int, Path],
    used: Collection[int],
    start: int,
    initial: str | None,
    say: Callable[[str], None],
) -> History:
    """Check the `used` checkpoints, and θ₀: `initial`, or else the checkpoint at step `start`."""
    models = _open_all({step: folders[step] for step in used})
    last = models[max(models)]
    if "quantization_config" in last.config:
        raise UnsupportedError(f"{last.folder} is quantised, and its weights cannot be averaged.")
    if initial is None and start not in folders:
        if start:
            raise InputError(
                f"--update_after {start} takes θ₀ from checkpoint-{start}, which is not there. "
                f"{_nearest(folders, start)}"
            )
        raise InputError(f"There is no checkpoint-0 to take θ₀ from. {_ways(last, folders)}")
    origin = ModelFolder(folders[start]) if initial is None else ModelFolder.find(initial)

    architecture = Architecture.of(last.config)
    if architecture is None and not last.is_adapter:
        say("Transformers does not know this model's class, so buffers are told by their names.")
    matcher = _Matcher(last, architecture or Architecture())
    sources, faults = {}, {}
    for step, model in models.items():
        try:
            sources[step] = matcher.match(model, may_hold_more=False)
        except CheckpointError as error:
            faults[step] = str(error)
    if faults:
        raise CheckpointError(_listed(faults))
    try:
        return History(matcher.match(origin, may_hold_more=True), sources, matcher.averaged)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It cannot be θ₀. {_ways(last, used)}") from None


def _open_all(folders: Mapping[int, Path]) -> dict[int, ModelFolder]:
    models, faults = {}, {}
    for step, folder in folders.items():
        try:
            models[step] = ModelFolder(folder)
        except CheckpointError as error:
            faults[step] = str(error)
    # Whole weights are enough of the others. The last one also gives its config and tokenizer.
    *earlier, last = folders
    by_trainer = earlier and (folders[earlier[-1]] / TRAINER_STATE).exists()
    if by_trainer and last in models and not (folders[last] / TRAINER_STATE).exists():
        faults[last] = f"{folders[last]} is incomplete: it has no {TRAINER_STATE}."
    if faults:
        good = [step for step in folders if step not in faults]
        hint = ""
        if good and good[-1] < min(faults):
            hint = f" To end before that, pass --last_step {good[-1]}."
        elif good:
            hint = " To average the others, move what is named here out of the folder."
        raise CheckpointError(_listed(faults) + hint)
    return models


class _Matcher:
    """Finds the last checkpoint's parameters in other folders."""

    def __init__(self, last: ModelFolder, architecture: Architecture) -> None:
        self._last, self._specs, self._architecture = last, last.specs(), architecture
        self.averaged = {
            key: spec
            for key, spec in self._specs.items()
            if spec.dtype.is_floating_point and not architecture.is_buffer(key)
        }
        if not self.averaged:
            raise InputError(f"{last.folder} has no floating-point parameters to average.")

    def match(self, model: ModelFolder, *, may_hold_more: bool) -> Source:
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


def _ways(last: ModelFolder, found: Collection[int]) -> str:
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
    return way


def _nearest(found: Collection[int], step: int) -> str:
    return f"The nearest is checkpoint-{min(found, key=lambda other: abs(other - step))}."


def _listed(faults: Mapping[int, str]) -> str:
    lines = [faults[step] for step in sorted(faults)]
    if len(lines) > _FAULTS_SHOWN:
        rest = ", ".join(map(str, sorted(faults)[_FAULTS_SHOWN:]))
        lines[_FAULTS_SHOWN:] = [f"The checkpoints at these steps cannot be used either: {rest}."]
    return "\n".join(lines)
