"""Whether calls of `load_state_dict` have changed any trained weight. It waits for the device."""

import torch

from scale_bema.sharding.adapter import Adapter


class LoadCheck:
    """Made just before the first load since a step."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._before = self._checksums()
        self.unverifiable: set[int] = set()
        """The ids of loaded parameters whose change this rank might not see."""

    def has_changed(self) -> bool:
        return self._before != self._checksums() or self._is_partial_and_unverifiable()

    def _checksums(self) -> list[float]:
        masters, shards = self._adapter.masters(), self._adapter.shards
        boxes = (s.view(masters[i].detach()) for i in self._adapter.stepped() for s in shards[i])
        return [box.sum(dtype=torch.float32).item() for box in boxes]

    def _is_partial_and_unverifiable(self) -> bool:
        """A load of all weights shows in every rank's sample. One of a few layers may not."""
        watcher = self._adapter.step_watcher
        held = watcher.weights() if watcher else ()
        weights = (p for module in self._adapter.modules for p in module.parameters())
        trained = {id(p) for p in weights if p.requires_grad and id(p) in held}
        return 0 < len(self.unverifiable & trained) < len(trained)
