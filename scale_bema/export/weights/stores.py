"""Weights in scale_bema's own stores: the trainer's, and those that the hook adds to a save."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from scale_bema.checkpoint import live_weights
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.checkpoint.trainer_state import TrainerCheckpoint
from scale_bema.errors import CheckpointError
from scale_bema.export.config_files import settings_in
from scale_bema.export.model_format import ADAPTER, MODEL
from scale_bema.export.tensors import Tensors
from scale_bema.export.weights.base import Read, Weights, opened_on_demand
from scale_bema.file_names import MODEL_FILES, TRAINER_STATE
from scale_bema.sharding.names import plain_name


def read_trainer(folder: Path) -> Weights:
    """A checkpoint of scale_bema's trainer."""
    if not (folder / TRAINER_STATE).is_dir():
        raise CheckpointError(f"{folder} is incomplete: it has no {TRAINER_STATE}/.")
    saved = TrainerCheckpoint.open(folder)
    config = "adapter_config.json" if saved.run.lora else "config.json"
    return replace(
        _weights(saved.state, saved.dtypes),
        kind="trainer",
        stem=ADAPTER if saved.run.lora else MODEL,
        config=settings_in(folder / MODEL_FILES / config),
    )


def read_store(folder: Path) -> Weights:
    """The `bema_live/` that the hook adds where one process cannot read an engine's own files."""
    store = Store(folder, live_weights.KIND)
    return _weights(store, store.meta["dtypes"])


def group(store: Store, name: str) -> Tensors:
    """One group of a store's tensors. Checksums are verified during reads, to read only once."""
    keys = {plain_name(key): key for key in store.tensors[name]}

    def find(plain: str) -> Read:
        return store.whole(name, keys[plain], verify_now=False).read

    return opened_on_demand({plain: store.tensors[name][key] for plain, key in keys.items()}, find)


def _weights(store: Store, dtypes: Mapping[str, str]) -> Weights:
    tensors, unaveraged = group(store, "masters"), group(store, "unaveraged")
    for key, code in dtypes.items():
        tensors[plain_name(key)] = tensors[plain_name(key)]._replace(dtype=DTYPES[code])
    description = "the fp32 masters that scale_bema saved"
    return Weights(store.folder, "store", tensors | unaveraged, description, set(unaveraged))
