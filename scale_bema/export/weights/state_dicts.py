"""Finding the model, the step and any average in a state dict from DCP or `torch.save`.

The model is the first of these that exists. If several match, `--model_key` must choose.

1. The tensors at the top level, if their names have dots, as a model's own state dict has.
2. The outermost dict under a usual key, such as "model" or "state_dict".
3. The outermost dict of floating-point tensors that is not the optimizer's or an average's.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from scale_bema.errors import InputError
from scale_bema.export.weights import megatron
from scale_bema.export.weights.base import Weights
from scale_bema.export.weights.dcp import DcpFolder
from scale_bema.export.weights.torch_file import TorchFile
from scale_bema.sharding.names import plain_name
from scale_bema.text import first_few

_MODEL = re.compile(r"(.*\.)?(model|module|state_dict|model_state|model_state_dict)")
_OPTIMIZER = re.compile(r"(^|\.)(opt|optim[^.]*|state)\.")
_STEP = re.compile(r"(^|\.)((global_)?step|iteration|iter_num)$")

Saved = DcpFolder | TorchFile
"""A nested state dict on disk. The key of an entry is the keys that lead to it, joined by dots."""


def load(path: Path) -> Saved:
    return TorchFile(path) if path.is_file() else DcpFolder(path)


def read(saved: Saved, *, everything: bool) -> Weights:
    """The model's state dict, or with `everything`, all tensors under their full keys."""
    if isinstance(saved, DcpFolder) and megatron.is_checkpoint(saved):
        return megatron.read(saved)
    if everything:
        return _weights(saved, "", {key: key for key in saved.specs})
    found = _candidates(saved)
    if len(chosen := _model_keys(found)) != 1:
        raise InputError(
            f"{saved.path} has tensors under {first_few(map(repr, found), 5) or 'no usual key'}. "
            f"Say which is the model with --model_key."
        )
    return _weights(saved, chosen[0], found[chosen[0]])


def models(saved: Saved) -> Iterator[Weights]:
    """Each state dict that may be a model, starting with the one that `read` would choose."""
    if isinstance(saved, DcpFolder) and megatron.is_checkpoint(saved):
        yield megatron.read(saved)
        return
    found = _candidates(saved)
    for outer in dict.fromkeys([*_model_keys(found), *found]):
        yield _weights(saved, outer, found[outer])


def _candidates(saved: Saved) -> dict[str, dict[str, str]]:
    """The dicts that may hold weights, by key. Each maps its entries' full keys to their names."""
    of_averages = tuple(f"{prefix}tensors." for prefix in average_prefixes(saved))
    dicts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in saved.specs:
        *outer, name = map(str, saved.paths.get(key, [key]))
        if not _STEP.match(name) and not key.startswith(of_averages):
            dicts[".".join(outer)][key] = name
    return {
        outer: names
        for outer, names in dicts.items()
        if _MODEL.fullmatch(outer) or not _OPTIMIZER.search(f"{outer}.")
        if any(saved.specs[k].dtype.is_floating_point and saved.specs[k].shape for k in names)
    }


def _model_keys(found: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The keys of the candidates that the rules at the top choose."""
    if any("." in name for name in found.get("", {}).values()):
        return [""]
    chosen = [outer for outer in found if _MODEL.fullmatch(outer)] or [*found]
    depth = min((outer.count(".") for outer in chosen), default=0)
    return [outer for outer in chosen if outer.count(".") == depth]


def _weights(saved: Saved, outer: str, names: Mapping[str, str]) -> Weights:
    live = _live_keys(saved)
    keys = {
        plain_name(name): live.get(plain_name(key), key)
        for key, name in names.items()
        if not key.endswith("_extra_state")
    }
    tensors = saved.tensors(keys.values())
    named = {name: tensors[key] for name, key in keys.items()}
    description = f"the weights under {outer!r}" if outer else "the saved weights"
    return Weights(saved.path, "state_dict", named, description)


def _live_keys(saved: Saved) -> dict[str, str]:
    """If Lightning's `state_dict` holds an average, map its keys to our callback's live weights."""
    starts = [f"{prefix.removesuffix('state.')}live." for prefix in average_prefixes(saved)]
    return {
        f"state_dict.{key.removeprefix(start)}": key
        for start in starts
        for key in saved.specs
        if key.startswith(start)
    }


def step(saved: Saved, *, of_optimizer: bool = False) -> int | None:
    """The loop's step count, or else the optimizer's, which restarts with a new optimizer."""
    keys = [
        k for k in saved.entries if _STEP.search(k) and bool(_OPTIMIZER.search(k)) == of_optimizer
    ]
    # A step that is nested deeper may be the count of a data loader or of an average.
    keys = [key for key in keys if of_optimizer or key.count(".") <= 1]
    value = saved.value(min(keys, key=len)) if keys else None
    return int(value) if isinstance(value, int | float) else None


def average_prefixes(saved: Saved) -> list[str]:
    """The key prefix of each `bema.state_dict()` in `saved`."""
    prefixes = (key.removesuffix("meta") for key in saved.entries if key.endswith("meta"))
    return [p for p in prefixes if all(p + name in saved.entries for name in ("version", "names"))]
