"""Which tool wrote a folder, told from the names of its files. Nothing is opened."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from scale_bema.errors import InputError
from scale_bema.export.model_format import STEMS
from scale_bema.file_names import MODEL_FILES, STEP_PREFIX, TRAINER_STATE

ACCELERATE_MODEL = "pytorch_model_fsdp_0"
_ZERO_TAG = re.compile(r"global_step[0-9]+")
_TRAINER_STEP = re.compile(rf"{STEP_PREFIX}[0-9]{{8}}")
_MEGATRON_STEP = re.compile(r"iter_[0-9]{7,}")
_WRITERS = {"zero": "DeepSpeed", "dcp": "torch.distributed.checkpoint"}


class Shards(NamedTuple):
    kind: Literal["trainer", "zero", "dcp"]
    folder: Path
    """The one that holds the ranks' files."""

    def check_allowed(self, allow_pickle: bool) -> None:
        if self.kind in _WRITERS and not allow_pickle:
            raise InputError(
                f"{self.folder} was written by {_WRITERS[self.kind]}, whose reader unpickles its "
                f"files, and a pickle can run any code. If you trust them, pass --allow_pickle."
            )


def has_safetensors(folder: Path) -> bool:
    return any(any(folder.glob(f"{stem}*.safetensors*")) for stem in STEMS)


def find_shards(folder: Path) -> Shards | None:
    """The ranks' files in a checkpoint, finished or not. None if it has safetensors weights."""
    if has_safetensors(folder):
        return None
    for inner in (folder, folder / ACCELERATE_MODEL, folder / "model"):
        if (inner / ".metadata").exists() or any(inner.glob("*.distcp")):
            return Shards("dcp", inner)
    if any(folder.glob("*_states.pt")):
        return Shards("zero", folder)
    # A tag, as in Transformers' checkpoint-N, Accelerate's checkpoints and Lightning's.
    if len(tags := {file.parent for file in folder.glob("*/*_states.pt")}) == 1:
        return Shards("zero", tags.pop())
    if (folder / TRAINER_STATE).is_dir() and (folder / MODEL_FILES).is_dir():
        return Shards("trainer", folder)
    # A save that was stopped before its first file.
    if _TRAINER_STEP.fullmatch(folder.name):
        return Shards("trainer", folder)
    if _ZERO_TAG.fullmatch(folder.name):
        return Shards("zero", folder)
    if _MEGATRON_STEP.fullmatch(folder.name) or folder.name == ACCELERATE_MODEL:
        return Shards("dcp", folder)
    return None
