"""One checkpoint of the trainer: weights, optimizer, average, and the model's other files.

The optimizer's state is stored by parameter and not by rank, so that it loads in any layout.
"""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch

from scale_bema.checkpoint import integrity, store
from scale_bema.checkpoint.saver import Groups
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.store.reader import PendingLoad
from scale_bema.errors import CheckpointError, DamagedCheckpointError, UnsupportedError
from scale_bema.file_names import AVERAGE_STATE, MODEL_FILES, TRAINER_STATE
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, Shard, with_tensors

KIND = "scale_bema trainer checkpoint"

_CHECKSUM_BLOCK = 2**22
_CHECKSUM_MODULUS = 2**31 - 1

_MOMENTS = "optimizer."
"""Starts the name of each group of moments in a store, as in `optimizer.exp_avg`."""

States = Sequence[dict[str, Any]]
"""The optimizer's state dict of each of an adapter's masters."""
Counts = dict[str, dict[str, float]]
"""Single numbers such as Adam's step, by parameter and name."""


class LoRARecord(TypedDict):
    """What a LoRA run's checkpoint holds in place of the frozen base model."""

    settings: dict[str, Any]
    base_checksum: int
    eos_token_id: int | list[int] | None
    """Where a merged model stops generating. An adapter's files do not say."""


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
    max_length: int | None = 0
    """The length to which rows are cut, if they are. 0 if the record is too old to say."""
    held_out_rows: list[int] = field(default_factory=list)
    """Hashes of the rows that the run has chosen to hold out."""
    resume_from: list[str] | None = None
    """Every `--resume_from` that the run has already followed. None in an older record."""
    relative: dict[str, float] = field(default_factory=dict)
    """What the global batch and the warm-up were derived from, if they were."""
    lora: LoRARecord | None = None
    """Set under `--lora`, whose checkpoints leave out the frozen weights."""
    batching: dict[str, Any] | None = None
    """The settings of packing. None in the record of a release that did not pack."""


@dataclass(frozen=True)
class TrainerCheckpoint:
    """An opened checkpoint. The fields after `state` are its `meta`."""

    path: Path
    state: store.Store
    run: RunRecord
    dtypes: dict[str, str]
    """The dtype that each trained parameter has in the model."""
    counts: Counts
    exported_as: dict[str, str | None]
    """The tensors that an export renames, or with None leaves out."""
    average_checksum: int | None = None
    """The checksum of the average's manifest. None in a store of version 1."""
    file_checksums: dict[str, int] | None = None
    """The CRC-32 of each of the model's files. None in a store of version 1."""

    @classmethod
    def open(cls, path: Path) -> "TrainerCheckpoint":
        state = store.Store(path / TRAINER_STATE, KIND)
        # `encoding` was stored by one release. The data's fingerprint says all that it did.
        run = {name: value for name, value in state.meta["run"].items() if name != "encoding"}
        return cls(path, state, **state.meta | {"run": RunRecord(**run)})

    def average_folder(self) -> Path:
        """Raises if it holds another checkpoint's average, as after a copy that was cut off."""
        folder = self.path / AVERAGE_STATE
        if self.average_checksum not in (None, _manifest_checksum(folder)):
            raise DamagedCheckpointError(f"{folder} belongs to another checkpoint.")
        return folder

    def check_model_files(self) -> None:
        """Raise if the config or the tokenizer is damaged. Only an export reads them."""
        folder = self.path / MODEL_FILES
        checksums = self.file_checksums or dict.fromkeys(f.name for f in folder.glob("*.json"))
        for name, checksum in checksums.items():
            with integrity.reading(folder):
                content = (folder / name).read_bytes()
            if not (_is_json(content) if checksum is None else checksum == zlib.crc32(content)):
                raise DamagedCheckpointError(f"{folder / name} is damaged, or has been edited.")

    def restore(self, adapter: Adapter, states: States) -> None:
        """Load the weights and a fresh optimizer's state, in any layout. A collective."""
        load = PendingLoad(self.state)
        load.check("masters", with_tensors(adapter.shards, adapter.masters()))
        load.check("unaveraged", [] if self.run.lora else adapter.unaveraged())
        _prepare_optimizer(adapter, states, self.state, self.counts, load)
        with live.rewriting(adapter):
            load.apply()


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except (ValueError, RecursionError):
        return False
    return True


def _manifest_checksum(folder: Path) -> int:
    return integrity.read_json(folder / store.MANIFEST)[1]


def contents(adapter: Adapter, states: States) -> tuple[Counts, Groups]:
    """What `write` stores of the present step. Every rank calls it."""
    moments, counts = _optimizer_state(adapter, states)
    masters = with_tensors(adapter.shards, adapter.masters())
    return counts, {"masters": masters, "unaveraged": adapter.unaveraged(), **moments}


