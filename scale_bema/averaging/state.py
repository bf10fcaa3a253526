"""This rank's share of the running averages, and what each optimizer step does to it."""

import math
import warnings
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.profiler import record_function

from scale_bema.averaging import kernels, weight_sample
from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.blend import LIVE, THETA, Blend, Update
from scale_bema.averaging.continuity import Continuity
from scale_bema.averaging.methods import Power
from scale_bema.averaging.norm_statistics import NormStatistics, Place
from scale_bema.averaging.placement import HostCopy, StatePlacement
from scale_bema.errors import RESTART, NonFiniteError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, Region, Shard, with_tensors

Tensors = Sequence[torch.Tensor]

_STEPS_TO_PEAK_MEMORY = 2
"""The second backward pass is the first that runs beside the optimizer's state."""

# NaN reaches nearly all weights within a step, so an update checks only this many tensors, and
# this many elements of each. Reads and saves check every element.
_NAN_TENSORS = 8
_NAN_ELEMENTS = 256


class AverageState:
    """The averages of the master weights that this rank holds.

    `state["ema"][i]` is an fp32 tensor that is laid out like `adapter.masters()[i]`. An update is
    therefore elementwise, and needs no other rank.
    """

    def __init__(
        self,
        adapter: Adapter,
        averages: AverageSet,
        placement: StatePlacement,
        step: int | None = None,
    ) -> None:
        self.adapter, self.averages, self.placement = adapter, averages, placement
        self.progress = Progress((adapter.applied_steps() or 0) if step is None else step)
        self.state: dict[str, list[torch.Tensor]] = {name: [] for name in averages.state_names}
        self.statistics = NormStatistics(adapter, averages.state_names)
        self.continuity = Continuity(self)
        self.step_tensor = torch.tensor([self.progress.step], device="cpu")
        """t, updated in place, so that a load can tell that a kept `state_dict` is stale."""
        self.sample_packer = weight_sample.Packer()
        self._steps_seen = 0
        self._allocated = 0  # how many masters have state
        self._native = {name: kernels.NativeUpdater(some) for name, some in self.state.items()}
        self._nan_check = NaNCheck()
        self._unconfirmed: deque[HostCopy] = deque()
        """A loss scaler's flags for the last steps, on their way from the GPU. Nonzero: skipped."""
        self._warned: set[str | None] = set()
        # Allocated now, so that a lack of memory shows at the start and not at `update_after`.
        self._allocate()

    # One optimizer step

    def before_step(self) -> None:
        """Get ready for the masters to change, and start the averages if their time has come."""
        if len(self.adapter.shards) > self._allocated:
            self._allocate()
        if self._unconfirmed:
            self.confirm_steps(wait=self._needs_exact_step())
        self.placement.wait_on_device()
        self._steps_seen += 1
        if self._steps_seen == _STEPS_TO_PEAK_MEMORY:
            # A power average is updated at most steps, too often to copy it from the host.
            for method in self.averages.methods:
                if isinstance(method, Power):
                    self.placement.move_beside(self.state[method.key], self.adapter.masters())
        self.continuity.before_step()

        # θ₀ is taken here and not in `attach`, so that weights loaded in between count.
        self.statistics.start_missing()
        for name in self.averages.start(self.progress):
            self.statistics.start(name)
            for tensor, master in zip(self.state[name], self.adapter.masters(), strict=True):
                tensor.copy_(master.detach(), non_blocking=master.is_cuda)
        self.continuity.watch()

    def after_step(self, skipped: torch.Tensor | None = None, *, idle: bool = False) -> None:
        """Count the step, and make the updates that are due.

        Args:
            skipped: A loss scaler's flag, which is not zero if it left the masters as they were.
            idle: Whether the step had no gradients.
        """
        if idle and self.progress.origin == self.progress.step and self._masters_are_theta0():
            self.progress.origins = {}  # weights may yet be loaded, so θ₀ is taken again

        if skipped is not None and not skipped.is_cpu:
            # Reading the flag would wait for the GPU. So the step counts as applied for now, and
            # if it was not, β becomes 0 on the GPU and the next step makes the update again.
            self._unconfirmed.append(HostCopy([skipped]))
        elif skipped:
            return
        else:
            self.progress.step += 1
        self.step_tensor.fill_(self.latest_step)
        self.continuity.after_step(idle=idle)
        if (step := self._nan_check.poll_failure()) is not None:
            raise self._diverged(step, RESTART)

        if updates := self._due(self.latest_step):
            applied = (
                1.0 if skipped is None or skipped.is_cpu else (skipped == 0).float().reshape(())
            )
            self._update(updates, applied)

    def _due(self, step: int) -> list[Update]:
        progress = replace(self.progress, step=step)
        return [update for method in self.averages.methods for update in method.due(progress)]

    def _update(self, updates: Sequence[Update], applied: float | torch.Tensor) -> None:
        """Hand each update to the kernel, with its β multiplied by `applied`."""
        masters, step = self.adapter.masters(), self.latest_step
        names = [name for update in updates for name in update.target.terms]
        inputs = [*masters, applied] if isinstance(applied, torch.Tensor) else masters
        with record_function("bema.update"):
            if not self._nan_check.sample(masters, self.adapter.shards, step):
                raise self._diverged(step, "This rank's average is as it was before the step.")
            with self.placement.side_stream(inputs, names):
                for update in updates:
                    kernels.update(
                        self.state[update.state],
                        self.terms(update.target, masters),
                        update.alpha,
                        update.beta * applied,
                        masters,
                        self._native[update.state],
                    )
            if self.statistics.shards:
                for update in updates:
                    self.statistics.update(update, update.beta * applied)

    @property
    def latest_step(self) -> int:
        """t, if none of the unconfirmed steps was skipped."""
        return self.progress.step + len(self._unconfirmed)

    def confirm_steps(self, *, wait: bool = True) -> None:
        """Count the steps whose flags have reached the host, or with `wait` all of them."""
        while self._unconfirmed and (wait or self._unconfirmed[0].has_arrived()):
            [skipped] = self._unconfirmed.popleft().result()
            if not skipped:
                self.progress.step += 1
            self.step_tensor.fill_(self.latest_step)

    def _needs_exact_step(self) -> bool:
        """Whether the next step may take θ₀ or make an update, which a skipped step puts off."""
        step = self.latest_step
        if self._due(step) or self._due(step + 1):
            return True
        return bool(self.averages.start(replace(self.progress, step=step)))

    def _masters_are_theta0(self) -> bool:
        """Only for the average's first step, in which every tensor of the state is θ₀."""
        self.placement.synchronize()
        starts, masters = next(iter(self.state.values())), self.adapter.masters()
        pairs = zip(starts, masters, strict=True)
        same = all(start.equal(master.detach().to(start)) for start, master in pairs)
        return same and any(map(torch.numel, masters))  # a rank without any cannot tell

    def _diverged(self, step: int, outcome: str) -> NonFiniteError:
        culprit = self.name_non_finite(self.adapter.masters()) or "A weight"
        return NonFiniteError(
            f"{culprit} holds NaN or infinity after step {step}: training has diverged. {outcome}"
        )

    # Reading

    def blend(self, choice: Choice) -> Blend:
        """As `AverageSet.blend`, and warns once if there is no average to read yet."""
        choice = self.averages.resolve(choice, self.progress)
        blend = self.averages.blend(choice, self.progress)
        if blend == LIVE and choice.weights != "live" and choice.average not in self._warned:
            self._warned.add(choice.average)
            warnings.warn(self.averages.no_update_warning(choice, self.progress), stacklevel=2)
        return blend

    def terms(self, blend: Blend, thetas: Tensors) -> list[Tensors]:
        """For each tensor that `blend` names, a list that is laid out like the masters."""
        return [thetas if name == THETA else self.state[name] for name in blend.terms]

    def pieces(self, blend: Blend, thetas: Tensors) -> list[LazyShard]:
        """The weights that `blend` gives, in the model's dtype. Nothing is computed yet."""
        self.placement.synchronize()
        per_master = zip(
            self.adapter.shards, self.adapter.working(), *self.terms(blend, thetas), strict=True
        )
        return [
            blended([LazyShard.of(shard, term) for term in terms], blend, working.dtype)
            for shards, working, *terms in per_master
            for shard in shards
        ]

    def blended_statistics(
        self, blend: Blend, live: Mapping[Place, torch.Tensor]
    ) -> dict[Place, torch.Tensor]:
        """The statistics that go with the weights of `blend`."""
        if not live:
            return {}
        return self.statistics.read(self.averages.without_extrapolation(blend, self.progress), live)

    def name_non_finite(self, tensors: Tensors) -> str | None:
        """The first parameter that is not finite in `tensors`, which are laid out like masters."""
        for shard, tensor in with_tensors(self.adapter.shards, tensors):
            if not shard.view(tensor.detach()).sum(dtype=torch.float32).isfinite():
                return shard.key
        return None  # padding may hold anything

    # Changes of the model and of the state

    def follow_model(self, trained: Collection[str] = ()) -> None:
        """Catch up with layers that were renamed or unfrozen, as `Adapter.follow_model` does."""
        # The group decides which rank owns a replicated tensor.
        with ranks.use_process_group(self.adapter.process_group):
            self.adapter.follow_model(trained)
            self.statistics.follow_model()
        self._allocate()

    def restart(
        self, progress: Progress, saved_sample: Mapping[Shard, torch.Tensor] | None = None
    ) -> None:
        """Go on from `progress`, which belongs to a state or to weights that were just loaded."""
        progress.run = progress.run or self.progress.run
        self.progress, self._nan_check = progress, NaNCheck()
        self._unconfirmed.clear()
        self.step_tensor.fill_(progress.step)
        self.continuity.after_restart(saved_sample or {})

    def release(self) -> None:
        """Free the state, even if a wrapper that could not be removed still refers to it."""
        self.placement.synchronize()
        self.state.clear()
        self._native.clear()

    @torch.no_grad()
    def _allocate(self) -> None:
        """Allocate state for the masters that have none, such as a layer that was unfrozen."""
        for master in self.adapter.masters()[self._allocated :]:
            if not master.is_floating_point() or master.is_meta:
                raise UnsupportedError(
                    f"Trained weights of dtype {master.dtype} on device {master.device} "
                    f"cannot be averaged."
                )
            for name, tensors in self.state.items():
                tensors.append(self.placement.allocate(name, master))
            self._allocated += 1


