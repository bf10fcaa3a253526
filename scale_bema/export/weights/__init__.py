"""Anybody's checkpoint as whole tensors that stay on disk until they are read, in one process.

`base.locate` detects the format from the files' names, and each format has a reader in this folder.
DCP takes seconds to import, so the readers of pickles are imported only when they are needed.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.weights import model_folder, stores
from scale_bema.export.weights.base import Location, Weights, locate, pickles_in
from scale_bema.text import first_few

if TYPE_CHECKING:
    from scale_bema.export.weights.state_dicts import Saved


def open_weights(
    path: Path,
    *,
    allow_pickle: bool = False,
    model_key: str | None = None,
    only: Collection[str] | None = None,
) -> Weights:
    """The model in a checkpoint, whose files have been checked but not read.

    Args:
        path: A folder or a file.
        allow_pickle: Whether to read the formats whose files can run code.
        model_key: Where the model is in a saved state that has several.
        only: The tensors that will be read. A model folder's other files need not be there.
    """
    location = locate(path) or Location("safetensors", path)
    location.check_allowed(allow_pickle)
    if location.kind == "safetensors":
        weights = model_folder.read(path, only)
    elif location.kind == "trainer":
        weights = stores.read_trainer(location.path)
    elif location.kind == "store":
        weights = stores.read_store(location.path)
    else:
        from scale_bema.export.weights import state_dicts, zero

        if location.kind == "zero":
            weights = zero.read(location.path)
        else:
            weights = state_dicts.read(state_dicts.load(location.path), everything=bool(model_key))
    weights = replace(weights, path=path)

    for key, tensor in weights.tensors.items():
        if tensor.dtype not in DTYPE_CODES:
            raise CheckpointError(f"{path} has {key} in {tensor.dtype}, which is not read.")
    if not model_key:
        return weights
    inner = weights.under(f"{model_key.removesuffix('.')}.")
    if not inner.tensors:
        raise InputError(
            f"{path} has no tensor under --model_key {model_key}. It has "
            f"{first_few(weights.tensors, 3)}."
        )
    return inner


def all_weights(path: Path, allow_pickle: bool, model_key: str | None) -> Iterator[Weights]:
    """The model under `model_key`, or else every model in a checkpoint, the usual one first."""
    location = locate(path)
    if model_key:
        if location:
            yield open_weights(path, allow_pickle=allow_pickle, model_key=model_key)
        return
    if location and location.kind not in ("dcp", "torch"):
        yield open_weights(path, allow_pickle=allow_pickle)
    for file in sorted(path.glob("*.safetensors")):
        yield replace(model_folder.read(file), path=path)
    for saved in pickled_dicts(path, allow_pickle):
        from scale_bema.export.weights import state_dicts

        yield from (replace(weights, path=path) for weights in state_dicts.models(saved))


def pickled_dicts(path: Path, allow_pickle: bool) -> Iterator["Saved"]:
    """Each state dict from `torch.save` or DCP in a checkpoint, the model's own first."""
    if not allow_pickle:
        return
    from scale_bema.export.weights import state_dicts

    location = locate(path)
    own = location.path if location and location.kind in ("dcp", "torch") else None
    if own:
        yield state_dicts.load(own)
    for other in pickles_in(path):
        if other != own:
            with suppress(CheckpointError):  # such as a plain pickle of a data loader's position
                yield state_dicts.load(other)
