"""Swapping averaged weights into the model, and restoring the live ones bit for bit.

A swap writes to the engine's working weights, the copy that the model computes with. In mixed
precision those are the masters rounded, so the masters restore them and no backup is needed. Only
masters that double as working weights are backed up, as in fp32 training.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise

import torch
from torch.profiler import record_function

from scale_bema.averaging import kernels
from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.blend import LIVE, THETA, Blend, Move
from scale_bema.averaging.norm_statistics import Place
from scale_bema.averaging.placement import huge_pages_like
from scale_bema.averaging.state import AverageState
from scale_bema.errors import RESTART, NonFiniteError, UsageError
from scale_bema.hook.layers import Layers
from scale_bema.parallel import ranks

Swapped = Callable[[Choice], AbstractContextManager[None]]

_COPY_OF_LIVE = Blend(THETA, (Move(0.0, THETA, THETA),))
"""The live weights, swapped in like an average, so that an evaluation's writes are undone."""
_CHUNK = 1 << 20
"""The most elements that a CPU compares at a time."""


class Swap:
    """Knows which weights the model holds on this rank, and how to get the live ones back."""

    def __init__(self, average: AverageState, *, sharded: bool) -> None:
        self._average, self._adapter, self._sharded = average, average.adapter, sharded
        self._barrier = ranks.StoreBarrier() if self._adapter.refresh_is_collective else None
        self.depth = 0
        """How many swaps are open. They may nest."""
        self.in_model = LIVE
        self.copied_without_model = False
        """Whether the hook is a deep copy, made without its model, that has seen no step."""
        self._backups: dict[int, torch.Tensor] = {}
        """The masters that double as working weights, by index."""
        self._edits: list[tuple[int, int, torch.Tensor]] = []
        """Chunks of the working weights that differ from their masters: index, start, values."""
        self._live_statistics: dict[Place, torch.Tensor] = {}
        self._written: list[torch.Tensor] = []
        """A sample of what the swap put in the model, to notice writes inside the block."""
        self._restore_failed = False

    @contextmanager
    def evaluating(self, choice: Choice) -> Iterator[None]:
        """The model has the weights of `choice` inside, and afterwards all is as it was."""
        blend = self._average.blend(choice)
        if blend == LIVE and choice.weights != "live":  # an average that has made no update yet
            blend = _COPY_OF_LIVE
        with self._preserving(blend) as layers, layers.caches_rebuilt():
            yield

    @contextmanager
    def evaluating_in_turn(self) -> Iterator[Swapped]:
        """Yields a function like `evaluating` that goes from one choice straight to the next.

        The live weights come back once, at the end. All else is put back after each choice.
        """

        @contextmanager
        def swapped(choice: Choice) -> Iterator[None]:
            blend = self._average.blend(choice)
            self._switch_to(_COPY_OF_LIVE if blend == LIVE else blend)
            with layers.preserved(), self._adapter.preserve_engine_state(), layers.caches_rebuilt():
                yield

        with self._preserving(_COPY_OF_LIVE) as layers:
            yield swapped

    @contextmanager
    def _preserving(self, blend: Blend) -> Iterator[Layers]:
        if self.copied_without_model:
            raise UsageError(
                "This hook is a deep copy, which would swap its own copy of the model and not the "
                "original. To fork a run, copy `(model, optimizer, bema)` in one call. To keep an "
                "average, copy `bema.state_dict()`."
            )
        layers = Layers(self._adapter.modules, sharded=self._sharded)
        with (
            ranks.use_process_group(self._adapter.process_group),
            layers.preserved(),
            self._adapter.preserve_engine_state(),
            layers.caches_dropped(),
            self.with_weights(blend),
        ):
            yield layers

    @contextmanager
    def with_weights(self, blend: Blend) -> Iterator[None]:
        """The model has the weights that `blend` gives inside, and the former ones afterwards."""
        self._check_restored()
        outer, failed = self.in_model, False
        overwrites_live = blend != LIVE and outer == LIVE
        with self._adapter.around_weight_swap() if overwrites_live else nullcontext():
            self.depth += 1
            try:
                self._switch_to(blend)
                yield
            except BaseException:
                failed = True
                raise
            finally:
                self.depth -= 1
                if self.in_model != outer:
                    self._return_to(outer, failed=failed)

    def refuse(self, action: str) -> None:
        """Raise inside a swap. `action` names the call, for the message."""
        self._check_restored()
        if self.depth:
            raise UsageError(
                f"{action} was called inside `with bema.swapped()`, where the model holds averaged "
                f"weights. Nothing was changed; call it after the block."
            )

    def live_masters(self) -> list[torch.Tensor]:
        """θ, whether or not a swap has overwritten it in the engine."""
        masters = self._adapter.masters()
        return [self._backups.get(index, master.data) for index, master in enumerate(masters)]

    def live_statistics(self) -> dict[Place, torch.Tensor]:
        return self._live_statistics or self._average.statistics.live()

    def _switch_to(self, blend: Blend) -> None:
        """Change to other weights inside a swap, without the live ones in between."""
        finite = blend == self.in_model or self._write_to_model(blend)
        if not finite and (culprit := self._average.name_non_finite(self._adapter.working())):
            raise NonFiniteError(
                f"{culprit} holds NaN or infinity in the averaged weights at step "
                f"{self._average.progress.step}. {RESTART}"
            )

    def _return_to(self, blend: Blend, *, failed: bool) -> None:
        # A rank that failed alone must not enter a collective: the others may be waiting for it
        # in a different one. Without the restore its error goes up, and the launcher ends the job.
        if self._barrier and not self._restore_failed:
            self._restore_failed = not self._barrier.arrive(wait=failed)
        if not self._restore_failed:
            self._write_to_model(blend)

    def _check_restored(self) -> None:
        if self._restore_failed:
            raise UsageError(
                "An error left `with bema.swapped()` on this rank while other ranks stayed in it, "
                "so the live weights could not be put back. Restart from a checkpoint."
            )

    @torch.no_grad()
    def _write_to_model(self, blend: Blend) -> bool:
        """Put the weights that `blend` gives in the model. Returns whether they are finite."""
        self._average.placement.synchronize()
        self._adapter.prepare_write()
        workings = [working.data for working in self._adapter.working()]
        was_live, statistics = self.in_model == LIVE, self._average.statistics.live()
        if was_live:
            self._live_statistics = {place: t.clone() for place, t in statistics.items()}

        written, self._written = self._written, []
        undoes_a_write = bool(written) and not all(map(_close, _sample(workings), written))
        self.in_model, finite = blend, True
        blended = self._average.blended_statistics(blend, self._live_statistics)
        for place, buffer in statistics.items():
            buffer.copy_(blended[place])
        if blend == LIVE:
            self._restore(workings)
            self._adapter.restore_model()
        else:
            finite = self._read(blend, workings, back_up=was_live)
            self._written = [sample.clone() for sample in _sample(workings)]
            self._adapter.refresh_model()
        torch.clear_autocast_cache()  # which holds casts of the former weights

        if undoes_a_write:
            warnings.warn(
                "The weights were changed in place inside `with bema.swapped()`. That changed the "
                "averaged ones in the model, and is undone now. Change the live weights outside "
                "the block.",
                stacklevel=2,
            )
        return finite

    @record_function("bema.read")
    def _read(self, blend: Blend, workings: Sequence[torch.Tensor], *, back_up: bool) -> bool:
        """Write `blend` to `workings`. With `back_up`, first copy what no master can restore."""
        reader, masters = kernels.Reader(*blend.alphas), self.live_masters()
        room = self._room_for_backups(workings, masters) if back_up else {}

        def back_up_tensor(index: int) -> None:
            if index in room:
                self._backups[index] = room[index].copy_(masters[index])
            else:
                self._keep_edits(index, workings[index], masters[index])

        # Each tensor is backed up right before its write, while it is in the CPU's cache. But if
        # weights share memory, one's write would come before another's backup, so all go first.
        if back_up and _may_overlap(workings):
            for index in range(len(workings)):
                back_up_tensor(index)
            back_up, masters = False, self.live_masters()
        per_tensor = zip(workings, masters, *self._average.terms(blend, masters), strict=True)
        for index, (working, master, *terms) in enumerate(per_tensor):
            if back_up:
                if reader.replace_rounded(working, master, terms):
                    continue
                back_up_tensor(index)
            reader.write(working, terms)
        return reader.all_finite()

    def _room_for_backups(
        self, workings: Sequence[torch.Tensor], masters: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Empty tensors for the masters that a swap overwrites, each on its state's device."""
        state = next(iter(self._average.state.values()))
        overwritten = [i for i, m in enumerate(masters) if m.data_ptr() == workings[i].data_ptr()]
        on_host = [index for index in overwritten if state[index].is_cpu]
        room = dict(zip(on_host, huge_pages_like([masters[i] for i in on_host]), strict=True))
        return room | {
            index: torch.empty_like(masters[index], device=state[index].device)
            for index in overwritten
            if index not in room
        }

    def _keep_edits(self, index: int, working: torch.Tensor, master: torch.Tensor) -> None:
        """Copy the working weights that the loop has changed since the last step, as by a clamp."""
        size = _CHUNK if working.is_cpu else kernels.DEVICE_CHUNK  # each waits for the device
        for start in range(0, working.numel(), size):
            values, theta = (tensor.view(-1)[start : start + size] for tensor in (working, master))
            if _differs(values, theta.to(values)):
                self._edits.append((index, start, values.clone()))

    @record_function("bema.restore")
    def _restore(self, workings: Sequence[torch.Tensor]) -> None:
        for working, theta in zip(workings, self.live_masters(), strict=True):
            working.copy_(theta)
        for index, start, values in self._edits:
            workings[index].view(-1)[start : start + len(values)].copy_(values)
        self._backups, self._edits, self._live_statistics = {}, [], {}


def _may_overlap(tensors: Sequence[torch.Tensor]) -> bool:
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    apart = all(start + size <= next_start for (start, size), (next_start, _) in pairwise(spans))
    return not (apart and all(tensor.is_contiguous() for tensor in tensors))


def _differs(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bits, which on a CPU is ten times as fast as `torch.equal`. NaN equals NaN."""
    return bool((a.view(torch.uint8) ^ b.view(torch.uint8)).max())


def _sample(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of about a chunk of elements, spread evenly."""
    stride = 1 + 2 * (sum(map(torch.numel, tensors)) // _CHUNK)
    return [t.view(-1)[::stride] if t.is_contiguous() else t[:1] for t in tensors]


def _close(now: torch.Tensor, before: torch.Tensor) -> bool:
    """Equal up to the rounding that a cast leaves, or a change that was reversed."""
    before = before.to(now)
    if now.shape != before.shape or torch.equal(now, before):
        return True
    scale = before.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(now, before, 0, 4 * torch.finfo(now.dtype).eps * scale, equal_nan=True)
