"""Averaging a run that is over: each block of weights is taken through all its checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import kernels
from scale_bema.averaging.average_set import AverageSet, Progress
from scale_bema.averaging.blend import THETA, Blend, Update
from scale_bema.averaging.choice import Choice
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods.base import Clock
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import MAX_FILE_BYTES, export
from scale_bema.posthoc.history import NAME, History, Source, list_checkpoints, open_history
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region

STRIP = 1 << 21
"""Elements that go through the checkpoints together. Few, so the allocator reuses their memory."""


@dataclass(frozen=True)
class Request:
    root: Path
    target: Path
    settings: Mapping[str, Any]
    """Those of `BEMAConfig` that were given. Without `update_freq`, every checkpoint updates."""
    alpha: float | None = None
    initial: str | None = None
    last_step: int | None = None
    max_file_bytes: int = MAX_FILE_BYTES


def average_checkpoints(
    request: Request, say: Callable[[str], None], advance: Callable[[float], None]
) -> ExportRecord:
    """Write the average and return its record. `advance` gets each further fraction done."""
    _check_target(request)
    folders = list_checkpoints(request.root, request.last_step)
    config, updates = _schedule(request, list(folders))
    start, end = config.update_after, max(folders)
    averages, choice, progress = (
        AverageSet(config),
        Choice(alpha=request.alpha),
        Progress(end, start),
    )
    result = averages.blend(choice, progress)
    history = open_history(folders, sorted({*updates, end}), start, request.initial, say)
    for line in _describe(request.initial or folders[start], start, updates):
        say(line)

    by_step = {
        step: averages.method(choice).updates(Clock(step, start, before))
        for before, step in pairwise([start, *updates])
    }
    replay = _Replay(history, averages.state_names, by_step, result, advance)
    last = history.checkpoints[end].model
    pieces = [
        replay.averaged(last.piece(key)) if key in history.averaged else last.piece(key)
        for key in last.specs()
    ]
    model_format = ModelFormat(
        "adapter_model" if last.is_adapter else "model",
        rename=lambda key: key,
        write_extras=lambda folder, _: last.copy_extras(folder),
    )
    record = replace(ExportRecord.of(averages, choice, progress), checkpoints=updates)
    export(request.target, pieces, model_format, record, request.max_file_bytes)
    return record


def _check_target(request: Request) -> None:
    target = request.target.resolve()
    if NAME.fullmatch(target.name) and target.parent == request.root.resolve():
        raise InputError(f"{request.target} would pass for a checkpoint. Choose another name.")
    if target.exists() and (not target.is_dir() or any(target.glob("*"))):
        raise InputError(
            f"{request.target} exists and is not an empty folder. Delete it, or choose another "
            f"--output_dir."
        )


def _schedule(request: Request, steps: list[int]) -> tuple[BEMAConfig, list[int]]:
    """The settings, and the steps that make an update."""
    start, every = request.settings.get("update_after", 0), request.settings.get("update_freq")
    if start and request.initial is not None:
        raise InputError(
            f"--initial and --update_after {start} both say where θ₀ comes from. Give only one."
        )
    updates = [step for step in steps if step > start and (step - start) % (every or 1) == 0]
    if not updates:
        which = f" at a multiple of {every} steps" if every else ""
        raise InputError(
            f"{request.root} has no checkpoint{which} after step {start}, so there is nothing to "
            f"average. Its last is at step {steps[-1]}."
        )
    # The config checks its schedules at the first update, which it expects after `update_freq`.
    return BEMAConfig(**{"update_freq": updates[0] - start, **request.settings}), updates


def _describe(origin: object, start: int, updates: list[int]) -> list[str]:
    lines = [f"θ₀ is {origin}. {len(updates)} update(s), at steps {updates[0]} to {updates[-1]}."]
    spans = list(pairwise([start, *updates]))
    gaps = sorted(later - earlier for earlier, later in spans)
    earlier, later = max(spans, key=lambda span: span[1] - span[0])
    # A run's last checkpoint often comes early, which is not worth a word.
    if later - earlier > (usual := gaps[min(1, len(gaps) - 1)]):
        lines.append(
            f"There is no checkpoint between steps {earlier} and {later}, though others are "
            f"{usual} apart. Each makes one update, so the average lags more than it would have."
        )
    return lines


class _Replay:
    def __init__(
        self,
        history: History,
        state_names: list[str],
        updates: Mapping[int, list[Update]],
        result: Blend,
        advance: Callable[[float], None],
    ) -> None:
        self._history, self._state_names = history, state_names
        self._updates, self._result = updates, result
        self._advance = advance
        origin = history.origin
        elements = sum(origin.piece(key).shard.numel for key in history.averaged)
        self._work = max(1, elements * len(history.checkpoints))

    def averaged(self, live: LazyShard) -> LazyShard:
        return assembly.finite(live._replace(read=lambda region: self._block(live, region)))

    def _block(self, live: LazyShard, region: Region) -> torch.Tensor:
        if not region:
            return self._strip(live, region)
        rows, *inner = region
        values = torch.empty([part.stop - part.start for part in region], dtype=live.dtype)
        start = rows.start
        for part in values.split(max(1, STRIP // values[0].numel())):
            part.copy_(self._strip(live, (slice(start, start := start + len(part)), *inner)))
        return values

    def _strip(self, live: LazyShard, region: Region) -> torch.Tensor:
        key = live.shard.key
        # A wider θ₀ was rounded when training loaded it, and the rounding is no movement.
        first = self._history.origin.piece(key).read(region).to(live.dtype)
        state = {name: first.to(torch.float32, copy=True) for name in self._state_names}
        for step, source in self._history.checkpoints.items():
            state[THETA] = _at_most_fp32(source.piece(key).read(region))
            for name, target, beta in self._updates.get(step, ()):
                terms = [[state[term]] for term in target.terms]
                kernels.update([state[name]], terms, target.alpha, beta, [state[THETA]])
            self._advance(state[THETA].numel() / self._work)
        values = kernels.blend([state[term] for term in self._result.terms], self._result.alpha)
        if not values.sum().isfinite():
            for source in (self._history.origin, *self._history.checkpoints.values()):
                _check_finite(source, key, region)
        return values


def _at_most_fp32(values: torch.Tensor) -> torch.Tensor:
    """The kernels widen narrower values themselves, a chunk at a time."""
    return values.float() if values.dtype is torch.float64 else values


def _check_finite(source: Source, key: str, region: Region) -> None:
    if not source.piece(key).read(region).isfinite().all():
        raise NonFiniteError(
            f"{key} holds NaN or infinity in {source.model.folder}, so nothing was written. If "
            f"training diverged, end the average before that with --last_step."
        )
