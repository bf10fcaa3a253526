"""Swapping averaged weights into the model, and restoring it exactly afterwards."""

import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.profiler import record_function

from scale_bema.averaging import kernels
from scale_bema.averaging.blend import LIVE, Blend
from scale_bema.averaging.norm_statistics import Place
from scale_bema.averaging.placement import huge_pages_like
from scale_bema.averaging.state import AverageState
from scale_bema.errors import RESTART, NonFiniteError, UsageError
from scale_bema.parallel.ranks import StoreBarrier
from scale_bema.sharding.shard import local

# JOINED hook.module_state:
# What an evaluation changes in a model besides its weights.


@contextmanager
def preserve_module_state(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put back modes, buffers and the random state of torch, numpy and Python."""
    gpus = {p.get_device() for module in modules for p in module.parameters() if p.is_cuda}
    if not gpus and torch.cuda.is_initialized():  # offloaded weights compute on the current one
        gpus = {torch.cuda.current_device()}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for layer in (layer for module in modules for layer in module.modules()):
            stack.enter_context(_preserve_layer(layer))
        yield


@contextmanager
def _preserve_layer(layer: nn.Module) -> Iterator[None]:
    training, attributes, buffers = layer.training, dict(vars(layer)), dict(layer._buffers)
    copies = [(b, b.detach().clone()) for b in buffers.values() if b is not None and not b.is_meta]
    try:
        yield
    finally:
        layer.training = training
        # A layer that rebuilds a cache, such as a rotary table, notes its size in an attribute.
        # Elsewhere attributes stay: they may hold the evaluation's results, as in torchmetrics.
        caches = layer._non_persistent_buffers_set
        if any(layer._buffers.get(name) is not buffers.get(name) for name in caches):
            vars(layer).clear()
            vars(layer).update(attributes)
        for name in set(layer._buffers.keys()) - buffers.keys():
            del layer._buffers[name]
        for name, buffer in buffers.items():
            layer._buffers[name] = buffer
        for original, values in copies:
            with torch.inference_mode(original.is_inference()):
                if original.shape != values.shape or original.device != values.device:
                    original.data = values
                elif not (original.layout is torch.strided and 0 in original.stride()):  # expanded
                    original.data.copy_(values)


# JOINED hook.weight_caches:
# What layers derive from their weights: tables kept in eval mode, and merged adapters.
#
# Layers drop both in `train()` and `unmerge()`, so those are called at each end of a swap. Others
# compare a weight's count of writes, which is therefore another one inside each swap.

_swap_versions = itertools.count(1 << 30)


class WeightCaches:
    """Remembers the layers' modes, and which adapters are merged."""

    def __init__(self, modules: Sequence[nn.Module], *, sharded: bool) -> None:
        layers = (layer for module in modules for layer in module.modules())
        self._modes: dict[Any, bool] = {layer: layer.training for layer in layers}
        self._merged = {
            layer: list(getattr(layer, "merged_adapters", ()))
            for layer in filter(_is_merged, self._modes)
        }
        if any(sharded or not _can_unmerge(layer) for layer in self._merged):
            raise UsageError(
                "The live adapter is merged into the model, and would hide the average. Unmerge "
                "it first, and merge inside `with bema.swapped()`."
            )

    @contextmanager
    def dropped(self) -> Iterator[None]:
        """Afterwards the layers are as they were, without the rounding of a second merge."""
        merged = (local(weight).data for layer in self._merged for weight in layer.parameters())
        copies = [(weight, weight.to("cpu", copy=True)) for weight in merged]
        self._drop()
        try:
            yield
        finally:
            self._rebuild()
            for weight, values in copies:
                weight.copy_(values)

    def unmerged(self) -> AbstractContextManager[None]:
        return self.dropped() if self._merged else nullcontext()

    @contextmanager
    def rebuilt(self) -> Iterator[None]:
        """For other weights, inside `dropped`."""
        parameters = {p for layer in self._modes for p in layer.parameters(recurse=False)}
        weights = tuple(p for p in parameters if not p.is_inference())
        # The counts must come back, or autograd would refuse a backward pass across the swap.
        with _unsafe_preserve_version_counter(weights):
            versions = (next(_swap_versions),) * len(weights)
            torch._C._autograd._unsafe_set_version_counter(weights, versions)
            self._rebuild()
            try:
                yield
            finally:
                self._drop()

    def _drop(self) -> None:
        for layer in self._modes:
            if not layer.training and _reacts_to_train(layer):
                layer.train()
            if _is_merged(layer) and hasattr(layer, "unmerge"):
                layer.unmerge()

    def _rebuild(self) -> None:
        for layer, training in self._modes.items():
            if layer.training != training:
                layer.train(training)
        for layer, adapters in self._merged.items():
            if not _is_merged(layer):
                layer.merge(adapter_names=adapters) if adapters else layer.merge()


def _is_merged(layer: nn.Module) -> bool:
    return getattr(layer, "merged", None) is True


def _reacts_to_train(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train


def _can_unmerge(layer: nn.Module) -> bool:
    return hasattr(layer, "unmerge") or (not layer.training and _reacts_to_train(layer))


# JOINED hook.swap:
# Swapping averaged weights into the model, and restoring it exactly afterwards.

_CHUNK = 1 << 20
"""The most elements that a CPU compares at a time."""


class Swap:
    def __init__(self, average: AverageState) -> None:
        self._average, self._adapter = average, average.adapter
        self._barrier = StoreBarrier() if self._adapter.refresh_is_collective else None
        self.depth = 0
        self.in_model = LIVE
        self._backups: dict[int, torch.Tensor] = {}  # masters that double as working weights
        self._edits: list[tuple[int, int, torch.Tensor]] = []
        """Chunks of the working weights that differ from their masters: tensor, start, values."""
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
            self.show(blend)
            yield
        except BaseException:
            failed = True
            raise
        finally:
            self.depth -= 1
            if self.in_model != outer:
                self._return_to(outer, failed=failed)

    def show(self, blend: Blend) -> None:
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
        torch.clear_autocast_cache()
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
        """With `back_up`, first copy whatever the masters cannot restore."""
        reader, masters = kernels.Reader(*blend.alphas), self.live_masters()
        room = self._room_for_backups(workings, masters) if back_up else {}

        def back_up_tensor(index: int) -> None:
            if index in room:
                self._backups[index] = room[index].copy_(masters[index])
            else:
                self._keep_edits(index, workings[index], masters[index])

        # A tensor that is backed up right before its write is still in the cache for that. But if
        # weights share memory, one's write would come before another's backup.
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
        """For the masters that a swap overwrites, as in fp32. Each lies where its state does."""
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
    """By bits, which on a CPU takes a tenth of the time of `torch.equal`, and lets NaN pass."""
    return bool((a.view(torch.uint8) ^ b.view(torch.uint8)).max())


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
