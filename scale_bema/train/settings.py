"""The trainer's settings that every engine takes. The optimizer's have Megatron's names."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from scale_bema.data import DataConfig
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.metrics import MetricsConfig
from scale_bema.parallel.layout import Layout
from scale_bema.provenance import SnapshotConfig
from scale_bema.train.bema_settings import BEMASettings
from scale_bema.train.exact_match.settings import ExactMatchSettings
from scale_bema.train.lora_settings import LoRASettings
from scale_bema.train.profiling import ProfileConfig

Precision = Literal["fp32", "bf16", "fp16"]
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(kw_only=True)
class Settings:
    """Supervised fine-tuning with BEMA. Every setting is both a YAML key and a flag."""

    engine: Literal["deepspeed", "megatron"] = "deepspeed"
    """What trains the model."""
    model: str | None = None
    """A Hugging Face causal LM, by name or folder. By default a tiny one with random weights."""
    precision: Precision | None = None
    """The dtype of the working weights and the exports. By default bf16 on GPUs that have it, fp16
    on others, and fp32 on a CPU."""
    steps: int = 100
    """Optimizer steps in the whole run."""
    epochs: float | None = None
    """Passes over the training data, in place of `steps`. Rounded up to a whole step."""
    micro_batch_size: int | None = None
    """Examples in one forward pass of one data-parallel rank. By default 2. With `packing`, more
    of them may share the same number of positions."""
    global_batch_size: int | None = None
    """Examples in one step. By default one micro-batch for each data-parallel rank."""
    gradient_accumulation_steps: int | None = None
    """Micro-batches in one step of each data-parallel rank, in place of `global_batch_size`. A run
    that is resumed on another number of ranks keeps its global batch."""
    packing: bool | None = None
    """Lay a step's examples end to end, without padding or attention across them. By default on,
    and on a resume as before."""
    max_tokens_per_micro_batch: int | None = None
    """Tokens in one packed forward pass. By default `micro_batch_size` times the length of the
    longest training example."""
    lr: float | None = None
    """Peak learning rate. By default 1e-4, and 3e-3 for the tiny model."""
    min_lr: float = 0.0
    """The learning rate that a decay ends at."""
    lr_decay_style: Literal["constant", "linear", "cosine", "wsd", "WSD"] = "constant"
    """What the learning rate does after warm-up. wsd (warm-up, stable, decay) holds the peak, and
    then falls linearly over the last `lr_wsd_decay_iters` steps."""
    lr_wsd_decay_iters: int | None = None
    """Steps of decay at the end of a wsd schedule. By default a tenth of the run."""
    lr_warmup_iters: int = 0
    """Steps of linear warm-up."""
    warmup_ratio: float | None = None
    """The share of the run's steps that warm up, in place of `lr_warmup_iters`. Rounded up."""
    weight_decay: float = 0.0
    """AdamW's decay, on matrices only."""
    adam_beta1: float = 0.9
    """AdamW's first-moment decay."""
    adam_beta2: float = 0.999
    """AdamW's second-moment decay."""
    adam_eps: float = 1e-8
    """AdamW's epsilon."""
    clip_grad: float = 1.0
    """Largest global gradient norm. 0 turns clipping off."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    seed: int = 0
    """Seeds the data order, dropout and the tiny model's weights."""
    distributed_timeout_minutes: float = 30
    """How long a rank waits for the others before it ends the job."""
    output_dir: str | None = None
    """The run's folder. A run that is already there is resumed. By default one under `runs/`."""
    eval_every: int = 0
    """Steps between evaluations. There is always one at the end."""
    save_every: int = 500
    """Steps between checkpoints. There is always one at the end, and on SIGTERM or SIGUSR1."""
    async_save: bool = True
    """Write checkpoints in the background, from a copy of the state in host memory."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints to keep."""
    resume_from: str | None = None
    """Another run's checkpoint to go on from, until this run has one. Settings may differ."""
    exit_after_steps: int | None = None
    """Save and stop once this launch has taken so many steps."""
    bema: BEMASettings = field(default_factory=BEMASettings)
    lora: LoRASettings = field(default_factory=LoRASettings)
    data: DataConfig = field(default_factory=DataConfig)
    exact_match: ExactMatchSettings = field(default_factory=ExactMatchSettings)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    snapshot: SnapshotConfig = field(default_factory=SnapshotConfig)

    def __post_init__(self) -> None:
        for names, accepts, expected in _RANGES:
            for name in names.split():
                value = getattr(self, name)
                if value is not None and not (math.isfinite(value) and accepts(value)):
                    raise InputError(f"{name} must be {expected}, not {value}.")
        if self.packing is False and self.max_tokens_per_micro_batch:
            raise InputError("max_tokens_per_micro_batch needs packing, which is turned off.")
        if self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"min_lr {self.min_lr} is above lr {self.lr}.")
        if self.lr_decay_style == "WSD":  # Megatron's spelling
            self.lr_decay_style = "wsd"
        if self.lr_wsd_decay_iters and self.lr_decay_style != "wsd":
            raise InputError(
                f"lr_wsd_decay_iters is set, but lr_decay_style is {self.lr_decay_style}, not wsd."
            )
        for name, on in (("lora", self.lora.adapters()), ("exact_match", self.exact_match.on)):
            if on and self.engine != "deepspeed":
                raise UnsupportedError(f"--{name} needs --engine deepspeed, not {self.engine}.")
        if self.exact_match.tunes and not (self.bema.averages() and self.bema.tunes):
            raise InputError("exact_match.tune needs --bema, with bema.tune left on.")
        if self.epochs is None:
            self._check_against_length()

    def _check_against_length(self) -> None:
        if (first := self.profile.first_step or 0) > self.steps:
            raise InputError(f"profile.first_step is {first}, in a run of {self.steps} steps.")
        if (decay := self.lr_wsd_decay_iters) and self.lr_warmup_iters + decay > self.steps:
            raise InputError(
                f"A warm-up of {self.lr_warmup_iters} steps and lr_wsd_decay_iters={decay} do not "
                f"fit in a run of {self.steps} steps."
            )


