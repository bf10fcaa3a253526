"""What the callback keeps in the Trainer's output folder, and where."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from scale_bema.checkpoint import atomic, store
from scale_bema.errors import CheckpointError
from scale_bema.file_names import AVERAGE_STATE, CALLBACK_REFERENCE, CALLBACK_STATE
from scale_bema.parallel import ranks
from scale_bema.run_folder import average_state


def save_into(checkpoint: Path, savers: Mapping[str, Callable[[Path], object]]) -> None:
    """Write the callback's folders, by name, out of sight, then move them into `checkpoint`.

    The Trainer resumes from its newest checkpoint folder, finished or not, so that folder must
    not appear while the state is still being written.
    """
    hidden = checkpoint.with_name(".bema-checkpoint")
    first, action = ranks.rank() == 0, f"Writing {checkpoint}"
    with ranks.raise_on_all_ranks(CheckpointError, action):
        for left_by_a_kill in {*hidden.glob("[!.]*"), *atomic.unfinished(hidden)} if first else ():
            atomic.remove(left_by_a_kill)
    for name, save in savers.items():
        save(hidden / f"{checkpoint.name}.{name}")
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if first:
            checkpoint.mkdir(parents=True, exist_ok=True)
            for name in (CALLBACK_STATE, CALLBACK_REFERENCE):
                if name in savers:
                    atomic.promote(hidden / f"{checkpoint.name}.{name}", checkpoint / name)
                else:  # from an earlier run to the same step
                    atomic.remove(checkpoint / name)
            with suppress(OSError):  # it is not there if nothing was saved
                hidden.rmdir()


def find_state(checkpoint: Path) -> Path | None:
    """The state in a checkpoint. A DeepSpeed engine has put it in its own tag folder."""
    found = None
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {checkpoint}"):
        if ranks.rank() == 0:
            places = [checkpoint / CALLBACK_STATE]
            if (latest := checkpoint / "latest").is_file():
                places.insert(0, checkpoint / latest.read_text().strip() / AVERAGE_STATE)
            found = next((place for place in places if place.is_dir()), None)
    return ranks.broadcast_object(found)


def saved_update_freq(state: Path) -> int:
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {state}"):
        averages, _ = average_state.settings(store.Store(state, average_state.KIND).meta)
    return averages.main.update_freq
