"""Swapping averaged weights into the model, and restoring it exactly afterwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.profiler import record_function

from scale_bema.averaging import kernels
from scale_bema.averaging.blend import LIVE, Blend
from scale_bema.averaging.state import AverageState
from scale_bema.errors import NonFiniteError, UsageError
from scale_bema.parallel.ranks import StoreBarrier


class Swap:
    def __init__(self, average: AverageState) -> None:
        self._average, self._adapter = average, average.adapter
        self._barrier = StoreBarrier() if self._adapter.refresh_is_collective else None
        self._depth = 0
        self._in_model = LIVE
        self._backups: dict[int, torch.Tensor] = {}  # masters that double as working weights
        self._restore_failed = False

    def refuse(self, action: str) -> None:
        """Raise inside a swap. `action` names the call, for the message."""
        self._check_restored()
        if self._depth:
            raise UsageError(
                f"{action} was called inside `with bema.swapped()`, where the model holds averaged "
                f"weights. Nothing was changed; call it after the block."
            )

    def live_masters(self) -> list[torch.Tensor]:
        """θ, whether or not a swap has overwritten it in the engine."""
        masters = self._adapter.masters()
        return [self._backups.get(index, master.data) for index, master in enumerate(masters)]

    @contextmanager
    def swapped_in(self, blend: Blend) -> Iterator[None]:
        """Let the model compute with the weights that `blend` gives. Swaps may nest."""
        self._check_restored()
        outer, failed = self._in_model, False
        self._depth += 1
        try:
            if blend != outer and not self._write_to_model(blend):
                culprit = self._average.name_non_finite(self._adapter.working())
                raise NonFiniteError(
                    f"{culprit} holds NaN or infinity in the averaged weights at step "
                    f"{self._average.progress.step}. Go back to a checkpoint from before that."
                )
            yield
        except BaseException:
            failed = True
            raise
        finally:
            self._depth -= 1
            if self._in_model != outer:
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
        if self._in_model == LIVE:
            self._back_up(workings)
        self._in_model, finite = blend, True
        terms = self._average.terms(blend, self.live_masters())
        if blend == LIVE:
            with record_function("bema.restore"):
                for working, theta in zip(workings, terms[0], strict=True):
                    working.copy_(theta)
            self._backups = {}
        else:
            with record_function("bema.read"):
                finite = kernels.read_into(workings, terms, blend.alpha, blend.pull)
        self._adapter.refresh_model()
        torch.clear_autocast_cache()
        return finite

    def _back_up(self, workings: Sequence[torch.Tensor]) -> None:
        """Copy the masters that a swap would overwrite, as in fp32, to the state's device."""
        state = next(iter(self._average.state.values()))
        self._backups = {
            index: master.detach().to(state[index].device, copy=True)
            for index, master in enumerate(self._adapter.masters())
            if master.data_ptr() == workings[index].data_ptr()
        }


@contextmanager
def preserve_module_state(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undo what an evaluation changes besides weights: modes, buffers and torch's random state."""
    layers = [layer for module in modules for layer in module.modules()]
    modes = [layer.training for layer in layers]
    # Other buffers are caches, such as rotary tables, which a layer keeps in step with attributes.
    buffers = [
        (layer, name, buffer, buffer.detach().clone())
        for layer in layers
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    ]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for layer, training in zip(layers, modes, strict=True):
            layer.training = training
        for layer, name, buffer, values in buffers:
            layer._buffers[name] = buffer
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:
                buffer.data = values
