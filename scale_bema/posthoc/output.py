"""The options that both commands share, and the folder that they write."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.config_files import edited
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord
from scale_bema.export.tensors import lazy, spec_of
from scale_bema.export.weights import Weights
from scale_bema.export.writer import MAX_FILE_BYTES, export
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.parallel import ranks
from scale_bema.posthoc.layout import Layout


@dataclass(frozen=True)
class Options:
    allow_pickle: bool = False
    hf_config: str | None = None
    model_key: str | None = None
    format: Literal["hf", "megatron", "both"] = "hf"
    """With "both", a Megatron checkpoint's result also has one in `megatron/`."""
    dtype: torch.dtype | None = None
    """Of the averaged tensors, in place of the model's."""
    max_file_bytes: int = MAX_FILE_BYTES


def check_new(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.glob("*"))):
        raise InputError(
            f"{target} exists and is not an empty folder. Delete it, or choose another "
            f"--output_dir."
        )


def write(
    target: Path, weights: Weights, layout: Layout, record: ExportRecord, options: Options
) -> None:
    """`weights` are a checkpoint's, with the tensors of the result."""
    if options.format == "megatron":
        check_new(target)  # a run may since have saved its checkpoints there
        with (
            atomic.staged(target, shared=False) as staging,
            ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"),
        ):
            _write_megatron(staging, weights, record)
        return

    def write_extras(folder: Path, dtype: torch.dtype) -> None:
        layout.write_files(folder)
        if "model_type" in layout.config and (options.dtype or not weights.is_model_folder):
            with edited(folder / "config.json") as config:  # `from_pretrained` loads in this dtype
                for key in {"dtype", *config.keys() & {"torch_dtype"}}:
                    config[key] = str(dtype).removeprefix("torch.")
        if options.format == "both" and weights.kind == "megatron":
            _write_megatron(folder / "megatron", weights, record)

    converted = layout.convert(weights.tensors)
    pieces = [lazy(name, spec_of(tensor), tensor.read) for name, tensor in converted.items()]
    model_format = ModelFormat(layout.stem, dict, write_extras, diffusers_lora=layout.for_diffusers)
    export(target, pieces, model_format, record, options.max_file_bytes)


def _write_megatron(root: Path, weights: Weights, record: ExportRecord) -> None:
    from scale_bema.export.weights import megatron

    if weights.kind != "megatron":
        raise InputError(
            f"--format megatron copies a `torch_dist` checkpoint of Megatron's with other weights, "
            f"and {weights.path} is not one."
        )
    megatron.write(weights.path, weights.tensors, root)
    (root / EXPORT_RECORD).write_text(json.dumps(record.as_json(), indent=2))
