"""What is already in the folder that an export goes to: who may replace it, and what is kept.

An export replaces only the weights of an earlier export. Other weights must not be deleted, and if
kept they would pass for the new ones. So a command refuses such a folder (`replacing`), and a
training run, which must not fail at its end, renames it (`set_aside`).

All ranks call these functions, except `keep_other_files`. Only rank 0 looks at the folder.
"""

import itertools
import json
import mimetypes
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.model_format import ADAPTER, STEMS
from scale_bema.export.peft_adapter import DIFFUSERS_LORA
from scale_bema.export.record import read_record
from scale_bema.export.source_files import CONFIGS, TEMPLATE_FOLDER, needed_code, tokenizer_files
from scale_bema.file_names import EARLIER_MODELS, EXPORT_RECORD, TUNED_MODEL, TUNING
from scale_bema.files import atomic_write
from scale_bema.parallel import ranks

_OUR_WEIGHTS = re.compile(
    rf"({'|'.join(STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{re.escape(DIFFUSERS_LORA)}"
)
_WEIGHT_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")


@contextmanager
def replacing(target: Path, *, must_be_empty: bool = False) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `target` if the block succeeds.

    Only rank 0 is sure to see that folder. The block must fail on all ranks or on none.
    """
    check_target(target, must_be_empty=must_be_empty)
    with atomic.staged(target, shared=False) as staging:
        yield staging


def check_target(target: Path, *, must_be_empty: bool = False) -> None:
    """Raise on all ranks if `replacing` would lose anything in `target`."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Exporting to {target}"):
        if ranks.rank() != 0 or not target.exists():
            return
        if must_be_empty and (not target.is_dir() or any(target.iterdir())):
            raise InputError(
                f"{target} exists and is not an empty folder. Delete it, or choose another "
                f"--output_dir."
            )
        if not target.is_dir() or target.samefile("."):
            raise InputError(f"Cannot export to {target}: it must be a folder of its own.")
        if entry := _foreign_entry(target):
            raise InputError(
                f"{target} already holds {entry.name}, which no earlier export wrote. "
                f"Move it away, or choose a new folder."
            )


def _foreign_entry(folder: Path) -> Path | None:
    """The first subfolder or weights file in `folder` that no export wrote."""
    is_export = (folder / EXPORT_RECORD).exists()
    tokenizer = tokenizer_files(folder)
    our_folders = {TEMPLATE_FOLDER, *(name.split("/")[0] for name in needed_code(folder))}
    for entry in sorted(folder.iterdir()):
        if is_export and (_OUR_WEIGHTS.fullmatch(entry.name) or entry.name in our_folders):
            continue
        if entry.is_dir() or (entry not in tokenizer and _may_be_weights(entry)):
            return entry
    return None


def _may_be_weights(file: Path) -> bool:
    """There are too many formats to list, so any binary file counts, unless hidden or media."""
    if file.name.endswith(_WEIGHT_SUFFIXES):
        return True
    media_type = mimetypes.guess_type(file.name)[0] or ""
    if file.name.startswith(".") or media_type.startswith(_MEDIA_TYPES):
        return False
    with file.open("rb") as content:
        return b"\0" in content.read(1 << 16)


def keep_other_files(target: Path, staging: Path, stem: str) -> None:
    """Copy the files of `target`, such as a model card, that the new export does not supersede."""
    superseded: set[str] = set()
    if (target / EXPORT_RECORD).exists():
        superseded |= {path.name for path in tokenizer_files(target)}
        # A whole model's config beside an adapter would make loaders look for weights that are
        # gone, and so would the reverse.
        if (target / f"{ADAPTER}.safetensors").exists() != (stem == ADAPTER):
            superseded |= set(CONFIGS)
    for path in target.glob("*"):
        if path.name not in superseded and not _OUR_WEIGHTS.fullmatch(path.name):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)


def set_aside(target: Path, run: str | None, resumed_at: int | None = None) -> None:
    """Rename `target` to `NAME.old1`, unless it is an export that `run` may replace.

    Args:
        run: The run's id, which its exports record.
        resumed_at: The step that the run resumes from, if training is about to start.
    """
    with ranks.raise_on_all_ranks(CheckpointError, f"Setting {target} aside"):
        if ranks.rank() != 0:
            return
        record = read_record(target)
        earlier = _outputs_of_earlier_releases(target.parent)
        # A user's own export may be named `tuned/` too, so `earlier` is moved only if the run's
        # folder has another sign of an earlier release.
        if (record and "verdict" not in record) or target.parent / TUNING in earlier:
            for path in earlier:
                if path != target:
                    _rename_to_old(path, "is of an earlier release")
        if record and not _may_replace(record, run, resumed_at):
            _rename_to_old(target, "held the weights of another run")
        # A Megatron checkpoint has subfolders, which its record lists as `entries`.
        elif target.is_file() or (
            target.is_dir() and "entries" not in record and _foreign_entry(target)
        ):
            _rename_to_old(target, "held files that scale_bema did not write")


def _may_replace(record: dict[str, Any], run: str | None, resumed_at: int | None) -> bool:
    if record.get("run") != run:
        return False
    if resumed_at is None or resumed_at == record["step"]:
        return True
    # An export of another step is from an abandoned branch of the run, unless an earlier launch
    # resumed from that step. Such a launch has set the export's verdict to null.
    return not record.get("verdict") and record["step"] < resumed_at


def _outputs_of_earlier_releases(folder: Path) -> list[Path]:
    """The folders that earlier releases told users to ship, such as `tuned/`."""
    records = {folder / name: read_record(folder / name) for name in EARLIER_MODELS}
    # A record with `checkpoints` is from `scale-bema average`, so the user chose that name.
    paths = [path for path, record in records.items() if record and "checkpoints" not in record]
    if folder / TUNED_MODEL in paths and (folder / TUNING).exists():
        paths.append(folder / TUNING)
    return paths


def _rename_to_old(path: Path, why: str) -> None:
    names = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{path} {why}, and is now {aside}.", stacklevel=3)


def withdraw_verdict(target: Path) -> None:
    """Set an export's verdict to null, because its run continues and will have a newer result."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
        if ranks.rank() == 0 and (record := read_record(target)).get("verdict"):
            with atomic_write(target / EXPORT_RECORD) as partial:
                partial.write_text(json.dumps(record | {"verdict": None}, indent=2))
