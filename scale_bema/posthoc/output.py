"""The options that both commands share, and the folder that they write."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.config_files import edited
from scale_bema.export.earlier_outputs import replacing
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.record import ExportRecord, read_record
from scale_bema.export.tensors import lazy, spec_of
from scale_bema.export.weights import Weights
from scale_bema.export.writer import MAX_FILE_BYTES, export
from scale_bema.file_names import BEMA_MODEL, EARLIER_MODELS, EXPORT_RECORD
from scale_bema.parallel import ranks
from scale_bema.posthoc.inputs import named_step
from scale_bema.posthoc.layout import Layout


@dataclass(frozen=True)
class Options:
    allow_pickle: bool = False
    hf_config: str | None = None
    model_key: str | None = None
    format: Literal["hf", "megatron", "both"] = "hf"
    """With "both", the result from Megatron's checkpoints is also written to `megatron/`."""
    dtype: torch.dtype | None = None
    """The dtype of the averaged tensors. None keeps the model's."""
    max_file_bytes: int = MAX_FILE_BYTES

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "Options":
        given = {f.name: flags[f.name] for f in fields(cls) if flags.get(f.name) is not None}
        if "dtype" in given:
            given["dtype"] = getattr(torch, given["dtype"])
        return cls(**given)


def check_output_dir(output_dir: Path, inputs: Collection[Path]) -> None:
    """Refuse a folder that would overwrite a part of the run, or pass for a checkpoint of it."""
    target = output_dir.resolve()
    for path in inputs:
        if target.exists() and path.resolve().is_relative_to(target):
            raise InputError(
                f"{output_dir} is or holds the input {path}. Choose another --output_dir."
            )

    def unnumbered(path: Path) -> Path:
        return path.parent.resolve() / re.sub("[0-9]+", "N", path.name)

    patterns = {unnumbered(path) for path in inputs if named_step(path) is not None}
    if named_step(target) is not None and unnumbered(target) in patterns:
        raise InputError(f"{output_dir} would pass for a checkpoint. Choose another name.")

    # A run's tuned weights could not be recreated. Earlier releases wrote no verdict, so their
    # results are recognised by their name and place.
    record = read_record(target)
    is_in_run = any(target.parent in path.resolve().parents for path in inputs)
    has_result_name = target.name in (BEMA_MODEL, *EARLIER_MODELS)
    if "verdict" in record or (record and is_in_run and has_result_name):
        raise InputError(f"{target} holds what a run has shipped. Choose another --output_dir.")


def write_result(
    target: Path, weights: Weights, layout: Layout, record: ExportRecord, options: Options
) -> None:
    """`weights` are the last checkpoint's, with the averaged tensors in place of its own."""
    if options.format == "megatron":
        # An earlier result is not replaced, because a run may since have saved checkpoints there.
        with (
            replacing(target, must_be_empty=True) as staging,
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
