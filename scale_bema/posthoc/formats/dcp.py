"""The model and the step among all that FSDP's users save with `torch.distributed.checkpoint`."""

import re
from collections import defaultdict
from pathlib import Path

from scale_bema.errors import InputError
from scale_bema.posthoc.formats import disk_tensor, megatron
from scale_bema.posthoc.formats.contents import Contents
from scale_bema.posthoc.formats.dcp_reader import DcpFolder
from scale_bema.sharding.names import plain_name
from scale_bema.text import first_few

_MODEL = re.compile(r"(.*\.)?(model|module|state_dict|model_state|model_state_dict)")
_OPTIMIZER = re.compile(r"(^|\.)(opt|optim[^.]*|state)\.")
_STEP = re.compile(r"(^|\.)(global_)?step$")
_LIGHTNING_STATE = "meta.pt"
_ACCELERATE_OPTIMIZER = "optimizer_0"


def step(folder: Path) -> int | None:
    """The step that the training loop saved."""
    if (folder / _LIGHTNING_STATE).exists():
        return disk_tensor.load(folder / _LIGHTNING_STATE).get("global_step")
    return _saved_step(DcpFolder(folder), in_optimizer=False)


def optimizer_step(folder: Path) -> int | None:
    """The optimizer's own count, which starts again if the optimizer does."""
    beside = folder.parent / _ACCELERATE_OPTIMIZER
    return _saved_step(DcpFolder(beside if beside.is_dir() else folder), in_optimizer=True)


def _saved_step(saved: DcpFolder, *, in_optimizer: bool) -> int | None:
    keys = [
        k for k in saved.entries if _STEP.search(k) and bool(_OPTIMIZER.search(k)) == in_optimizer
    ]
    # One that is further in may be the count of a data loader or of an average.
    keys = [key for key in keys if in_optimizer or key.count(".") <= 1]
    value = saved.value(min(keys, key=len))() if keys else None
    return int(value) if isinstance(value, int | float) else None


def read(folder: Path, model_key: str | None) -> Contents:
    saved = DcpFolder(folder)
    if megatron.wrote(saved):
        return megatron.read(saved)
    # With a `model_key`, the caller picks from all of them.
    names = dict(zip(saved.specs, saved.specs, strict=True)) if model_key else _model_names(saved)
    tensors = saved.tensors(key for key in names if not key.endswith("_extra_state"))
    key, name = next(iter(names.items()), ("", ""))
    under = key.removesuffix(name).removesuffix(".") or model_key
    place = f"under {under!r}" if under else "at the top"
    named = {plain_name(names[key]): tensor for key, tensor in tensors.items()}
    return Contents(named, f"the weights {place} of a torch.distributed.checkpoint")


def _model_names(saved: DcpFolder) -> dict[str, str]:
    """The keys of the one state dict that is the model, with their names in the model."""
    state_dicts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in saved.specs:
        *outer, name = map(str, saved.paths.get(key, [key]))
        if not _STEP.match(name):
            state_dicts[".".join(outer)][key] = name
    found = [
        outer
        for outer, names in state_dicts.items()
        if (_MODEL.fullmatch(outer) or not _OPTIMIZER.search(f"{outer}."))
        and any(
            saved.specs[key].dtype.is_floating_point and saved.specs[key].shape for key in names
        )
    ]
    if "" in found and any("." in name for name in state_dicts[""].values()):
        return state_dicts[""]
    likely = [outer for outer in found if _MODEL.fullmatch(outer)] or found
    outermost = [o for o in likely if o.count(".") == min(each.count(".") for each in likely)]
    if len(outermost) != 1:
        raise InputError(
            f"{saved.folder} has tensors under {first_few(map(repr, found or state_dicts), 5)}. "
            f"Say which is the model with --model_key."
        )
    return state_dicts[outermost[0]]
