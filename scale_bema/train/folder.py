"""The run's folder: one job at a time, and nothing in it overwritten by another run."""

import errno
import fcntl
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import yaml

from scale_bema.checkpoint import atomic, steps
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.provenance import redact
from scale_bema.train.settings import RunConfig

CONFIG, CHECKPOINTS, STOPPED = "config.yaml", "checkpoints", "stopped"
EXPORTS = ("bema", "model", "tuned")

_HEADER = "# The resolved settings of a scale_bema run. Format version 1.\n"
_OUTPUTS = (*EXPORTS, CHECKPOINTS, CONFIG, STOPPED, "metrics.jsonl", "tuning.json", "tensorboard")


@contextmanager
def claimed(folder: Path) -> Iterator[Path | None]:
    """Hold `folder` for this job, and yield its newest checkpoint. Every rank calls it."""
    with ExitStack() as held:
        newest = None
        with ranks.together(InputError, f"Opening {folder}"):
            if ranks.rank() == 0:
                _check_ours(folder)
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(folder))
                newest = _tidy(folder)
        # Better said now than at the first checkpoint, hours in.
        atomic.check_shared(folder)
        yield ranks.from_first(newest)


def write_config(folder: Path, config: RunConfig) -> None:
    text = yaml.safe_dump(redact(asdict(config)), sort_keys=False, allow_unicode=True)
    write_text(folder / CONFIG, _HEADER + text)


def write_text(path: Path, text: str) -> None:
    """Rank 0 replaces the file in one step. Every rank calls it."""
    with ranks.together(InputError, f"Writing {path}"):
        if ranks.rank() == 0:
            partial = path.with_name(f".{path.name}.partial")
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)


def _check_ours(folder: Path) -> None:
    config = folder / CONFIG
    if config.is_file() and config.read_bytes().startswith(_HEADER.partition(".")[0].encode()):
        return
    for name in _OUTPUTS:
        if (folder / name).exists():
            raise InputError(
                f"{folder} already has {name}, and is not a run of this trainer. "
                f"Choose another --output_dir."
            )


def _tidy(folder: Path) -> Path | None:
    steps.sweep(folder / CHECKPOINTS)
    (folder / STOPPED).unlink(missing_ok=True)
    for name in EXPORTS:
        atomic.recover(folder / name)
    if found := steps.complete(folder / CHECKPOINTS):
        return found[-1]
    if any((folder / name).exists() for name in EXPORTS):
        raise InputError(
            f"{folder} holds a finished model and no checkpoint to go on from, so training there "
            f"would overwrite it. Choose another --output_dir."
        )
    return None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when its process dies, so it is never stale."""
    with (folder / ".lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise InputError(
                f"Another job, on {file.read(255) or 'some machine'}, is running in {folder}. "
                f"Wait for it to end, or choose another --output_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warnings.warn(
                f"The file system of {folder} has no locks: a second job there cannot be refused.",
                stacklevel=1,
            )
        file.truncate(0)
        file.write(socket.gethostname())
        file.flush()
        yield
