"""Exporting the average that a checkpoint holds, in one process and a block at a time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scale_bema.averaging.average_set import Choice, Progress
from scale_bema.averaging.blend import LIVE, THETA
from scale_bema.averaging.norm_statistics import is_statistic
from scale_bema.averaging.state import blended
from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.record import ExportRecord, read_record
from scale_bema.export.tensors import Tensors, lazy, spec_of, specs_of
from scale_bema.export.weights import Weights, open_weights
from scale_bema.export.weights.base import kind_of
from scale_bema.export.writer import main_dtype
from scale_bema.file_names import BEMA_MODEL, CHECKPOINTS, EARLIER_MODELS
from scale_bema.hook import saved_state
from scale_bema.posthoc import layout as trainer
from scale_bema.posthoc import output
from scale_bema.posthoc.inputs import checkpoints_in, named_step, step_of
from scale_bema.posthoc.layout import Layout, layout_of
from scale_bema.posthoc.output import Options
from scale_bema.posthoc.stored import Align, StoredState, states_in, weights_of, why_no_state
from scale_bema.posthoc.window import best_series
from scale_bema.sharding import assembly

Say = Callable[[str], None]


@dataclass(frozen=True)
class Wanted:
    choice: Choice
    gamma: float | None = None
    """Of a power average, in place of the one that the run kept."""
    merge_adapter: bool = False
    others: Sequence[Path] | None = None
    """The checkpoints that give another γ. By default those beside the exported one."""


def export_checkpoint(
    checkpoint: Path, target: Path, wanted: Wanted, options: Options, say: Say = print
) -> ExportRecord:
    """Write what `bema.export` would have written at that step."""
    if wanted.gamma is not None and wanted.choice.weights not in ("bema", "power"):
        raise InputError(f"--gamma gives a power average, not --weights {wanted.choice.weights}.")
    _check_not_a_runs_result(target, checkpoint)
    state, weights, align = _open(checkpoint, wanted.choice, options)
    say(f"Reading {weights.description}{f', and the state in {state.path}' if state else ''}.")
    averaged: Tensors = {}
    if state is None:
        record = ExportRecord("live", step_of(checkpoint, options.allow_pickle) or 0)
    else:
        averaged, record = _average(state, weights, align, wanted, options, say)
    for key, tensor in averaged.items():
        live = weights.tensors[key]
        spec = spec_of(live)._replace(dtype=options.dtype or live.dtype)
        averaged[key] = assembly.finite(lazy(key, spec, tensor.read))
    weights = replace(weights, tensors=weights.tensors | averaged)

    layout = Layout()
    if wanted.merge_adapter:
        layout = _merging(weights)
    elif options.format != "megatron":
        layout = layout_of(weights, state.plan if state else None, options.hf_config)
    for note in layout.notes:
        say(note)
    output.write(target, weights, layout, record, options)
    return record


def _check_not_a_runs_result(target: Path, checkpoint: Path) -> None:
    """Any other export is replaced. No command could make these tuned weights again."""
    target = target.resolve()
    is_named_so = target.name in (BEMA_MODEL, *EARLIER_MODELS)  # earlier releases wrote no verdict
    record = read_record(target)
    if "verdict" in record or (
        record and is_named_so and target.parent in checkpoint.resolve().parents
    ):
        raise InputError(f"{target} holds what a run has shipped. Choose another --output_dir.")


def _open(
    checkpoint: Path, choice: Choice, options: Options
) -> tuple[StoredState | None, Weights, Align]:
    """The first state that fits the weights. A killed save may have left one that does not."""
    faults = []
    needs_no_state = choice == Choice("live") and kind_of(checkpoint) == "trainer"
    for state in () if needs_no_state else states_in(checkpoint, options.allow_pickle):
        try:
            return state, *weights_of(state, checkpoint, options.allow_pickle, options.hf_config)
        except CheckpointError as fault:
            faults.append(fault)
    if faults:
        raise faults[0]
    if choice != Choice("live"):
        raise InputError(
            f"{why_no_state(checkpoint, options.allow_pickle)} It has only live weights, which "
            f"`scale-bema average` can merge with those of other checkpoints."
        )
    return None, open_weights(checkpoint, allow_pickle=options.allow_pickle), dict


def _average(
    state: StoredState, weights: Weights, align: Align, wanted: Wanted, options: Options, say: Say
) -> tuple[Tensors, ExportRecord]:
    """The trained tensors, under the names of `weights`."""
    choice, groups = wanted.choice, dict(state.groups)
    name = choice.weights if wanted.gamma is None else "power"
    averages, progress = saved_state.settings(state.meta, name)
    if wanted.gamma is None:
        if choice == Choice():
            choice = _shipped_at(weights.path, progress) or choice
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
        blend, record = series.read(averages, progress, choice)

    for_statistics = averages.without_extrapolation(blend, progress)
    names = {*blend.terms, *for_statistics.terms} - {THETA}
    terms = {name: align(groups[name]) for name in names} | {THETA: weights.tensors}
    tensors = {}
    for key in align(state.tensors):
        own = for_statistics if is_statistic(key) else blend
        pieces = [terms[name][key] for name in own.terms]
        tensors[key] = blended(pieces, own, weights.tensors[key].dtype)
    return tensors, record


def _earlier_states(
    checkpoints: Sequence[Path], last: Path, like: StoredState, options: Options, say: Say
) -> Iterator[StoredState]:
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


def _shipped_at(checkpoint: Path, progress: Progress) -> Choice | None:
    """What the run's end chose at this step, which came after the checkpoint was written."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):  # either may pass through a link
        run = path.parent.parent if path.parent.name == CHECKPOINTS else path.parent
        record = read_record(run / BEMA_MODEL)
        if "verdict" in record and (record["step"], record.get("run")) == (
            progress.step,
            progress.run,
        ):
            return Choice.from_json(record)
    return None


def _merging(adapter: Weights) -> Layout:
    if adapter.kind != "trainer":
        raise InputError(
            "--merge_adapter is for the checkpoints of scale_bema's trainer. Export the adapter, "
            "and merge it with PEFT's `merge_and_unload`."
        )
    base, merged = trainer.base_to_merge(TrainerCheckpoint.open(adapter.path))
    dtype = main_dtype(specs_of(base).values())
    return Layout(
        lambda tensors: merged.convert(base | tensors),
        lambda folder: merged.write_extras(folder, dtype),
    )
