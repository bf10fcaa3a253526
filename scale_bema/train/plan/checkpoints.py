"""The size and time of a run's checkpoints and exports."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from scale_bema.export.writer import MAX_FILE_BYTES
from scale_bema.train.plan.costs import FP32, Machine

TRAINING_GROUPS = 3
"""The masters and Adam's two moments."""


class Speed(NamedTuple):
    """What one CPU core does."""

    bytes_per_second: float
    seconds_per_piece: float

    def seconds(self, nbytes: float, pieces: float) -> float:
        return nbytes / self.bytes_per_second + pieces * self.seconds_per_piece


# `python -m benchmarks.checkpoints throughput` prints these three, and `offline` the fourth.
SAVE = Speed(2.66e9, 105e-6)
LOAD = Speed(3.79e9, 141e-6)
EXPORT = Speed(0.23e9, 158e-6)
OFFLINE_EXPORT = Speed(1.0e9, 39e-6)


@dataclass(frozen=True)
class ShardedModel:
    """The trained parameters. Each rank is taken to have one piece of every tensor."""

    parameters: int
    tensors: int
    ranks: int
    local_elements: int
    """The master weights of the fullest rank."""
    exported_width: int
    """The bytes of one exported weight."""


@dataclass(frozen=True)
class CheckpointCost:
    nbytes: int
    rank_bytes: int
    """The fullest rank's part, which a save in the background copies to host memory."""
    copy_seconds: float
    write_seconds: float
    load_seconds: float
    export_bytes: int
    export_writers: int
    export_seconds: float
    offline_export_seconds: float


def checkpoint_cost(
    model: ShardedModel, average_groups: int, machine: Machine, storage: float
) -> CheckpointCost:
    """`storage` is the bytes a second that the file system gives all ranks together."""
    groups = TRAINING_GROUPS + average_groups
    nbytes, rank_bytes = (FP32 * groups * n for n in (model.parameters, model.local_elements))
    export_bytes = model.exported_width * model.parameters
    files = math.ceil(export_bytes / MAX_FILE_BYTES)
    writers = min(files, model.ranks)
    busiest = math.ceil(files / writers) / files  # a file has one writer
    blended = 1 + average_groups  # a tuned mix reads the masters and all of the averages
    blended_bytes = FP32 * blended * model.parameters

    def slower(speed: Speed, own: float, pieces: float, moved: float) -> float:
        """The time of the busiest rank's core, or of the file system."""
        return max(speed.seconds(own, pieces), moved / storage)

    return CheckpointCost(
        nbytes=nbytes,
        rank_bytes=rank_bytes,
        copy_seconds=rank_bytes / (machine.link or machine.memory / 2),
        write_seconds=slower(SAVE, rank_bytes, groups * model.tensors, nbytes),
        load_seconds=slower(LOAD, rank_bytes, groups * model.tensors, nbytes),
        export_bytes=export_bytes,
        export_writers=writers,
        export_seconds=slower(
            EXPORT, busiest * export_bytes, busiest * model.tensors, export_bytes
        ),
        offline_export_seconds=slower(
            OFFLINE_EXPORT,
            blended_bytes,
            blended * model.tensors * model.ranks,
            blended_bytes + export_bytes,
        ),
    )
