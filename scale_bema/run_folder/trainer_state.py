"""One checkpoint of the trainer: weights, optimizer, average, and the model's other files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import store
from scale_bema.checkpoint.restore import PendingLoad
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.writer import main_dtype
from scale_bema.file_names import MODEL_FILES, TRAINER_STATE
from scale_bema.parallel import ranks
from scale_bema.run_folder import optimizer_state
from scale_bema.run_folder.optimizer_state import States
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, with_tensors

KIND = "scale_bema trainer checkpoint"


def write(
    folder: Path, adapter: Adapter, states: States, model_format: ModelFormat, run: Mapping
) -> None:
    """Write all but the average, inside a folder that is being staged. A collective."""
    in_model = assembly.global_specs(p for p in live.trained_shards(adapter) if p.shard.owned)
    moments, counts = optimizer_state.collect(adapter, states)
    masters = [LazyShard.of(*pair) for pair in with_tensors(adapter.shards, adapter.masters())]
    groups = {
        # Diverged weights must not push the last good checkpoint out of retention.
        "masters": [assembly.finite(piece) for piece in masters],
        "unaveraged": live.unaveraged_shards(adapter),
        **moments,
    }
    dtypes = {key: DTYPE_CODES[spec.dtype] for key, spec in in_model.items()}
    keys = [*in_model, *assembly.global_specs(p for p in groups["unaveraged"] if p.shard.owned)]
    renamed = {key: name for key in keys if (name := model_format.rename(key)) != key}
    meta = {"run": run, "dtypes": dtypes, "counts": counts, "exported_as": renamed}
    store.write(folder / TRAINER_STATE, KIND, groups, meta)
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MODEL_FILES}"):
        if ranks.rank() == 0:
            (folder / MODEL_FILES).mkdir()
            model_format.write_extras(folder / MODEL_FILES, main_dtype(in_model.values()))


def open_state(folder: Path) -> store.Store:
    return store.Store(folder / TRAINER_STATE, KIND)


def run_record(saved: store.Store) -> dict[str, Any]:
    """What `write` was given as `run`."""
    return saved.meta["run"]


def restore(saved: store.Store, adapter: Adapter, states: States) -> None:
    """Load the weights and a fresh optimizer's state, in any layout. A collective."""
    copies = PendingLoad(saved)
    copies.check("masters", with_tensors(adapter.shards, adapter.masters()))
    copies.check("unaveraged", adapter.unaveraged())
    optimizer_state.prepare(adapter, states, saved, saved.meta["counts"], copies)
    with live.rewriting(adapter):
        copies.apply()
