"""The learning rate and the random seed of a step. Both follow from its number alone."""

import hashlib
import math

from scale_bema.train.settings import ResolvedSettings


def learning_rate(settings: ResolvedSettings, step: int) -> float:
    """For `step`, counted from 1. The first step after warm-up has the peak."""
    warmup = settings.lr_warmup_iters
    if step <= warmup:
        return settings.lr * step / warmup
    decay = settings.steps - warmup
    if settings.lr_decay_style == "wsd":
        decay = settings.lr_wsd_decay_iters or min(decay, math.ceil(settings.steps / 10))
    progress = max(0, step - 1 - (settings.steps - decay)) / decay
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress,
        "wsd": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[settings.lr_decay_style]
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining


def step_seed(seed: int, step: int) -> int:
    """Hashed, so that adding a rank's number never gives the seed of a neighbouring step."""
    return 1 + int.from_bytes(hashlib.sha256(f"{seed}/{step}".encode()).digest()[:4]) // 4
