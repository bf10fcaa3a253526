"""What a weights file does not say: which tensors are buffers, and which names mean the same."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from scale_bema.export.tensors import blocks, first_row, read_whole
from scale_bema.sharding.shard import LazyShard

# BatchNorm's statistics, and the biases with which routers balance their experts.
_USUAL_BUFFERS = frozenset(
    {"running_mean", "running_var", "e_score_correction_bias", "expert_bias"}
)
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Architecture:
    """The defaults are for a model whose class is not known."""

    buffers: Collection[str] = _USUAL_BUFFERS
    """Whole names, and last parts of names."""
    ties: Mapping[str, list[str]] = field(default_factory=dict)
    prefix: str = ""
    """What a model with a head puts before the names of its base model."""

    @classmethod
    def of(cls, model: Any) -> "Architecture":
        """From a Transformers model, which needs no weights."""
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        # Transformers renames some modules as it loads, which leaves a name's last part alone.
        endings = set(map(_ending, buffers)) - {_ending(same[0]) for same in names.values()}
        return cls(
            buffers | endings | _USUAL_BUFFERS,
            {name: same for same in names.values() if len(same) > 1 for name in same},
            f"{model.base_model_prefix}.",
        )

    def is_buffer(self, key: str) -> bool:
        return key in self.buffers or _ending(key) in self.buffers

    def spellings(self, key: str) -> Iterator[str]:
        """The names under which another folder may hold this tensor, the likeliest first."""
        for name in (key, *self.ties.get(key, ())):
            for moved in (name, name.removeprefix(self.prefix), self.prefix + name):
                yield moved
                for new, old in _OLD_NAMES.items():
                    yield moved.replace(new, old)
                    yield moved.replace(old, new)


def is_mask_or_direction(versions: Sequence[LazyShard]) -> bool:
    """Whether one tensor is a mask in every checkpoint, or a unit vector. A mean would be neither.

    It tells such buffers by their values, where no class names them. The newest version is last.
    """
    newest = versions[-1]
    if newest.shard.numel < 2:
        return False
    if newest.shard.numel == max(newest.shard.shape):
        tolerance = max(torch.finfo(newest.dtype).eps / 2, 1e-5)
        if all(
            abs(read_whole(each).double().norm() - 1) <= tolerance for each in reversed(versions)
        ):
            return True
    # Nearly every weight fails on its first row. A tensor of only zeros or only ones may be any.
    row = first_row(newest)
    if not _has_mask_values(row) or all((newest.read(b) == row[0]).all() for b in blocks(newest)):
        return False
    return all(_has_mask_values(each.read(b)) for each in versions for b in blocks(each))


def _has_mask_values(values: torch.Tensor) -> bool:
    return bool(((values == 0) | (values == 1) | (values == -torch.inf)).all())


def _ending(key: str) -> str:
    return key.rpartition(".")[2]