@dataclass(kw_only=True)
class ResolvedSettings(Settings):
    """The settings of a job that is about to start, with every default filled in."""

    precision: Precision
    micro_batch_size: int
    global_batch_size: int
    packing: bool
    lr: float
    output_dir: str
    layout: Layout
    relative: dict[str, float] = field(default_factory=dict)
    """What the batch and the warm-up were derived from. Those settings themselves are unset."""


_RANGES: list[tuple[str, Any, str]] = [
    (
        "steps micro_batch_size global_batch_size keep_checkpoints exit_after_steps "
        "gradient_accumulation_steps lr_wsd_decay_iters",
        lambda value: value >= 1 and value == int(value),
        "a whole number from 1 up",
    ),
    (
        "eval_every save_every lr min_lr lr_warmup_iters weight_decay clip_grad",
        lambda value: value >= 0,
        "0 or more",
    ),
    ("epochs adam_eps distributed_timeout_minutes", lambda value: value > 0, "above 0"),
    ("warmup_ratio", lambda value: 0 <= value <= 1, "from 0 to 1"),
    ("max_tokens_per_micro_batch", lambda value: 1 <= value < 2**31, "from 1 to 2^31 − 1"),
    # Far above any real run's, and below what overflows fp32, a timer or the host's memory.
    (
        "micro_batch_size gradient_accumulation_steps",
        lambda value: value <= 2**16,
        "at most 65,536",
    ),
    ("epochs distributed_timeout_minutes", lambda value: value <= 1e7, "at most 10,000,000"),
    ("lr min_lr weight_decay adam_eps", lambda value: value <= 1e30, "at most 1e30"),
    ("adam_beta1 adam_beta2", lambda value: 0 <= value < 1, "at least 0 and below 1"),
    ("seed", lambda value: 0 <= value < 2**32, "from 0 to 2^32 − 1"),
]
