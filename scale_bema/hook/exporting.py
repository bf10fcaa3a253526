"""Getting the weights out: into a folder, or one whole tensor after another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from scale_bema.averaging.average_set import Choice
from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError, UnsupportedError, UsageError
from scale_bema.export import tensors, writer
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.hook.layers import Layers
from scale_bema.hook.listener import EngineListener
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, TensorSpec


def export(
    listener: EngineListener,
    path: Path,
    choice: Choice,
    max_file_bytes: int = writer.MAX_FILE_BYTES,
    verdict: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """The work of `BEMA.export`. `options` are those of `format_for`."""
    average = listener.average
    with reading(listener):
        record = ExportRecord.of(average.averages, choice, average.progress)
        with ranks.raise_on_all_ranks(CheckpointError, f"Exporting to {path}"):
            model_format = _format(average.adapter, **options)
            mine = pieces(listener, choice, model_format.dtype_of)
        writer.export(path, mine, model_format, replace(record, verdict=verdict), max_file_bytes)


def check(adapter: Adapter, tokenizer: Any = None, target: Path | None = None) -> None:
    """Before training, raise on all ranks if the export at its end would fail.

    It writes all files but the weights to a temporary folder beside `target`. Whether `target` may
    be replaced is for `check_target` to say.
    """
    with ranks.raise_on_all_ranks(CheckpointError, "A trial of the final export"):
        model_format = _format(adapter, tokenizer=tokenizer)
        for shard, tensor in adapter.unaveraged():
            if tensor.dtype not in DTYPE_CODES:
                raise UnsupportedError(
                    f"{shard.key} has dtype {tensor.dtype}, which is not exported."
                )
        if ranks.rank() == 0:
            writer.rehearse(model_format, target)
    if target is not None:
        atomic.check_renames(target.parent)


class TensorStream(Iterator[tuple[str, torch.Tensor]]):
    """An iterator of names and whole tensors that also says in advance what it will yield.

    Attributes:
        specs: Each name's `shape` and `dtype`, in the order of the stream. A receiver such as vLLM
            allocates from these. Reading them involves no other rank.
    """

    def __init__(
        self, specs: dict[str, TensorSpec], stream: Iterator[tuple[str, torch.Tensor]]
    ) -> None:
        self.specs = specs
        self._stream = stream

    def __next__(self) -> tuple[str, torch.Tensor]:
        return next(self._stream)


def named_tensors(
    attached_listener: Callable[[], EngineListener], choice: Choice, **options: Any
) -> TensorStream:
    """The work of `BEMA.named_tensors`. `attached_listener` raises once the hook is detached.

    The arguments are checked at once. No collective is open between two tensors, so the caller may
    leave its loop early.
    """
    listener, action = attached_listener(), "Reading the weights"
    listener.verify()
    with ranks.raise_on_all_ranks(action=action):
        model_format = _format(listener.average.adapter, **options)
        mine = pieces(listener, choice, model_format.dtype_of)
    gathered = tensors.all_gathered(mine, action)
    with ranks.raise_on_all_ranks(action=action):
        weights = model_format.convert(gathered)
    progress, swapped_in = listener.average.progress, listener.swap.in_model
    step = progress.step
    names = sorted(weights)  # which keeps the tensors of one layer together

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        for name in names:
            now = attached_listener()
            if now.average.progress is not progress or progress.step != step:
                raise UsageError(
                    f"The average has moved on since `named_tensors()` was called at step {step}, "
                    f"so {name} would not match the tensors before it. Finish the loop before the "
                    f"next step or load, or call `named_tensors()` again."
                )
            if now.swap.in_model != swapped_in:
                raise UsageError(
                    "A swap began or ended since `named_tensors()` was called. Keep the call and "
                    "its loop on the same side of `with bema.swapped()`."
                )
            with ranks.use_process_group(now.average.adapter.process_group):
                tensor = tensors.read_whole(weights[name])
            yield name, tensor
            del tensor  # before the next one is allocated

    return TensorStream({name: tensors.spec_of(weights[name]) for name in names}, stream())


@contextmanager
def reading(listener: EngineListener) -> Iterator[None]:
    """Surround a read of the whole model, whose frozen weights must hold no merged adapter."""
    listener.verify()
    with Layers(listener.average.adapter.modules, sharded=listener.sharded).unmerged():
        yield


def pieces(
    listener: EngineListener,
    choice: Choice,
    dtype_of: Callable[[LazyShard], torch.dtype] = ModelFormat.dtype_of,
) -> list[LazyShard]:
    """This rank's part of every tensor of the model, with the trained ones as chosen."""
    average = listener.average
    blend, swap = average.blend(choice), listener.swap
    averaged = average.adapter.as_exported(average.pieces(blend, swap.live_masters()))
    others = {piece.shard: piece for piece in live.unaveraged_shards(average.adapter)}
    # Inside a swap to these weights, the model's own norm statistics are exported: the user may
    # have recomputed them. Otherwise they are averaged like the weights.
    if blend != swap.in_model:
        for place, values in average.blended_statistics(blend, swap.live_statistics()).items():
            for shard in average.statistics.shards[place]:
                others[shard] = LazyShard.of(shard, values, others[shard].dtype)
    unaveraged = average.adapter.as_exported([*others.values()])
    return [
        *(assembly.finite(assembly.cast(piece, dtype_of(piece))) for piece in averaged),
        *(assembly.cast(piece, dtype_of(piece)) for piece in unaveraged),
    ]


def _format(adapter: Adapter, **options: Any) -> ModelFormat:
    trained = [shard.key for shards in adapter.shards for shard in shards]
    return format_for(adapter.exported_model, trained=trained, **options)
