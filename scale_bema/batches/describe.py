"""The shape of every batch field under a layout, read off the classes with no rank running."""

from typing import NamedTuple

import torch

from scale_bema.batches import data_parallel, model_parallel
from scale_bema.batches.checked import dtype_name, require_positive, tensor_specs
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
) -> list[FieldShape]:
    """Every tensor of every class, for rows whose longest has `seq_len` and `response_len` tokens.

    `vocab_size` is the model's, with any padding of its own; it is rounded up to a multiple of
    the tensor-parallel size. `dtype` is that of the model's activations.
    """
    require_positive("global_batch_size", global_batch_size)
    if not 1 <= response_len < seq_len:
        raise InputError(
            f"response_len must be at least 1 and less than seq_len ({seq_len}), which includes "
            f"the prompt, not {response_len}."
        )
    padded = round_up(seq_len, layout.seq_multiple)
    whole = {"batch": global_batch_size, "seq_len": seq_len, "response_len": response_len}
    rows = data_parallel.rows_per_rank(global_batch_size, layout, micro_batch_size)
    micro = whole | {
        "batch": micro_batch_size,
        "seq_len": padded,
        "local_seq_len": model_parallel.local_seq_len(padded, layout),
        "hidden_seq_len": model_parallel.hidden_seq_len(padded, layout),
        "local_vocab": round_up(vocab_size, layout.tensor) // layout.tensor,
        "hidden_size": hidden_size,
    }
    activations = dtype if isinstance(dtype, str) else dtype_name(dtype)
    # The last column is the dtype that a run gives to fields declared as any float.
    classes: list[tuple[str, type, dict[str, int], str]] = [
        ("global", data_parallel.GlobalBatch, whole, "float32"),
        ("data", data_parallel.RankBatch, whole | {"batch": rows}, "float32"),
        ("data", data_parallel.MicroBatch, micro, "float32"),
        ("data", data_parallel.ScoredBatch, micro, "float32"),
        ("context", model_parallel.ContextBatch, micro, "float32"),
        ("tensor", model_parallel.TensorRankView, micro, activations),
        ("pipeline", model_parallel.StageInput, micro, "float32"),
        ("pipeline", model_parallel.StageActivation, micro, activations),
    ]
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
