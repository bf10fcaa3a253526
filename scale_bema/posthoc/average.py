"""`scale-bema average`: replaying a run from its checkpoints, one block of weights at a time.

Each block goes through all checkpoints before the next is read, so memory does not grow with the
model or with the number of checkpoints.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging import kernels
from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.blend import THETA, THETA0
from scale_bema.errors import NonFiniteError
from scale_bema.export.earlier_outputs import check_target
from scale_bema.export.record import ExportRecord
from scale_bema.export.source_files import complete_folder, copy_model_files, local_folder
from scale_bema.export.tensors import lazy
from scale_bema.posthoc.export import Wanted, export_checkpoint
from scale_bema.posthoc.history import History, open_history
from scale_bema.posthoc.inputs import TRANSFORMERS_STATE, Say, find_inputs
from scale_bema.posthoc.output import Options, check_output_dir, write_result
from scale_bema.posthoc.recipe import Recipe, make_recipe
from scale_bema.posthoc.stored import states_in
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, TensorSpec

STRIP = 1 << 21
"""Elements that are replayed at once. Small enough for the allocator to reuse their memory."""

_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|pkl|distcp)(\.index\.json)?")


def average_checkpoints(
    paths: Sequence[Path],
    target: Path,
    last_step: int | None,
    settings: Mapping[str, Any],
    options: Options,
    say: Say,
    advance: Callable[[float], None],
) -> ExportRecord:
    """Write the average to `target`, and return its record.

    Args:
        paths: A run's folder, or several checkpoints.
        settings: The flags that were given for the method, by name.
        advance: Called with each further fraction of the work, for a progress bar.
    """
    inputs = find_inputs(paths, last_step, options.allow_pickle, say)
    initial = settings.get("initial")
    checkpoints = [*inputs.checkpoints.values()]
    # This comes first, because the next check advises deleting the folder.
    check_output_dir(target, [*paths, *checkpoints, *([Path(initial)] if initial else [])])
    check_target(target, must_be_empty=True)

    # An average that has seen every step is better than any merge of a few checkpoints.
    may_use_stored = not inputs.why_no_steps and settings.keys() <= {"gamma", "shrink"}
    if may_use_stored and any(s.tensors for s in states_in(inputs.last, options.allow_pickle)):
        say("The run kept an average. To merge its live weights instead, name a --method.")
        choice = Choice(shrink=settings.get("shrink"))
        wanted = Wanted(choice, settings.get("gamma"), others=checkpoints)
        return export_checkpoint(inputs.last, target, wanted, options, say)

    recipe = make_recipe(inputs, settings)
    history = open_history(inputs, recipe, initial, options, say)
    if history.origin:
        say(f"θ₀ is {initial or history.origin.path}.")
    for line in recipe.notes:
        say(line)
    last = history.last
    passes = 2 if last.kind == "megatron" and options.format == "both" else 1
    replay = _Replay(history, recipe, lambda fraction: advance(fraction / passes))
    averaged = {key: replay.averaged(key, options.dtype) for key in history.parameters}

    def write_files(folder: Path) -> None:
        if last.kind == "safetensors" and last.path.is_dir():
            copy_model_files(last.path, folder, _other_files(last.path))
        history.layout.write_files(folder)
        complete_folder(folder, local_folder(initial))

    result = replace(last, tensors=last.tensors | averaged)
    layout = replace(history.layout, write_files=write_files)
    write_result(target, result, layout, recipe.record, options)
    return recipe.record


def _other_files(folder: Path) -> list[Path]:
    """All files except weights and training state. A custom model class may read any of them."""
    others = []
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name in (TRANSFORMERS_STATE, "latest"):
            continue
        files = [path for path in (entry, *entry.rglob("*")) if path.is_file()]
        if not any(_TENSOR_FILE.fullmatch(path.name) for path in files):
            others += files
    return others


class _Replay:
    """Applies the recipe's updates with the hook's own kernels, when a tensor is read."""

    def __init__(self, history: History, recipe: Recipe, advance: Callable[[float], None]) -> None:
        self._history, self._recipe, self._advance = history, recipe, advance
        self._state_names = {update.state for due in recipe.updates.values() for update in due}
        if history.origin:
            self._state_names.add(THETA0)
        self._last = history.last.tensors
        elements = sum(self._last[key].shard.numel for key in history.parameters)
        self._total_elements = max(1, elements * len(history.checkpoints))

    def averaged(self, key: str, dtype: torch.dtype | None) -> LazyShard:
        spec = TensorSpec(self._last[key].shard.shape, dtype or self._last[key].dtype)
        return assembly.finite(lazy(key, spec, partial(self._block, key, spec.dtype)))

    def _block(self, key: str, dtype: torch.dtype, region: Region) -> torch.Tensor:
        if not region:  # a scalar
            return self._strip(key, region)
        rows, *inner = region
        values = torch.empty([part.stop - part.start for part in region], dtype=dtype)
        start = rows.start
        for part in values.split(max(1, STRIP // values[0].numel())):
            part.copy_(self._strip(key, (slice(start, start + len(part)), *inner)))
            start += len(part)
        return values

    def _strip(self, key: str, region: Region) -> torch.Tensor:
        origin, result = self._history.origin, self._recipe.result
        if origin:
            first = origin.tensors[key].read(region)
            if origin.kind == "safetensors":
                # Round θ₀ as training did on loading it, or the rounding would count as movement.
                first = first.to(self._last[key].dtype)
        else:  # the first update has β = 1, and replaces this
            first = torch.zeros([part.stop - part.start for part in region])
        state = {name: first.to(torch.float32, copy=True) for name in self._state_names}

        for step, checkpoint in self._history.checkpoints.items():
            theta = checkpoint.tensors[key].read(region)
            # The kernels widen 16-bit values themselves, but do not take float64.
            state[THETA] = theta.float() if theta.dtype is torch.float64 else theta
            for update in self._recipe.updates.get(step, ()):
                terms = [[state[term]] for term in update.target.terms]
                states, masters = [state[update.state]], [state[THETA]]
                kernels.update(states, terms, update.alpha, update.beta, masters)
            self._advance(theta.numel() / self._total_elements)

        values = kernels.blend([state[term] for term in result.terms], *result.alphas)
        if not values.sum().isfinite():  # read the strip again, to name the checkpoint at fault
            for source in filter(None, [origin, *self._history.checkpoints.values()]):
                if not source.tensors[key].read(region).isfinite().all():
                    raise NonFiniteError(
                        f"{key} holds NaN or infinity in {source.path}, so nothing was written. If "
                        f"training diverged, end the average before that with --last_step or a "
                        f"shorter list."
                    )
        return values
