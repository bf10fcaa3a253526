"""Writing and reading safetensors files in blocks. Its library saves only from whole tensors."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from scale_bema.errors import CheckpointError
from scale_bema.sharding.shard import Region, Shard, TensorSpec

BLOCK_BYTES = 32 << 20
"""How much of a tensor is in flight at once, unless a single row is larger."""

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def header(specs: Mapping[str, TensorSpec]) -> bytes:
    """The start of a file whose tensors follow in the order of `specs`."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, spec in specs.items():
        span = [position, position + spec.nbytes]
        entries[name] = {
            "dtype": DTYPE_CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": span,
        }
        position += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes. For a contiguous CPU tensor they are its own memory."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def blocks(shard: Shard, dtype: torch.dtype) -> Iterator[Shard]:
    """A box as runs of whole rows, each of about `BLOCK_BYTES` at most."""
    if not shard.size or 0 < shard.numel * dtype.itemsize <= BLOCK_BYTES:
        yield shard
    elif shard.numel:
        rows, *inner = shard.size
        stride = max(1, BLOCK_BYTES // (math.prod(inner) * dtype.itemsize))
        for row in range(0, rows, stride):
            offset = (shard.offset[0] + row, *shard.offset[1:])
            yield replace(shard, offset=offset, size=(min(stride, rows - row), *inner))


def read(path: Path, position: int, spec: TensorSpec, region: Region) -> torch.Tensor:
    """A part of the tensor that starts at `position`. Only the rows that it touches are read."""
    size = spec.shape
    if region:
        position += region[0].start * math.prod(size[1:]) * spec.dtype.itemsize
        size, region = (region[0].stop - region[0].start, *size[1:]), (slice(None), *region[1:])
    values = torch.empty(size, dtype=spec.dtype, device="cpu")
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        if file.readinto(as_bytes(values)) == values.nbytes:
            return values[region]
    raise CheckpointError(f"{path} was deleted or cut short while it was being read.")
