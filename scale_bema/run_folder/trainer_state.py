"""One checkpoint of the trainer: weights, optimizer, average, and the model's other files."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class RunRecord:
    """Where a run stands, and the settings that a resume must keep."""

    step: int
    examples: int
    """The position in the data order."""
    data: str
    """The fingerprint of the tokenised training data."""
    settings: dict[str, Any]
    optimization: dict[str, Any]
    """Optimizer and scheduler settings from the engine's own config file."""
    bema: dict[str, Any] | None
    """The settings of the averages, if the run has any."""
    counters: dict[str, Any]
    """The engine's remaining state, such as the loss scale."""
    encoding: int = 1
    """The version of the data's encoding that chose the run's examples and held-out split."""


@dataclass(frozen=True)
class TrainerCheckpoint:
    """An opened checkpoint. The fields after `state` are its `meta`."""

    path: Path
    state: store.Store
    run: RunRecord
    dtypes: dict[str, str]
    """The dtype that each trained parameter has in the model."""
    counts: optimizer_state.Counts
    exported_as: dict[str, str | None]
    """The tensors that an export renames, or with None leaves out."""

    @classmethod
    def open(cls, path: Path) -> "TrainerCheckpoint":
        state = store.Store(path / TRAINER_STATE, KIND)
        return cls(path, state, **state.meta | {"run": RunRecord(**state.meta["run"])})

    def restore(self, adapter: Adapter, states: States) -> None:
        """Load the weights and a fresh optimizer's state, in any layout. A collective."""
        load = PendingLoad(self.state)
        load.check("masters", with_tensors(adapter.shards, adapter.masters()))
        load.check("unaveraged", adapter.unaveraged())
        optimizer_state.prepare(adapter, states, self.state, self.counts, load)
        with live.rewriting(adapter):
            load.apply()


def write(
    folder: Path, adapter: Adapter, states: States, model_format: ModelFormat, run: RunRecord
) -> None:
    """Write all but the average, inside a folder that is being staged. A collective."""
    trained = assembly.global_specs(live.trained_shards(adapter))
    moments, counts = optimizer_state.collect(adapter, states)
    masters = [LazyShard.of(*pair) for pair in with_tensors(adapter.shards, adapter.masters())]
    groups = {
        # Diverged weights must not push the last good checkpoint out of retention.
        "masters": [assembly.finite(piece) for piece in masters],
        "unaveraged": live.unaveraged_shards(adapter),
        **moments,
    }
    dtypes = {key: DTYPE_CODES[spec.dtype] for key, spec in trained.items()}
    renamed = model_format.renames(trained | assembly.global_specs(groups["unaveraged"]))
    meta = {"run": vars(run), "dtypes": dtypes, "counts": counts, "exported_as": renamed}
    store.write(folder / TRAINER_STATE, KIND, groups, meta)
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MODEL_FILES}"):
        if ranks.rank() == 0:
            (folder / MODEL_FILES).mkdir()
            model_format.write_extras(folder / MODEL_FILES, main_dtype(trained.values()))
