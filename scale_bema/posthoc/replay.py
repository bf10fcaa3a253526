"""Averaging a run that is over: each block of weights is taken through all its checkpoints."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import kernels
from scale_bema.averaging.blend import THETA, THETA0
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.export.adapter_files import DIFFUSERS_LORA
from scale_bema.export.json_files import edited
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord
from scale_bema.export.source_files import complete, local_folder
from scale_bema.export.writer import MAX_FILE_BYTES, export
from scale_bema.posthoc.formats.step import named_step
from scale_bema.posthoc.history import History, Source, open_history
from scale_bema.posthoc.inputs import Inputs, find_inputs
from scale_bema.posthoc.recipe import Recipe, make_recipe
from scale_bema.posthoc.sharded import ReadOptions, ShardedCheckpoint
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region

STRIP = 1 << 21
"""Elements that go through the checkpoints together. Few, so the allocator reuses their memory."""


@dataclass(frozen=True)
class Request:
    paths: Sequence[Path]
    """A run's folder, or several checkpoints."""
    target: Path
    settings: Mapping[str, Any]
    """The flags that were given for the average. Without `update_freq`, every checkpoint counts."""
    last_step: int | None = None
    max_file_bytes: int = MAX_FILE_BYTES
    dtype: str | None = None
    """Of the averaged parameters. The default is the one that each has in the model."""
    options: ReadOptions = field(default_factory=ReadOptions)


def average_checkpoints(
    request: Request, say: Callable[[str], None], advance: Callable[[float], None]
) -> ExportRecord:
    """Write the average and return its record. `advance` gets each further fraction done."""
    inputs = find_inputs(request.paths, request.last_step, request.options.allow_pickle)
    _check_target(request, inputs)
    for line in inputs.notes:
        say(line)
    recipe = make_recipe(inputs, request.settings)
    end, initial = max(inputs.folders), request.settings.get("initial")
    used = sorted({*recipe.updates, end})
    history = open_history(inputs, used, recipe.origin, initial, request.options, say)
    if history.origin:
        say(f"θ₀ is {initial or history.origin.model.folder}.")
    for line in recipe.notes:
        say(line)

    replay = _Replay(history, recipe, advance)
    last = history.checkpoints[end].model
    dtype = getattr(torch, request.dtype) if request.dtype else None
    pieces = [
        replay.averaged(last.piece(key), dtype) if key in history.averaged else last.piece(key)
        for key in last.specs()
    ]

    def write_extras(folder: Path, weights_dtype: torch.dtype) -> None:
        last.copy_extras(folder)
        if dtype or isinstance(last, ShardedCheckpoint):
            with edited(folder / "config.json") as config:  # `from_pretrained` loads in this dtype
                for key in {"dtype", *config.keys() & {"torch_dtype"}}:
                    config[key] = str(weights_dtype).removeprefix("torch.")
        complete(folder, local_folder(last.config.get("base_model_name_or_path") or initial))

    for_diffusers = last.is_adapter and (last.folder / DIFFUSERS_LORA).exists()
    model_format = ModelFormat(last.stem, write_extras=write_extras, diffusers_lora=for_diffusers)
    export(request.target, pieces, model_format, recipe.record, request.max_file_bytes)
    return recipe.record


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
    if target.exists() and (not target.is_dir() or any(target.glob("*"))):
        raise InputError(
            f"{request.target} exists and is not an empty folder. Delete it, or choose another "
            f"--output_dir."
        )


def _unnumbered(folder: Path) -> Path:
    return folder.parent.resolve() / re.sub("[0-9]+", "N", folder.name)


class _Replay:
    def __init__(self, history: History, recipe: Recipe, advance: Callable[[float], None]) -> None:
        self._history, self._recipe, self._advance = history, recipe, advance
        self._state_names = {update.state for due in recipe.updates.values() for update in due}
        if history.origin:
            self._state_names.add(THETA0)
        last = history.checkpoints[max(history.checkpoints)]
        elements = sum(last.piece(key).shard.numel for key in history.averaged)
        self._work = max(1, elements * len(history.checkpoints))

    def averaged(self, live: LazyShard, dtype: torch.dtype | None) -> LazyShard:
        dtype = dtype or live.dtype
        return assembly.finite(LazyShard(live.shard, dtype, partial(self._block, live, dtype)))

    def _block(self, live: LazyShard, dtype: torch.dtype, region: Region) -> torch.Tensor:
        if not region:
            return self._strip(live, region)
        rows, *inner = region
        values = torch.empty([part.stop - part.start for part in region], dtype=dtype)
        start = rows.start
        for part in values.split(max(1, STRIP // values[0].numel())):
            part.copy_(self._strip(live, (slice(start, start := start + len(part)), *inner)))
        return values

    def _strip(self, live: LazyShard, region: Region) -> torch.Tensor:
        key, origin, result = live.shard.key, self._history.origin, self._recipe.result
        if origin:
            first = origin.piece(key).read(region)
            if not isinstance(origin.model, ShardedCheckpoint):
                # A wider model was rounded when training loaded it, and that is no movement.
                first = first.to(live.dtype)
        else:  # the first update has β = 1, and replaces this
            first = torch.zeros([part.stop - part.start for part in region])
        state = {name: first.to(torch.float32, copy=True) for name in self._state_names}
        for step, source in self._history.checkpoints.items():
            state[THETA] = _at_most_fp32(source.piece(key).read(region))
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


def _check_finite(source: Source, key: str, region: Region) -> None:
    if not source.piece(key).read(region).isfinite().all():
        raise NonFiniteError(
            f"{key} holds NaN or infinity in {source.model.folder}, so nothing was written. If "
            f"training diverged, end the average before that with --last_step or a shorter list."
        )
