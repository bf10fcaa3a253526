"""DeepSpeed's ZeRO checkpoints, put together by DeepSpeed's own `zero_to_fp32`.

That reader would hold a whole model for each checkpoint. Here it is given tensors that stay on
disk, so all that it works out is where each parameter lies in the ranks' files.
"""

import io
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from scale_bema.errors import CheckpointError, UnsupportedError
from scale_bema.export.weights import torch_file
from scale_bema.export.weights.base import Weights, opened_on_demand, reading
from scale_bema.export.weights.torch_file import DiskTensor
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import TensorSpec

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_PARTITIONED_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_UNREADABLE = ("*mp_rank_01_*", "*layer_*_states.pt", "offloaded_tensors")
_OPTIMIZER = "*zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def step(folder: Path) -> int | None:
    return _model_state(folder).get("global_steps")


def read(folder: Path) -> Weights:
    state = _model_state(folder)
    if any(any(folder.glob(pattern)) for pattern in _UNREADABLE):
        raise UnsupportedError(
            f"{folder} is from tensor, pipeline or expert parallelism or from NVMe offload, whose "
            f"files DeepSpeed's zero_to_fp32.py cannot put together. A checkpoint that is saved "
            f"with this release's hook attached can be read."
        )
    with reading(folder):
        module = {plain_name(k): t for k, t in state["module"].items() if isinstance(t, DiskTensor)}
        buffers = set(map(plain_name, state["buffer_names"]))
        partitioned = not (folder / _WHOLE_MODEL).exists()
        # Under ZeRO-3 `module`'s parameters are empty. Under ZeRO-1 it alone has the frozen ones.
        tensors: dict[str, Any] = {
            k: t for k, t in module.items() if k in buffers or not partitioned
        }
        description = "the working weights of DeepSpeed, which saved no ZeRO partitions"
        if state["param_shapes"]:
            _check_ranks(folder, state["dp_world_size"], partitioned)
            tensors |= {k: t for k, t in _merged(folder.absolute()).items() if k not in buffers}
            description = "the fp32 masters of DeepSpeed's ZeRO"
    specs = {k: TensorSpec(tuple(t.shape), module.get(k, t).dtype) for k, t in tensors.items()}
    lazy = opened_on_demand(specs, lambda key: tensors[key].contiguous().read)
    return Weights(folder, "zero", lazy, description, buffers)


def _model_state(folder: Path) -> dict[str, Any]:
    for name in (_WHOLE_MODEL, _PARTITIONED_MODEL.format(0)):
        if (folder / name).exists():
            return torch_file.load(folder / name)
    raise CheckpointError(f"{folder} is incomplete: it has no *{_WHOLE_MODEL} of rank 0.")


def _check_ranks(folder: Path, world_size: int, partitioned: bool) -> None:
    names = {path.name.removeprefix("bf16_") for path in folder.iterdir()}
    for rank in range(world_size):
        for pattern in (_OPTIMIZER, _PARTITIONED_MODEL) if partitioned else (_OPTIMIZER,):
            if pattern.format(rank).removeprefix("*") not in names:
                raise CheckpointError(
                    f"{folder} is incomplete: it has no {pattern.format(rank)}, and {world_size} "
                    f"ranks wrote it."
                )


def _merged(folder: Path) -> dict[str, Any]:
    """Each parameter, as an object whose `contiguous()` gives a `DiskTensor`."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    def load(path: str, **options: object) -> Any:
        state = torch_file.load(folder / path)
        # BF16_Optimizer partitions as stage 1 does, but leaves the stage out.
        state.get("optimizer_state_dict", {}).setdefault("zero_stage", 1)
        return state

    discarded = io.StringIO()
    with (
        chdir(folder),  # the reader would take brackets in the path for a pattern
        patch.object(torch, "load", load),
        redirect_stdout(discarded),
        redirect_stderr(discarded),
    ):
        merged = get_fp32_state_dict_from_zero_checkpoint(".", tag=".", lazy_mode=True)
    return {plain_name(key): tensor for key, tensor in merged.items()}
