"""The running statistics of BatchNorm and its kin, which must suit the weights beside them.

They are averaged with the weights. No other buffer is: masks, counters and unit vectors stay live.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn

from scale_bema.averaging import kernels
from scale_bema.averaging.blend import THETA, Blend, Update
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard, local_tensor

_BUFFERS = ("running_mean", "running_var")

Place = tuple[nn.Module, str]
"""A layer and the name of its buffer. The tensor itself is replaced by every `.to()`."""


def is_statistic(key: str) -> bool:
    return key.rpartition(".")[2] in _BUFFERS


class NormStatistics:
    """For each such buffer, one fp32 tensor under each of the `state_names`."""

    def __init__(self, adapter: Adapter, state_names: Sequence[str]) -> None:
        self._adapter, self._names = adapter, state_names
        self.shards: dict[Place, list[Shard]] = {}
        self._state: dict[Place, dict[str, torch.Tensor]] = {}
        self.follow_model()

    @property
    def keys(self) -> set[str]:
        return {shard.key for shards in self.shards.values() for shard in shards}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for state in self._state.values() for tensor in state.values())

    def follow_model(self) -> None:
        """Find the buffers under their present names. A new one starts at its live values."""
        layers = (layer for module in self._adapter.modules for layer in module.modules())
        places = {
            id(local_tensor(buffer)): (layer, name)
            for layer in layers
            for name, buffer in layer._buffers.items()
            if name in _BUFFERS and buffer is not None
        }
        self.shards = {}
        for shard, tensor in self._adapter.unaveraged() if places else ():
            if id(tensor) in places:
                self.shards.setdefault(places[id(tensor)], []).append(shard)
        self._state = {place: self._state[place] for place in self.shards if place in self._state}
        self.start_missing()

    def start_missing(self) -> None:
        for place in self.shards.keys() - self._state.keys():
            values = _buffer(place)
            self._state[place] = {n: values.to(torch.float32, copy=True) for n in self._names}

    def keep_only(self, keys: Collection[str]) -> None:
        """Drop the state of buffers that a load did not bring. The next step starts them again."""
        self._state = {p: s for p, s in self._state.items() if self.shards[p][0].key in keys}

    def live(self) -> dict[Place, torch.Tensor]:
        return {place: _buffer(place) for place in self.shards}

    def pairs(self, name: str) -> list[tuple[Shard, torch.Tensor]]:
        """The tensor of the state that is called `name`, shard by shard."""
        return [(s, self._state[place][name]) for place, some in self.shards.items() for s in some]

    def start(self, name: str) -> None:
        for place, values in self.live().items():
            self._state[place][name].copy_(values)

    def update(self, update: Update, beta: float | torch.Tensor) -> None:
        """Move toward the target's base only: extrapolating could give a negative variance."""
        live = self.live()
        states = [self._state[place][update.state] for place in live]
        targets = [self._term(update.target.base, place, live) for place in live]
        kernels.update(states, [targets], 0.0, beta, [*live.values()])

    def read(self, blend: Blend, live: Mapping[Place, torch.Tensor]) -> dict[Place, torch.Tensor]:
        return {
            place: kernels.blend([self._term(n, place, live) for n in blend.terms], *blend.alphas)
            for place in live
        }

    def _term(self, name: str, place: Place, live: Mapping[Place, torch.Tensor]) -> torch.Tensor:
        return live[place] if name == THETA else self._state[place][name]


def _buffer(place: Place) -> torch.Tensor:
    return local_tensor(getattr(*place)).data