def blended(terms: Sequence[LazyShard], blend: Blend, dtype: torch.dtype) -> LazyShard:
    """A blend of pieces that hold the same box, to be written as `dtype`."""
    if len(terms) == 1:
        return terms[0]._replace(dtype=dtype)

    def read(region: Region) -> torch.Tensor:
        # A tensor may be in several moves, and may come from a disk.
        named = dict(zip(blend.terms, terms, strict=True))
        values = {name: term.read(region) for name, term in named.items()}
        return kernels.blend([values[name] for name in blend.terms], *blend.alphas)

    return LazyShard(terms[0].shard, dtype, read)


class NaNCheck:
    """Notices diverged weights without a second pass over them, and without waiting for a GPU."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, _Sample]] = deque()

    @torch.no_grad()
    def sample(
        self, masters: Sequence[torch.Tensor], shards: Sequence[Sequence[Shard]], step: int
    ) -> bool:
        """False if a master on the host is not finite. `poll_failure` has a GPU's result later."""
        some = slice(None, None, 1 + len(masters) // _NAN_TENSORS)
        for master, own in zip(masters[some], shards[some], strict=True):
            if not master.is_contiguous():
                continue
            stride = 1 + master.numel() // _NAN_ELEMENTS
            sample = _Sample(HostCopy([master.view(-1)[::stride]]), stride, own)
            if not master.is_cpu:
                self._pending.append((step, sample))
            elif not sample.is_finite():
                return False
        return True

    def poll_failure(self) -> int | None:
        """The step of a sample that has come back from an accelerator and is not finite."""
        while self._pending and self._pending[0][1].values.has_arrived():
            step, sample = self._pending.popleft()
            if not sample.is_finite():
                self._pending.clear()
                return step
        return None


class _Sample(NamedTuple):
    values: HostCopy
    """Every `stride`-th element of a master."""
    stride: int
    shards: Sequence[Shard]

    def is_finite(self) -> bool:
        """Padding does not count: an engine may leave it uninitialised."""
        [values] = self.values.result()
        if math.isfinite(values.sum(dtype=torch.float32)):
            return True
        bad = values.isfinite().logical_not().nonzero().flatten() * self.stride
        return not any(
            s.start <= at < s.start + s.numel for at in bad.tolist() for s in self.shards
        )
