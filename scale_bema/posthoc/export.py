"""`scale-bema export`: the average that a checkpoint holds, as `bema.export` would write it."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scale_bema.averaging.average_set import Choice, Progress
from scale_bema.averaging.blend import LIVE, THETA
from scale_bema.averaging.norm_statistics import is_statistic
from scale_bema.averaging.state import blended
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.record import ExportRecord, read_record
from scale_bema.export.tensors import Tensors, lazy, spec_of
from scale_bema.export.weights import Weights, open_weights
from scale_bema.export.weights.base import kind_of
from scale_bema.file_names import BEMA_MODEL, CHECKPOINTS, EXPORT_RECORD
from scale_bema.hook import saved_state
from scale_bema.posthoc.inputs import Say, checkpoints_in, named_step, step_of
from scale_bema.posthoc.layout import Layout, layout_of, merged_layout
from scale_bema.posthoc.output import Options, check_output_dir, write_result
from scale_bema.posthoc.stored import Align, StoredState, states_in, weights_of, why_no_state
from scale_bema.posthoc.window import best_series
from scale_bema.sharding import assembly


@dataclass(frozen=True)
class Wanted:
    """Which weights to export."""

    choice: Choice
    gamma: float | None = None
    """The γ of a power average, in place of the one that the run kept."""
    merge_adapter: bool = False
    others: Sequence[Path] | None = None
    """The checkpoints to combine for `gamma`. By default, those beside the exported one."""


def export_checkpoint(
    checkpoint: Path, target: Path, wanted: Wanted, options: Options, say: Say = print
) -> ExportRecord:
    """Write the weights to `target`, and return their record."""
    if wanted.gamma is not None and wanted.choice.weights not in ("bema", "power"):
        raise InputError(f"--gamma gives a power average, not --weights {wanted.choice.weights}.")
    check_output_dir(target, [checkpoint])
    state, weights, align = _open(checkpoint, wanted.choice, options)
    if state is None:
        say(f"Reading {weights.description}.")
        record = ExportRecord("live", step_of(checkpoint, options.allow_pickle) or 0)
    else:
        say(f"Reading {weights.description}, and the state in {state.path}.")
        averaged, record = _average(state, weights, align, wanted, options, say)
        weights = replace(weights, tensors=weights.tensors | averaged)

    if wanted.merge_adapter:
        layout = merged_layout(weights)
    elif options.format == "megatron":
        layout = Layout()
    else:
        layout = layout_of(weights, state.plan if state else None, options.hf_config)
    for note in layout.notes:
        say(note)
    write_result(target, weights, layout, record, options)
    return record


def _open(
    checkpoint: Path, choice: Choice, options: Options
) -> tuple[StoredState | None, Weights, Align]:
    """The first state that fits the weights. A killed save may have left one that does not."""
    allow_pickle, model_key = options.allow_pickle, options.model_key
    faults = []
    # In another tool's checkpoint, even the live weights take their export names from the state.
    needs_no_state = choice == Choice("live") and kind_of(checkpoint) == "trainer"
    for state in () if needs_no_state else states_in(checkpoint, allow_pickle):
        try:
            return state, *weights_of(state, checkpoint, allow_pickle, options.hf_config, model_key)
        except CheckpointError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    if choice != Choice("live") and (checkpoint / EXPORT_RECORD).exists():
        raise InputError(f"{checkpoint} is an export already. Give its run, or a checkpoint.")
    if choice != Choice("live"):
        raise InputError(
            f"{why_no_state(checkpoint, allow_pickle)} It has only live weights, which "
            f"`scale-bema average` can merge with those of other checkpoints."
        )
    return None, open_weights(checkpoint, allow_pickle=allow_pickle, model_key=model_key), dict


def _average(
    state: StoredState, weights: Weights, align: Align, wanted: Wanted, options: Options, say: Say
) -> tuple[Tensors, ExportRecord]:
    """The averages of the trained tensors, under the names of `weights`."""
    choice, groups = wanted.choice, dict(state.groups)
    needed = choice.weights if wanted.gamma is None else "power"
    averages, progress = saved_state.settings(state.meta, needed)
    if wanted.gamma is None:
        if choice == Choice():
            choice = _shipped_choice(weights.path, progress) or choice
        choice = averages.resolve(choice, progress)
        blend = averages.blend(choice, progress)
        record = ExportRecord.of(averages, choice, progress)
        if blend == LIVE and choice.weights != "live":
            warnings.warn(averages.no_update_warning(choice, progress), stacklevel=2)
    else:
        others = wanted.others or checkpoints_in(weights.path.absolute().parent)
        earlier = _earlier_states(others, weights.path, state, options, say)
        series = best_series(state, earlier, wanted.gamma, choice.average)
        say(str(series))
        groups[series.method.key] = series.tensors()
        blend, record = series.blend(averages, progress, choice)

    # BatchNorm's statistics are averaged without extrapolation, so that a variance stays positive.
    for_statistics = averages.without_extrapolation(blend, progress)
    names = {*blend.terms, *for_statistics.terms} - {THETA}
    terms = {name: align(groups[name]) for name in names} | {THETA: weights.tensors}
    tensors = {}
    for key in align(state.tensors):
        live = weights.tensors[key]
        its_blend = for_statistics if is_statistic(key) else blend
        average = blended([terms[name][key] for name in its_blend.terms], its_blend, live.dtype)
        spec = spec_of(live)._replace(dtype=options.dtype or live.dtype)
        tensors[key] = assembly.finite(lazy(key, spec, average.read))
    return tensors, record


def _earlier_states(
    checkpoints: Sequence[Path], last: Path, like: StoredState, options: Options, say: Say
) -> Iterator[StoredState]:
    """The states in the checkpoints before `last`. A damaged one only makes the window coarser."""
    for checkpoint in checkpoints:
        step, end = named_step(checkpoint), named_step(last)
        if step is not None and end is not None and step >= end:
            continue
        try:
            states = [*states_in(checkpoint, options.allow_pickle)]
        except CheckpointError as fault:
            say(f"Left out {checkpoint}. {fault}")
            continue
        # A checkpoint may hold the states of several models.
        yield from [state for state in states if state.path.name == like.path.name] or states


def _shipped_choice(checkpoint: Path, progress: Progress) -> Choice | None:
    """The weights that the run shipped, if it ended at this step.

    Tuning comes after the last checkpoint, so only the record in `bema/` has its result.
    """
    for path in (checkpoint.absolute(), checkpoint.resolve()):  # either may pass through a link
        run = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
        record = read_record(run / BEMA_MODEL)
        is_this_step = record.get("step") == progress.step and record.get("run") == progress.run
        if "verdict" in record and is_this_step:
            return Choice.from_json(record)
    return None
