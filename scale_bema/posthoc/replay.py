"""Averaging a run that is over: each block of weights is taken through all its checkpoints."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import kernels
from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.blend import THETA, THETA0
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.export.record import ExportRecord
from scale_bema.export.source_files import complete, copy_model_files, local_folder
from scale_bema.export.tensors import lazy
from scale_bema.export.weights import Weights
from scale_bema.posthoc import output
from scale_bema.posthoc.export import Wanted, export_checkpoint
from scale_bema.posthoc.history import History, open_history
from scale_bema.posthoc.inputs import TRAINER_STATE, Inputs, find_inputs, named_step
from scale_bema.posthoc.output import Options
from scale_bema.posthoc.recipe import Recipe, make_recipe
from scale_bema.posthoc.stored import states_in
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, TensorSpec

_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|pkl|distcp)(\.index\.json)?")
STRIP = 1 << 21
"""Elements that go through the checkpoints together. Few, so the allocator reuses their memory."""


@dataclass(frozen=True)
class Request:
    paths: Sequence[Path]
    """A run's folder, or several checkpoints."""
    target: Path
    settings: Mapping[str, Any]
    """The flags that were given for the average. Without `update_freq`, every checkpoint counts."""
    options: Options
    last_step: int | None = None


def average_checkpoints(
    request: Request, say: Callable[[str], None], advance: Callable[[float], None]
) -> ExportRecord:
    """Write the average and return its record. `advance` gets each further fraction done."""
    inputs = find_inputs(request.paths, request.last_step, request.options.allow_pickle)
    _check_target(request, inputs)
    for line in inputs.notes:
        say(line)
    end, settings, options = max(inputs.folders), request.settings, request.options
    if _takes_stored_average(request, inputs):
        say("The run kept an average. To merge its live weights instead, name a --method.")
        choice, others = Choice(shrink=settings.get("shrink")), [*inputs.folders.values()]
        wanted = Wanted(choice, settings.get("gamma"), others=others)
        return export_checkpoint(inputs.folders[end], request.target, wanted, options, say)

    recipe, initial = make_recipe(inputs, settings), settings.get("initial")
    used = sorted({*recipe.updates, end})
    history = open_history(inputs, used, recipe.origin, initial, options, say)
    if history.origin:
        say(f"θ₀ is {initial or history.origin.path}.")
    for line in recipe.notes:
        say(line)
    last = history.checkpoints[end]
    passes = 2 if last.kind == "megatron" and options.format == "both" else 1
    replay = _Replay(history, recipe, lambda fraction: advance(fraction / passes))
    averaged = {key: replay.averaged(key, options.dtype) for key in history.averaged}

    def write_files(folder: Path) -> None:
        if last.kind == "safetensors" and last.path.is_dir():
            copy_model_files(last.path, folder, _other_files(last.path))
        history.layout.write_files(folder)
        complete(folder, local_folder(initial))

    result = replace(last, tensors=last.tensors | averaged)
    layout = replace(history.layout, write_files=write_files)
    output.write(request.target, result, layout, recipe.record, options)
    return recipe.record


def _takes_stored_average(request: Request, inputs: Inputs) -> bool:
    """It has seen every step, and so is better than any merge of a few checkpoints."""
    if inputs.why_no_steps or not request.settings.keys() <= {"gamma", "shrink"}:
        return False
    states = states_in(inputs.folders[max(inputs.folders)], request.options.allow_pickle)
    return any(state.tensors for state in states)


def _other_files(folder: Path) -> list[Path]:
    """All but weights and training state: a class of one's own may read any of them."""
    others = []
    for entry in folder.iterdir():
        files = [path for path in (entry, *entry.rglob("*")) if path.is_file()]
        is_weights = any(_TENSOR_FILE.fullmatch(path.name) for path in files)
        if not (
            is_weights or entry.name.startswith(".") or entry.name in (TRAINER_STATE, "latest")
        ):
            others += files
    return others


def _check_target(request: Request, inputs: Inputs) -> None:
    target = request.target.resolve()
    folders = inputs.folders.values()
    numbered = {_unnumbered(folder) for folder in folders if named_step(folder) is not None}
    # Before the advice to delete the target, which would lose an input.
    for folder in filter(None, [*request.paths, *folders, request.settings.get("initial")]):
        if target.exists() and Path(folder).resolve().is_relative_to(target):
            raise InputError(
                f"{request.target} is or holds the input {folder}. Choose another --output_dir."
            )
    if named_step(target) is not None and _unnumbered(target) in numbered:
        raise InputError(f"{request.target} would pass for a checkpoint. Choose another name.")
    output.check_new(request.target)


def _unnumbered(folder: Path) -> Path:
    return folder.parent.resolve() / re.sub("[0-9]+", "N", folder.name)


class _Replay:
    def __init__(self, history: History, recipe: Recipe, advance: Callable[[float], None]) -> None:
        self._history, self._recipe, self._advance = history, recipe, advance
        self._state_names = {update.state for due in recipe.updates.values() for update in due}
        if history.origin:
            self._state_names.add(THETA0)
        self._last = history.checkpoints[max(history.checkpoints)].tensors
        elements = sum(self._last[key].shard.numel for key in history.averaged)
        self._work = max(1, elements * len(history.checkpoints))

    def averaged(self, key: str, dtype: torch.dtype | None) -> LazyShard:
        spec = TensorSpec(self._last[key].shard.shape, dtype or self._last[key].dtype)
        return assembly.finite(lazy(key, spec, partial(self._block, key, spec.dtype)))

    def _block(self, key: str, dtype: torch.dtype, region: Region) -> torch.Tensor:
        if not region:
            return self._strip(key, region)
        rows, *inner = region
        values = torch.empty([part.stop - part.start for part in region], dtype=dtype)
        start = rows.start
        for part in values.split(max(1, STRIP // values[0].numel())):
            part.copy_(self._strip(key, (slice(start, start := start + len(part)), *inner)))
        return values

    def _strip(self, key: str, region: Region) -> torch.Tensor:
        origin, result = self._history.origin, self._recipe.result
        if origin:
            first = origin.tensors[key].read(region)
            if origin.kind == "safetensors":
                # A wider model was rounded when training loaded it, and that is no movement.
                first = first.to(self._last[key].dtype)
        else:  # the first update has β = 1, and replaces this
            first = torch.zeros([part.stop - part.start for part in region])
        state = {name: first.to(torch.float32, copy=True) for name in self._state_names}
        for step, source in self._history.checkpoints.items():
            state[THETA] = _at_most_fp32(source.tensors[key].read(region))
            for update in self._recipe.updates.get(step, ()):
                terms = [[state[term]] for term in update.target.terms]
                states, masters = [state[update.state]], [state[THETA]]
                kernels.update(states, terms, update.alpha, update.beta, masters)
            self._advance(state[THETA].numel() / self._work)
        values = kernels.blend([state[term] for term in result.terms], *result.alphas)
        if not values.sum().isfinite():
            for source in filter(None, [origin, *self._history.checkpoints.values()]):
                _check_finite(source, key, region)
        return values


def _at_most_fp32(values: torch.Tensor) -> torch.Tensor:
    """The kernels widen narrower values themselves, a chunk at a time."""
    return values.float() if values.dtype is torch.float64 else values


def _check_finite(source: Weights, key: str, region: Region) -> None:
    if not source.tensors[key].read(region).isfinite().all():
        raise NonFiniteError(
            f"{key} holds NaN or infinity in {source.path}, so nothing was written. If "
            f"training diverged, end the average before that with --last_step or a shorter list."
        )
