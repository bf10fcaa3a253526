"""Swapping averaged weights into the model, and restoring it exactly afterwards."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch.profiler import record_function

from scale_bema.averaging import kernels
from scale_bema.averaging.blend import LIVE, Blend
from scale_bema.averaging.norm_statistics import Place
from scale_bema.averaging.state import AverageState
from scale_bema.errors import RESTART, NonFiniteError, UsageError
from scale_bema.parallel.ranks import StoreBarrier

_CHUNK = 1 << 20
"""The most elements that are compared at a time."""


class Swap:
    def __init__(self, average: AverageState) -> None:
        self._average, self._adapter = average, average.adapter
        self._barrier = StoreBarrier() if self._adapter.refresh_is_collective else None
        self.depth = 0
        self.in_model = LIVE
        self._backups: dict[int, torch.Tensor] = {}  # masters that double as working weights
        self._edits: list[tuple[int, int, torch.Tensor]] = []
        """Chunks of the working weights that differ from their masters: tensor, chunk, values."""
        self._live_statistics: dict[Place, torch.Tensor] = {}
        self._written: list[torch.Tensor] = []  # a sample of what the swap put in the model
        self._restore_failed = False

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

    @contextmanager
    def swapped_in(self, blend: Blend) -> Iterator[None]:
        """Let the model compute with the weights that `blend` gives. Swaps may nest."""
        self._check_restored()
        writes = blend != LIVE and self.in_model == LIVE
        with self._adapter.around_weight_swap() if writes else nullcontext(), self._showing(blend):
            yield

    @contextmanager
    def _showing(self, blend: Blend) -> Iterator[None]:
        outer, failed = self.in_model, False
        self.depth += 1
        try:
            finite = blend == outer or self._write_to_model(blend)
            if not finite and (culprit := self._average.name_non_finite(self._adapter.working())):
                raise NonFiniteError(
                    f"{culprit} holds NaN or infinity in the averaged weights at step "
                    f"{self._average.progress.step}. {RESTART}"
                )
            yield
        except BaseException:
            failed = True
            raise
        finally:
            self.depth -= 1
            if self.in_model != outer:
                self._return_to(outer, failed=failed)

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
        if self.in_model == LIVE:
            self._back_up(workings)
        written, self._written = self._written, []
        undoes_a_write = not all(map(_close, _sample(workings), written))
        self.in_model, finite = blend, True
        terms = self._average.terms(blend, self.live_masters())
        statistics = self._average.blended_statistics(blend, self._live_statistics)
        for place, buffer in self._average.statistics.live().items():
            buffer.copy_(statistics[place])
        if blend == LIVE:
            with record_function("bema.restore"):
                for working, theta in zip(workings, terms[0], strict=True):
                    working.copy_(theta)
                for index, chunk, values in self._edits:
                    workings[index].view(-1).split(_CHUNK)[chunk].copy_(values)
            self._backups, self._edits, self._live_statistics = {}, [], {}
        else:
            with record_function("bema.read"):
                finite = kernels.read_into(workings, terms, *blend.alphas)
            self._written = [sample.clone() for sample in _sample(workings)]
        self._adapter.refresh_model()
        torch.clear_autocast_cache()
        if undoes_a_write:
            warnings.warn(
                "The weights were changed in place inside `with bema.swapped()`. That changed the "
                "averaged ones in the model, and is undone now. Change the live weights outside "
                "the block.",
                stacklevel=2,
            )
        return finite

    def _back_up(self, workings: Sequence[torch.Tensor]) -> None:
        """Copy what the masters cannot restore.

        That is the masters themselves where a swap overwrites them, as in fp32, and working
        weights that the loop has changed since the last step, as by a clamp.
        """
        state = next(iter(self._average.state.values()))
        self._backups, self._edits = {}, []
        self._live_statistics = {p: t.clone() for p, t in self._average.statistics.live().items()}
        for index, master in enumerate(self._adapter.masters()):
            working = workings[index]
            if master.data_ptr() == working.data_ptr():
                self._backups[index] = master.detach().to(state[index].device, copy=True)
                continue
            chunks = zip(*(t.data.view(-1).split(_CHUNK) for t in (working, master)), strict=True)
            self._edits += [
                (index, chunk, values.clone())
                for chunk, (values, theta) in enumerate(chunks)
                if _differs(values, theta.to(values))
            ]


def _differs(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By bits, which on a CPU takes a tenth of the time of `torch.equal`, and lets NaN pass."""
    return a.numel() > 0 and bool((a.view(torch.uint8) ^ b.view(torch.uint8)).max())


def _sample(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of about a chunk of elements, spread evenly."""
    stride = 1 + 2 * (sum(map(torch.numel, tensors)) // _CHUNK)
    return [t.view(-1)[::stride] if t.is_contiguous() else t[:1] for t in tensors]


def _close(now: torch.Tensor, before: torch.Tensor) -> bool:
    """Equal but for rounding, such as a cast leaves, or a move and its reverse."""
    before = before.to(now)
    if now.shape != before.shape or torch.equal(now, before):
        return True
    scale = before.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(now, before, 0, 4 * torch.finfo(now.dtype).eps * scale, equal_nan=True)
