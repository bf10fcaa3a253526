"""The shape of every batch field under a layout, read off the classes without starting ranks."""

import math
from typing import NamedTuple

import torch

from scale_bema.batches import data_parallel, model_parallel, packed
from scale_bema.batches.fields import dtype_name, require_positive, tensor_specs
from scale_bema.batches.rows import round_up
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout


class FieldShape(NamedTuple):
    """One row of the table of shapes."""

    group: str
    cls: str
    field: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    alignment: str


def describe_shapes(
    layout: Layout,
    *,
    global_batch_size: int,
    micro_batch_size: int,
    seq_len: int,
    response_len: int,
    hidden_size: int,
    vocab_size: int,
    dtype: torch.dtype | str,
    max_tokens: int | None = None,
    width_multiple: int = 1,
    chunk_len: int | None = None,
) -> list[FieldShape]:
    """Every tensor of every class, for rows whose longest has `seq_len` and `response_len` tokens.

    `vocab_size` is the model's, with any padding of its own; it is rounded up to a multiple of
    the tensor-parallel size. `dtype` is that of the model's activations.

    With `max_tokens`, micro-batches are what `pack` makes if all rows are that long. With
    `chunk_len`, logits are computed for at most so many positions at a time.
    """
    require_positive("global_batch_size", global_batch_size)
    if not 1 <= response_len < seq_len:
        raise InputError(
            f"response_len must be at least 1 and less than seq_len ({seq_len}), which includes "
            f"the prompt, not {response_len}."
        )
    padded = round_up(seq_len, layout.seq_multiple)
    # The size of each named dimension: `whole` in the global batch, `micro` in a micro-batch.
    whole = {"batch": global_batch_size, "seq_len": seq_len, "response_len": response_len}
    rows = data_parallel.rows_per_rank(global_batch_size, layout, micro_batch_size)
    micro, examples = whole | {"batch": micro_batch_size}, micro_batch_size
    if max_tokens is not None:
        length = round_up(seq_len, packed.example_multiple(layout))
        multiple = math.lcm(layout.seq_multiple, width_multiple)
        fitting = max(1, packed.usable_tokens(max_tokens, multiple) // length)
        share = math.ceil(global_batch_size / layout.data)
        micro_batches = math.ceil(share / fitting)
        examples = math.ceil(share / micro_batches)
        padded = round_up(examples * length, multiple)
        micro |= {"batch": 1, "bounds": 1 + math.ceil(padded / length)}
    micro |= {
        "seq_len": padded,
        "local_seq_len": model_parallel.local_seq_len(padded, layout),
        "hidden_seq_len": model_parallel.hidden_seq_len(padded, layout),
        "local_vocab": round_up(vocab_size, layout.tensor) // layout.tensor,
        "hidden_size": hidden_size,
    }
    micro["chunk_len"] = min(
        chunk_len or 0, examples * response_len, micro["batch"] * micro["local_seq_len"]
    )
    activations = dtype if isinstance(dtype, str) else dtype_name(dtype)
    logits = model_parallel.LogitChunk if chunk_len else model_parallel.TensorRankView
    # The last column is the dtype that a run gives to fields declared as any float.
    classes: list[tuple[str, type, dict[str, int], str]]
    if max_tokens is None:
        classes = [
            ("data", data_parallel.RankBatch, whole | {"batch": rows}, "float32"),
            ("data", data_parallel.MicroBatch, micro, "float32"),
            ("data", data_parallel.ScoredBatch, micro, "float32"),
            ("context", model_parallel.ContextBatch, micro, "float32"),
            ("tensor", logits, micro, activations),
            ("pipeline", model_parallel.StageInput, micro, "float32"),
        ]
    else:
        classes = [
            ("data", packed.PackedBatch, micro, "float32"),
            ("context", packed.PackedContextBatch, micro, "float32"),
            ("tensor", logits, micro, activations),
            ("pipeline", packed.PackedStageInput, micro, "float32"),
        ]
    classes.insert(0, ("global", data_parallel.GlobalBatch, whole, "float32"))
    classes.append(("pipeline", model_parallel.StageActivation, micro, activations))
    return [
        FieldShape(
            group,
            cls.__name__,
            spec.name,
            spec.dims,
            tuple(sizes[dim] for dim in spec.dims),
            {"integer": "int64", "float": any_float}.get(spec.dtype_label, spec.dtype_label),
            spec.alignment,
        )
        for group, cls, sizes, any_float in classes
        for spec in tensor_specs(cls)
    ]
