"""Exporting a model from a trainer checkpoint, in one process and a block at a time."""

import warnings
from functools import partial
from pathlib import Path

from scale_bema import file_names
from scale_bema.averaging.blend import LIVE, THETA
from scale_bema.averaging.choice import Choice
from scale_bema.averaging.state import blended
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import DamagedCheckpointError, InputError
from scale_bema.export.conversion import rearranged
from scale_bema.export.json_files import edited, settings_in, token_ids
from scale_bema.export.libraries import meta_model
from scale_bema.export.model_format import ADAPTER, MODEL, ModelFormat
from scale_bema.export.record import ExportRecord, read_record
from scale_bema.export.source_files import complete, copy_model_files, local_folder
from scale_bema.export.tensors import Tensors
from scale_bema.export.writer import MAX_FILE_BYTES, export
from scale_bema.posthoc.lora import base_to_merge
from scale_bema.run_folder import average_state
from scale_bema.run_folder.trainer_state import TrainerCheckpoint
from scale_bema.sharding import assembly

# Checking a large state beforehand would read it from the disk twice.
_whole = partial(Store.whole, verify_now=False)


def export_checkpoint(
    checkpoint: Path,
    target: Path,
    choice: Choice,
    max_file_bytes: int = MAX_FILE_BYTES,
    *,
    merge_adapter: bool = False,
) -> str:
    """Write what the trainer would have exported at that step. Returns which weights they are."""
    saved = TrainerCheckpoint.open(checkpoint)
    saved.check_model_files()
    state = saved.state
    files = checkpoint / file_names.MODEL_FILES
    config = files / ("adapter_config.json" if saved.run.lora else "config.json")
    if not config.is_file():
        raise DamagedCheckpointError(f"{config} is missing.")
    record = ExportRecord("live", saved.run.step)
    pieces = [
        _whole(state, "masters", key)._replace(dtype=DTYPES[code])
        for key, code in saved.dtypes.items()
    ]
    if choice.weights != "live":
        if saved.run.bema is None:
            raise InputError(
                f"{checkpoint} is from a run without --bema. It has only live weights."
            )
        average = Store(saved.average_folder(), average_state.KIND)
        averages, progress = average_state.settings(average, choice.weights)
        if choice == Choice():
            choice = _shipped_at(checkpoint, progress.step) or choice
        choice = averages.resolve(choice, progress)
        blend, record = (
            averages.blend(choice, progress),
            ExportRecord.of(averages, choice, progress),
        )
        if blend == LIVE and choice.weights != "live":
            warnings.warn(averages.no_update_warning(choice, progress), stacklevel=2)
        for index, live in enumerate(pieces):
            key = live.shard.key
            terms = [live if n == THETA else _whole(average, n, key) for n in blend.terms]
            pieces[index] = blended(terms, blend, live.dtype)
    pieces = [*map(assembly.finite, pieces)]
    pieces += [_whole(state, "unaveraged", key) for key in state.tensors["unaveraged"]]

    def copy_files(folder: Path, _: object) -> None:
        copy_model_files(files, folder)
        # For a checkpoint that has only the files that Transformers saves.
        complete(folder, local_folder(saved.run.settings.get("model")), is_origin=True)
        # Only newer checkpoints have this key, and their trainer has added the tokens itself.
        if "encoding" not in state.meta["run"] and (files / "chat_template.jinja").exists():
            _stop_at_end_of_turn(folder)

    model_format = ModelFormat(
        ADAPTER if saved.run.lora else MODEL, partial(_convert, saved), copy_files
    )
    if merge_adapter:
        frozen, model_format = base_to_merge(saved)
        pieces += frozen
    export(target, pieces, model_format, record, max_file_bytes)
    return str(Choice.from_json(record.as_json()))


def _shipped_at(checkpoint: Path, step: int) -> Choice | None:
    """What the run's end chose at this step, which came after the checkpoint was written."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):  # either may pass through a link
        record = read_record(path.parent.parent / file_names.BEMA_MODEL)
        in_run = path.parent.name == file_names.CHECKPOINTS
        if in_run and "verdict" in record and record["step"] == step:
            return Choice.from_json(record)
    return None


def _stop_at_end_of_turn(folder: Path) -> None:
    """A base model's `eos_token_id` lacks the tokens with which its chat template ends a turn."""
    from transformers import AutoTokenizer

    from scale_bema.data.chat import ConversationFormat

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    stops = dict.fromkeys(ConversationFormat(tokenizer, with_tools=False, variables={}).stop_tokens)
    file = folder / "generation_config.json"
    with edited(file if file.exists() else folder / "config.json") as settings:
        known = token_ids(settings.get("eos_token_id"))
        if added := [t for t in stops if tokenizer.convert_tokens_to_ids(t) not in known]:
            settings["eos_token_id"] = known + tokenizer.convert_tokens_to_ids(added)
            warnings.warn(
                f"This checkpoint does not record whether its run trained on chats. In case it "
                f"did, the export's eos_token_id also has {', '.join(added)}.",
                stacklevel=2,
            )


def _convert(saved: TrainerCheckpoint, tensors: Tensors) -> Tensors:
    """A checkpoint records the export's names, unless tensors are also split or joined."""
    if renamed := saved.exported_as:
        return {name: t for key, t in tensors.items() if (name := renamed.get(key, key))}
    model = meta_model(settings_in(saved.path / file_names.MODEL_FILES / "config.json"))
    return tensors if model is None else rearranged(model, tensors)
