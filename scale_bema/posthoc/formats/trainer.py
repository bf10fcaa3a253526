"""The checkpoints of scale_bema's own trainer. Both its engines save under Hugging Face's names."""

from pathlib import Path

from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import CheckpointError
from scale_bema.export.source_files import local_folder
from scale_bema.file_names import TRAINER_STATE
from scale_bema.posthoc.formats.contents import Contents, Read, deferred
from scale_bema.run_folder.trainer_state import TrainerCheckpoint
from scale_bema.sharding.names import plain_name


def step(folder: Path) -> int:
    return _open(folder).run.step


def initial_model(folder: Path) -> Path | None:
    """The run's `--model`, if it is on this machine."""
    return local_folder(_open(folder).run.settings.get("model"))


def check_model_files(folder: Path) -> None:
    _open(folder).check_model_files()


def read(folder: Path) -> Contents:
    saved = _open(folder)
    stored = saved.state.tensors
    groups = {key: group for group in ("masters", "unaveraged") for key in stored[group]}
    keys = {name: key for key in groups if (name := saved.exported_as.get(key, plain_name(key)))}
    specs = {name: stored[groups[key]][key] for name, key in keys.items()}
    for name, key in keys.items():
        if key in saved.dtypes:
            specs[name] = specs[name]._replace(dtype=DTYPES[saved.dtypes[key]])

    def locate(name: str) -> Read:
        return saved.state.whole(groups[keys[name]], keys[name], verify_now=False).read

    unaveraged = {name for name, key in keys.items() if groups[key] == "unaveraged"}
    description = "the fp32 masters of scale_bema's trainer"
    return Contents(deferred(specs, locate), description, unaveraged, as_exported=True)


def _open(folder: Path) -> TrainerCheckpoint:
    if not (folder / TRAINER_STATE).is_dir():
        raise CheckpointError(
            f"{folder} is incomplete: it has no {TRAINER_STATE}/, so neither this command nor "
            f"`scale-bema export` can read it."
        )
    return TrainerCheckpoint.open(folder)
