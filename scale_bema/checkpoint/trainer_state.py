"""One checkpoint of the trainer: weights, optimizer, average, and the model's other files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scale_bema.averaging.adapter import Adapter
from scale_bema.averaging.shard import Piece, paired
from scale_bema.checkpoint import assembly, live, optimizer_state, store
from scale_bema.checkpoint.export import main_dtype
from scale_bema.checkpoint.model_format import ModelFormat
from scale_bema.checkpoint.optimizer_state import States
from scale_bema.checkpoint.restore import Restore
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks

KIND = "scale_bema trainer checkpoint"
STATE, AVERAGE, MODEL_FILES = "state", "bema", "model_files"
"""The folders in a checkpoint."""


def write(
    folder: Path, adapter: Adapter, states: States, model_format: ModelFormat, run: Mapping
) -> None:
    """Write all but the average, inside a folder that is being staged. A collective."""
    in_model = assembly.catalogue(p for p in live.trained_pieces(adapter) if p.shard.owned)
    moments, counts = optimizer_state.collect(adapter, states)
    masters = [Piece.of(*pair) for pair in paired(adapter.shards, adapter.masters())]
    groups = {
        # Diverged weights must not push the last good checkpoint out of retention.
        "masters": [assembly.finite(piece) for piece in masters],
        "unaveraged": live.unaveraged_pieces(adapter),
        **moments,
    }
    dtypes = {key: DTYPE_CODES[spec.dtype] for key, spec in in_model.items()}
    keys = [*in_model, *assembly.catalogue(p for p in groups["unaveraged"] if p.shard.owned)]
    renamed = {key: name for key in keys if (name := model_format.rename(key)) != key}
    meta = {"run": run, "dtypes": dtypes, "counts": counts, "exported_as": renamed}
    store.write(folder / STATE, KIND, groups, meta)
    with ranks.together(CheckpointError, f"Writing {folder / MODEL_FILES}"):
        if ranks.rank() == 0:
            (folder / MODEL_FILES).mkdir()
            model_format.write_extras(folder / MODEL_FILES, main_dtype(in_model.values()))


def open_state(folder: Path) -> store.Store:
    return store.Store(folder / STATE, KIND)


def run_record(saved: store.Store) -> dict[str, Any]:
    """What `write` was given as `run`."""
    return saved.meta["run"]


def restore(saved: store.Store, adapter: Adapter, states: States) -> None:
    """Load the weights and a fresh optimizer's state, in any layout. A collective."""
    copies = Restore(saved)
    copies.check("masters", paired(adapter.shards, adapter.masters()))
    copies.check("unaveraged", adapter.unaveraged())
    optimizer_state.prepare(adapter, states, saved, saved.meta["counts"], copies)
    with live.rewriting(adapter):
        copies.apply()
