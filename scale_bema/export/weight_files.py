"""Writing an export's weight files, on several ranks at once where they share a file system.

Each file has one writer, which opens it once and writes it from start to end. That is safe on any
mount. Hosts that write to one page of a file on NFS can undo each other's writes, and most bucket
mounts allow neither seeking nor appending.
"""

import os
import secrets
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import CheckpointError
from scale_bema.export import tensors
from scale_bema.export.tensors import Tensors
from scale_bema.parallel import ranks
from scale_bema.sharding.exchange import Exchange


def write(folder: Path, files: Mapping[str, Tensors], exchange: Exchange, action: str) -> None:
    """Write `files`, whose tensors read from `exchange`, to rank 0's `folder`. A collective."""
    for turn in _turns(folder, files):
        name = turn.get(ranks.rank())
        with ranks.raise_on_all_ranks(CheckpointError, action), ExitStack() as opened:
            file = None
            with exchange.serving(turn):
                if name:
                    file = opened.enter_context((folder / name).open("wb"))
                    _stream(file, files[name])
            if file:  # only now, because the other writers would have had to wait for this one
                file.flush()
                os.fsync(file.fileno())
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if ranks.rank() == 0:
            for name, contents in files.items():
                _check_size(folder / name, contents)


def _stream(file: BinaryIO, contents: Tensors) -> None:
    file.write(tensor_file.header(tensors.specs_of(contents)))
    for tensor in contents.values():
        for region in tensors.blocks(tensor):
            file.write(tensor_file.raw(tensor.read(region)))


def _check_size(path: Path, contents: Tensors) -> None:
    """A mount that uploads in the background may not show rank 0 another host's file yet."""
    specs = tensors.specs_of(contents)
    size = len(tensor_file.header(specs)) + sum(spec.nbytes for spec in specs.values())
    if (found := path.stat().st_size) != size:
        raise CheckpointError(f"Rank 0 sees {found:,} of the {size:,} bytes written to {path}.")


def _turns(folder: Path, files: Mapping[str, Tensors]) -> list[dict[int, str]]:
    """The files that are written at the same time, each under its writer's rank."""
    # The results of one computation stay with one writer, or its inputs would be sent to several.
    bundles = tensors.connected(
        {name: tensors.computations(contents.values()) for name, contents in files.items()}
    )
    # Evenly spaced ranks are on as many hosts as can be.
    count = min(len(bundles), ranks.world_size())
    writers = _sharing(folder, [n * ranks.world_size() // count for n in range(1, count)])
    turns: dict[int, dict[int, str]] = defaultdict(dict)
    loads = dict.fromkeys(writers, 0)
    for bundle in sorted(bundles, key=len, reverse=True):
        writer = min(loads, key=loads.__getitem__)
        for name in bundle:
            turns[loads[writer]][writer] = name
            loads[writer] += 1
    return list(turns.values())


def _sharing(folder: Path, candidates: list[int]) -> list[int]:
    """Rank 0, and those `candidates` whose new file in `folder` it sees at once. A collective.

    Nobody waits for a slow mount: leaving a rank out only costs speed.
    """
    if not candidates:
        return [0]
    prefix = ranks.broadcast_object(f".writer-{secrets.token_hex(8)}")
    probes = {rank: folder / f"{prefix}-{rank}" for rank in candidates}
    mine = probes.get(ranks.rank())
    if mine:
        with suppress(OSError):
            os.scandir(folder.parent).close()  # makes NFS drop what it has cached of the parent
            mine.touch()
    ranks.all_reduce_sum([0])  # a barrier
    seen = []
    for rank, probe in probes.items() if ranks.rank() == 0 else ():
        with suppress(OSError):
            probe.unlink()
            seen.append(rank)
    seen = ranks.broadcast_object(seen)
    if mine and ranks.rank() not in seen:
        with suppress(OSError):
            mine.unlink()
    return [0, *seen]
