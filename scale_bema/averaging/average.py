"""This rank's share of the running average, and when it moves."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from scale_bema.averaging import kernels
from scale_bema.averaging.adapter import Adapter
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.shard import Piece, Region, Shard, paired
from scale_bema.errors import InputError, NonFiniteError, UnsupportedError

Weights = Literal["bema", "ema", "live"]

# Checking every weight before an update would be a second pass over memory. NaN reaches nearly all
# weights within a step, so a sample protects the average; reads and saves check every element.
_PROBED_TENSORS = 8
_PROBED_ELEMENTS = 1024


@dataclass
class Progress:
    """How far the average has come. The same on every rank."""

    step: int = 0
    """t, the number of applied optimizer steps."""
    origin: int | None = None
    """The step at which θ₀ was taken, once it has been."""

    def updates(self, config: BEMAConfig) -> int:
        return 0 if self.origin is None else (self.step - self.origin) // config.update_freq

    def correction(self, config: BEMAConfig, weights: Weights) -> float | None:
        """The α with which to read `weights`, or None if they are the live ones."""
        if weights not in get_args(Weights):
            raise InputError(f'The weights to read are "bema", "ema" or "live", not {weights!r}.')
        if weights == "live" or not self.updates(config):
            return None
        return config.alpha(self.step) if weights == "bema" else 0.0

    def why_live(self, config: BEMAConfig) -> str:
        origin = max(self.step, config.update_after) if self.origin is None else self.origin
        return (
            f"BEMA has made no update yet, so these are the live weights: this is step "
            f"{self.step}, and with update_freq={config.update_freq} and "
            f"update_after={config.update_after} the first comes at step "
            f"{origin + config.update_freq}. Lower update_freq for a run this short."
        )


class Average:
    """The EMA and θ₀, as fp32 tensors laid out like the adapter's masters."""

    def __init__(
        self,
        adapter: Adapter,
        config: BEMAConfig,
        device: torch.device | None = None,
        step: int | None = None,
    ) -> None:
        self.adapter, self.config, self._device = adapter, config, device
        self.progress = Progress((adapter.applied_steps() or 0) if step is None else step)
        self.ema: list[torch.Tensor] = []
        self.theta0: list[torch.Tensor] = []
        self._warned = False
        # Allocated now, so that a lack of memory shows at the start and not at `update_after`.
        self._extend()

    @torch.no_grad()
    def _extend(self) -> None:
        """Give state to the masters that have none. One that was frozen so far is its own mean."""
        for master in self.adapter.masters()[len(self.ema) :]:
            if not master.is_floating_point() or master.is_meta:
                raise UnsupportedError(
                    f"Trained weights of dtype {master.dtype} on device {master.device} "
                    f"cannot be averaged."
                )
            ema = master.detach().to(self._device or master.device, torch.float32, copy=True)
            self.theta0.append(ema.clone())
            self.ema.append(ema)

    @torch.no_grad()
    def before_step(self) -> None:
        """Take θ₀ at the last moment, so that weights loaded after `attach` count."""
        if len(self.adapter.shards) > len(self.ema):
            self._extend()
        if self.progress.origin is None and self.progress.step >= self.config.update_after:
            for ema, theta0, master in zip(
                self.ema, self.theta0, self.adapter.masters(), strict=True
            ):
                ema.copy_(theta0.copy_(master))
            self.progress.origin = self.progress.step

    def after_step(self) -> None:
        self.progress.step += 1
        step, origin = self.progress.step, self.progress.origin
        if origin is None or (step - origin) % self.config.update_freq:
            return
        masters = self.adapter.masters()
        if not _sample_is_finite(masters):
            raise NonFiniteError(
                f"{self.name_non_finite(masters)} holds NaN or infinity after step {step}: "
                f"training has diverged. This rank's average is as it was before the step."
            )
        kernels.update(self.ema, masters, self.config.beta(step))

    def correction(self, weights: Weights) -> float | None:
        """As `Progress.correction`, and warns once if there is no average to read yet."""
        alpha = self.progress.correction(self.config, weights)
        if alpha is None and weights != "live" and not self._warned:
            self._warned = True
            warnings.warn(self.progress.why_live(self.config), stacklevel=2)
        return alpha

    def pieces(self, thetas: Sequence[torch.Tensor], alpha: float | None) -> list[Piece]:
        """The weights read with `alpha`, in the model's dtype. Nothing is computed yet."""
        pieces = []
        for shards, working, ema, theta, theta0 in zip(
            self.adapter.shards, self.adapter.working(), self.ema, thetas, self.theta0, strict=True
        ):
            for shard in shards:
                piece = Piece.of(shard, theta, working.dtype)
                if alpha is not None:
                    state = Piece.of(shard, ema), Piece.of(shard, theta0)
                    piece = corrected_piece(piece, *state, alpha)
                pieces.append(piece)
        return pieces

    def name_non_finite(self, tensors: Sequence[torch.Tensor]) -> str:
        """The first parameter that is not finite in `tensors`, which are laid out like masters."""
        for shards, tensor in zip(self.adapter.shards, tensors, strict=True):
            for shard in shards:
                if not _is_finite(shard, tensor):
                    return shard.key
        return "The padding between parameters"


def corrected_piece(live: Piece, ema: Piece, theta0: Piece, alpha: float) -> Piece:
    """BEMA over three pieces that hold the same box."""

    def read(region: Region) -> torch.Tensor:
        return kernels.corrected(ema.read(region), live.read(region), theta0.read(region), alpha)

    return live._replace(read=read)


def live_pieces(adapter: Adapter) -> list[Piece]:
    """Every tensor that the model computes with."""
    pairs = [*paired(adapter.shards, adapter.working()), *adapter.unaveraged()]
    return [Piece.of(*pair) for pair in pairs]


def state_device(device: str | torch.device | None) -> torch.device | None:
    """The `device` argument, checked."""
    if device is None:
        return None
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f'`device` is "cpu", an accelerator or None, not {device!r}.') from error
    accelerator = torch.accelerator.current_accelerator()
    if parsed.type not in ("cpu", accelerator and accelerator.type):
        raise InputError(f"The state cannot be kept on device {device!r} on this machine.")
    return parsed


def _is_finite(shard: Shard, tensor: torch.Tensor) -> bool:
    return bool(shard.view(tensor.detach()).sum(dtype=torch.float32).isfinite())


@torch.no_grad()
def _sample_is_finite(masters: Sequence[torch.Tensor]) -> bool:
    sums = [
        master.view(-1)[:: 1 + master.numel() // _PROBED_ELEMENTS].sum(dtype=torch.float32)
        for master in masters[:: 1 + len(masters) // _PROBED_TENSORS]
        if master.is_contiguous()
    ]
    return all(total.isfinite() for total in sums)
