"""Everything that can be set for a run."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from scale_bema.data import DataConfig
from scale_bema.errors import InputError
from scale_bema.metrics import MetricsConfig
from scale_bema.parallel.layout import Layout
from scale_bema.provenance import SnapshotConfig
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.backends.settings import TrainingSettings
from scale_bema.train.bema_settings import BEMASettings
from scale_bema.train.profiling import ProfileConfig


@dataclass(kw_only=True)
class RunConfig(MegatronSettings, DeepSpeedSettings):
    """Supervised fine-tuning with BEMA. Every setting is both a YAML key and a flag."""

    engine: Literal["deepspeed", "megatron"] = "deepspeed"
    """What trains the model."""
    output_dir: str | None = None
    """The run's folder. A run that is already there is resumed. By default one under `runs/`."""
    eval_every: int = 0
    """Steps between evaluations. There is always one at the end."""
    save_every: int = 500
    """Steps between checkpoints. There is always one at the end, and on SIGTERM or SIGUSR1."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep."""
    resume_from: str | None = None
    """Another run's checkpoint to go on from, until this run has one. Settings may differ."""
    exit_after_steps: int | None = None
    """Save and stop once this launch has taken so many steps."""
    bema: BEMASettings = field(default_factory=BEMASettings)
    data: DataConfig = field(default_factory=DataConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    snapshot: SnapshotConfig = field(default_factory=SnapshotConfig)

    def __post_init__(self) -> None:
        for names, accepts, expected in _RANGES:
            for name in names.split():
                value = getattr(self, name)
                if value is not None and not (math.isfinite(value) and accepts(value)):
                    raise InputError(f"{name} must be {expected}, not {value}.")
        if self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"min_lr {self.min_lr} is above lr {self.lr}.")
        self.profile.check_within(self.steps)
        self._check_engine()
        getattr(super(), "__post_init__", lambda: None)()

    def describe_engine(self, layout: Layout) -> str:
        """The engine and its ranks in words, once the settings are resolved."""
        engine = f"DeepSpeed ZeRO-{self.zero_stage}" if self.engine == "deepspeed" else "Megatron"
        return (
            f"{engine} on {layout.world_size:,} rank(s) (data {layout.data} × tensor "
            f"{layout.tensor} × pipeline {layout.pipeline} × context {layout.context}"
            f"{', sequence parallel' if layout.sequence_parallel else ''})"
        )

    def _check_engine(self) -> None:
        other, owner = {
            "deepspeed": ("megatron", MegatronSettings),
            "megatron": ("deepspeed", DeepSpeedSettings),
        }[self.engine]
        shared = {setting.name for setting in fields(TrainingSettings)}
        for setting in fields(owner):
            if setting.name not in shared and getattr(self, setting.name) != setting.default:
                raise InputError(
                    f"{setting.name} is a setting of --engine {other}, and this run's engine is "
                    f"{self.engine}."
                )


_RANGES: list[tuple[str, Any, str]] = [
    (
        "steps micro_batch_size global_batch_size keep_checkpoints exit_after_steps",
        lambda value: value >= 1 and value == int(value),
        "a whole number from 1 up",
    ),
    (
        "eval_every save_every lr min_lr lr_warmup_iters weight_decay clip_grad",
        lambda value: value >= 0,
        "0 or more",
    ),
    ("adam_eps distributed_timeout_minutes", lambda value: value > 0, "above 0"),
    ("adam_beta1 adam_beta2", lambda value: 0 <= value < 1, "at least 0 and below 1"),
    ("seed", lambda value: 0 <= value < 2**32, "from 0 to 2^32 − 1"),
]