@dataclass(frozen=True)
class ModelDescription:
    """What all checkpoints of a job share, so that writing one need not look at the model."""

    dtypes: dict[str, str]
    exported_as: dict[str, str | None]
    files: dict[Path, bytes]
    """On rank 0, the config and the tokenizer."""


def write(
    folder: Path,
    model: ModelDescription,
    run: RunRecord,
    counts: Counts,
    tensors: Groups,
) -> None:
    """Complete a staged checkpoint, which already holds the average if any. A collective."""
    # A rank that holds no parameter has no moments, and must still name their groups.
    names = ranks.broadcast_object(sorted(ranks.reduce_dict(dict.fromkeys(tensors))))
    pieces = {name: [LazyShard.of(*pair) for pair in tensors.get(name, ())] for name in names}
    # Diverged weights must not push the last good checkpoint out of retention.
    pieces["masters"] = [*map(assembly.finite, pieces["masters"])]
    meta: dict[str, Any] = {
        "run": vars(run),
        "dtypes": model.dtypes,
        "counts": ranks.reduce_dict(counts),
        "exported_as": model.exported_as,
        "file_checksums": {str(name): zlib.crc32(data) for name, data in model.files.items()},
    }
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder / AVERAGE_STATE}"):
        if run.bema and ranks.rank() == 0:
            meta["average_checksum"] = _manifest_checksum(folder / AVERAGE_STATE)
    store.write(folder / TRAINER_STATE, KIND, pieces, meta)
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder / MODEL_FILES}"):
        for name, content in model.files.items():
            (folder / MODEL_FILES / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / MODEL_FILES / name).write_bytes(content)


def base_checksum(frozen: Iterable[tuple[Shard, torch.Tensor]]) -> int:
    """A checksum of the frozen base model that is the same in any layout. A collective.

    It is a sum over elements, rounded to bf16, so no rank needs a whole tensor.
    """
    total = 0
    for shard, local in frozen:
        if shard.owned:
            for block in shard.view(local.data).flatten().split(_CHECKSUM_BLOCK):
                total += int(block.bfloat16().view(torch.int16).long().square().sum())
    return int(ranks.all_reduce_sum([total % _CHECKSUM_MODULUS])[0]) % _CHECKSUM_MODULUS


def _optimizer_state(adapter: Adapter, states: States) -> tuple[Groups, Counts]:
    """This rank's moments and counts. Every rank calls it."""
    moments: dict[str, list[tuple[Shard, torch.Tensor]]] = {}
    counts: Counts = {}
    with ranks.raise_on_all_ranks(CheckpointError, "Reading the optimizer's state"):
        for shards, master, state in zip(adapter.shards, adapter.masters(), states, strict=True):
            for name, value in state.items():
                if name != "step" and getattr(value, "shape", None) == master.shape:
                    moments.setdefault(_MOMENTS + name, []).extend((s, value) for s in shards)
                elif value is not None:
                    count = _as_count(name, value)
                    for shard in shards:
                        counts.setdefault(shard.key, {})[name] = count
    return moments, counts


def _as_count(name: str, value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    raise UnsupportedError(
        f"The optimizer's {name!r} is neither one number nor one for each weight, so it cannot "
        f"be saved by shard."
    )


def _prepare_optimizer(
    adapter: Adapter, states: States, saved: Store, counts: Mapping, restore: PendingLoad
) -> None:
    """Give a fresh optimizer its counts, and room for the moments that `restore` will fill in."""
    slots = list(zip(adapter.shards, adapter.masters(), states, strict=True))
    moments = {group: specs for group, specs in saved.tensors.items() if group.startswith(_MOMENTS)}
    for group, specs in moments.items():
        name, targets = group.removeprefix(_MOMENTS), []
        for shards, master, state in slots:
            if stored := [shard for shard in shards if shard.key in specs]:
                if state.get(name) is None:
                    state[name] = torch.zeros_like(master, dtype=specs[stored[0].key].dtype)
                targets += [(shard, state[name]) for shard in stored]
        restore.check(group, targets)
    stepped = {key for specs in moments.values() for key in specs}
    for shards, master, state in slots:
        if shards and not any(s.key in stepped or s.key in counts for s in shards):
            state.clear()  # it may be from a newer checkpoint, whose average was damaged
        for name, count in next((counts[s.key] for s in shards if s.key in counts), {}).items():
            # torch keeps `step` as an fp32 tensor. `load_counters` converts it for other kinds.
            state[name] = torch.tensor(count, dtype=torch.float32, device=master.device)
