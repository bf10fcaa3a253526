"""What a weights file does not say: which tensors are buffers, and which names mean the same."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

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


def _ending(key: str) -> str:
    return key.rpartition(".")[2]
