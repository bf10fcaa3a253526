"""The weights that a run leaves: `bema/`, and the same as a Megatron checkpoint of the model."""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, global_vars, training

from scale_bema.averaging.average_set import Choice
from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.config_files import settings_in
from scale_bema.export.earlier_outputs import check_target
from scale_bema.export.megatron_tokenizer import SENTENCEPIECE, SentencePieceFiles, vocabulary
from scale_bema.export.record import ExportRecord
from scale_bema.file_names import BEMA_MODEL, EXPORT_RECORD
from scale_bema.hook import BEMA, exporting
from scale_bema.hook.finish import HeldOut, claim_outputs, finish
from scale_bema.hook.reporting import say
from scale_bema.integrations.common import temporarily
from scale_bema.integrations.megatron_lm import loop
from scale_bema.parallel import ranks

_MEGATRON_FOLDER = "megatron"
"""Under `--save`, it holds the run's `bema/` as a checkpoint, by the same name."""


class Results:
    """What a run writes at its end. Every rank calls every method."""

    def __init__(self, bema: BEMA, context: Any, folder: Path | None, target: Path) -> None:
        """Raises now what would fail after training. `folder` is `--save`, `target` the export."""
        self._bema, self._context, self._target = bema, context, target
        self._tokenizer = tokenizer(bema.adapter.exported_model)
        check_target(target)
        if folder:
            atomic.check_renames(folder)
        exporting.check(bema.adapter, self._tokenizer, target)
        # Megatron 0.20, which has no `train_state`, can save only into `--save` itself.
        self._checkpoint = None
        if folder and hasattr(context, "train_state"):
            self._checkpoint = folder / _MEGATRON_FOLDER / BEMA_MODEL
            _check_checkpoint_target(self._checkpoint)
        # A `bema/` under `--save` would pass for this run's, even if `target` is elsewhere.
        claim_outputs(
            bema, *filter(None, [target, folder and folder / BEMA_MODEL, self._checkpoint])
        )
        # FSDP's checkpoints hold the masters, which a swap leaves live. And in bf16, Megatron 0.21
        # fails to load one that has no optimizer.
        if self._checkpoint and loop.uses_fsdp():
            say(f"With --use-megatron-fsdp, the run writes no {self._checkpoint}.")
            self._checkpoint = None

    def write(self, held_out: HeldOut | str) -> list[str]:
        """Returns the run's last lines."""
        checkpoint, target = self._checkpoint, self._target
        save = partial(save_model_checkpoint, self._bema, self._context)
        verdict = finish(
            self._bema,
            target.parent,
            held_out,
            name=target.name,
            tokenizer=self._tokenizer,
            write_copies=partial(save, checkpoint) if checkpoint else None,
        )
        go_on = (
            f"To go on from {target.name}/ in Megatron: --pretrained-checkpoint {checkpoint}, with "
            f"a new folder as both --save and --load"
        )
        return ([go_on] if checkpoint else []) + verdict.lines(target.parent)


def attach_options() -> dict[str, Any]:
    """The options of `attach` for a derived config, with the vocabulary of the run's tokenizer."""
    return {"hf_config": "auto", "hf_overrides": vocabulary(global_vars.get_tokenizer())}


def tokenizer(exported_model: Any = None) -> Any:
    """The run's tokenizer in a form that an export can save, or None if there is no such form."""
    args = global_vars.get_args()
    if exported_model and args.tokenizer_type in SENTENCEPIECE:
        try:
            return SentencePieceFiles(Path(args.tokenizer_model), args, exported_model.config)
        except InputError as cause:
            say(f"Warning: exports will have no tokenizer. {cause}")
    # Where there is one, Megatron has imported it. A Megatron container need not have it at all.
    if (transformers := sys.modules.get("transformers")) is None:
        return None
    # `get_tokenizer` asserts that there is one, and a script need not have built any.
    library = getattr(global_vars._GLOBAL_TOKENIZER, "_tokenizer", None)
    inner = (getattr(library, name, None) for name in ("_hf_tokenizer", "tokenizer", "_tokenizer"))
    return next((t for t in inner if isinstance(t, transformers.PreTrainedTokenizerBase)), None)


def save_model_checkpoint(
    bema: BEMA, context: Any, target: Path, weights: str | Choice = "bema"
) -> None:
    """Save the model alone, for `--pretrained-checkpoint TARGET`. Every rank calls it.

    Args:
        bema: The hook, outside any swap.
        context: Megatron's `CallbackContext` between two steps, as in `on_train_end`. In
            `on_train_step_end`, its iteration is still that of the step before.
        target: A new folder, or one that this function wrote.
        weights: As for `BEMA.swapped`.
    """
    _check_checkpoint_target(target)
    record = ExportRecord.of(bema.averages, Choice.of(weights), bema.progress).as_json()
    # With an overlapped gather the model is a step behind, and a swap to "live" writes nothing.
    if training.should_disable_forward_pre_hook(global_vars.get_args(), context.optimizer):
        training.force_param_sync(context.model, optimizer=context.optimizer)
    with atomic.staged(target) as staging:
        with bema.swapped(weights), _model_only_and_synchronous():
            checkpointing.save_checkpoint(
                context.train_state.iteration,
                [_unguarded(model) for model in unwrap_model(context.model)],
                optimizer=None,
                opt_param_scheduler=None,
                num_floating_point_operations_so_far=(
                    context.train_state.num_floating_point_operations_so_far
                ),
                preprocess_common_state_dict_fn=training.preprocess_common_state_dict,
                save=str(staging),
            )
        with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
            if ranks.rank() == 0:
                record["entries"] = sorted(entry.name for entry in staging.iterdir())
                (staging / EXPORT_RECORD).write_text(json.dumps(record, indent=2))


def _check_checkpoint_target(target: Path) -> None:
    """Raise on all ranks if replacing `target` would lose files, such as a later run's."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {target}"):
        if ranks.rank() or not target.exists():
            return
        ours = settings_in(target / EXPORT_RECORD).get("entries")
        for entry in sorted(target.iterdir()):
            if not ours or entry.name not in (*ours, EXPORT_RECORD):
                raise InputError(
                    f"{target} is where the averaged weights go as a Megatron checkpoint, and it "
                    f"holds {entry.name}, which is not part of one. Move that elsewhere."
                )


@contextmanager
def _model_only_and_synchronous() -> Iterator[None]:
    """`save_checkpoint` reads these from the run's config, and records them in the checkpoint."""
    config = global_vars.get_run_config()
    settings = replace(
        config.checkpoint,
        save_optim=False,
        save_rng=False,
        async_save=False,  # which would read the weights after the swap has ended
        ckpt_pg_tensors_cache_path=None,  # a plan of the run's own saves, with the optimizer
        ckpt_pg_tensors_cache_create=False,
    )
    with temporarily(config, checkpoint=settings):
        yield


def _unguarded(model: Any) -> Any:
    """A view of `model` without the hook's refusal to be saved inside a swap."""
    view = copy.copy(model)
    for name in ("sharded_state_dict", "state_dict_for_save_checkpoint"):
        vars(view).pop(name, None)
    return view
