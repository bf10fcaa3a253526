"""The trainer's settings. Each field is a flag and a YAML key, and its docstring is its `--help`.

`data`, `metrics` and `snapshot` are the configs of those packages, and each engine adds its own
fields in `backends/ENGINE/settings.py`. The optimizer's settings have Megatron's names.
"""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig
from scale_bema.data import DataConfig
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.metrics import MetricsConfig
from scale_bema.parallel.layout import Layout
from scale_bema.provenance import SnapshotConfig

Precision = Literal["fp32", "bf16", "fp16"]
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

FIXED_ON_RESUME = (
    *("engine", "model", "precision", "seed", "global_batch_size", "clip_grad", "weight_decay"),
    *("lr", "min_lr", "lr_decay_style", "lr_warmup_iters", "adam_beta1", "adam_beta2", "adam_eps"),
    "lr_wsd_decay_iters",
)
"""A checkpoint records these. The layout, the length and the reporting may change at a resume."""

MUTUALLY_EXCLUSIVE = {
    "epochs": "steps",
    "warmup_ratio": "lr_warmup_iters",
    "gradient_accumulation_steps": "global_batch_size",
}
"""Pairs of settings that give the same quantity: one relative to the run, and one directly."""

ALL_LINEAR = "all-linear"
MAX_LORA_RANK = 4096
MAX_LORA_ALPHA = 2**20
MAX_PROFILED_STEPS = 1000

_AVERAGE_SETTINGS = [setting.name for setting in fields(BEMAConfig)]

# Names of settings, the test that their values must pass, and that test in words.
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


@dataclass
class BEMASettings:
    """Weight averaging, as in docs/methods.md.

    Unset values are `BEMAConfig`'s defaults.
    """

    enabled: bool | None = None
    """Average the weights. A bare `--bema`, or any other setting here, turns it on."""
    update_freq: int | None = None
    """Steps between updates. Leave it out to have it suit the run's length."""
    ema_power: float | None = None
    """How fast β, the newest weights' share of the EMA, decays. By default 0.5."""
    bias_power: float | None = None
    """How fast α, the size of the bias correction, decays. By default 0.2. 0 is the strongest
    correction, not none."""
    lag: float | None = None
    """Steps of head start for the schedules of α and β. By default 10."""
    update_after: int | None = None
    """The step at which the average starts. By default 0."""
    multiplier: float | None = None
    """How far one step moves the schedules of α and β. By default 1."""
    min_ema_multiplier: float | None = None
    """The least that β decays to. By default 0."""
    method: str | None = None
    """The kind of average, such as `bema`, `ema` or `power`. By default `auto`: BEMA with its
    correction measured."""
    decay: float | None = None
    """A constant decay for each update, in place of β's schedule."""
    gamma: float | None = None
    """The power average weighs step τ by τ^γ. By default 17."""
    extra: dict[str, dict[str, int | float | str | None]] = field(default_factory=dict)
    """More averages, each with the settings in which it differs: `{slow: {update_freq: 50}}`."""
    offload: Literal["theta0", "all"] | None = None
    """The part of the state to keep in pinned host memory."""
    tune: bool | None = None
    """At the end, fit the weights to ship on the held-out examples. By default on whenever
    averaging is. False turns it off, whatever else is set."""
    tune_examples: int | None = None
    """How many held-out examples that fit takes; the others test its result. By default a
    quarter, and at most 256."""

    def __post_init__(self) -> None:
        if self.tune_examples is not None and self.tune_examples < 1:
            raise InputError(f"bema.tune_examples must be at least 1, not {self.tune_examples}.")
        for name, own in self.extra.items():
            if unknown := own.keys() - _AVERAGE_SETTINGS:
                raise InputError(
                    f"bema.extra.{name} has no setting {min(unknown)!r}. It takes "
                    f"{', '.join(_AVERAGE_SETTINGS)}."
                )
        self.averages()  # raises if a value is out of range

    @property
    def tunes(self) -> bool:
        """Whether a run that averages also tunes."""
        return self.tune is not False

    def given(self) -> dict[str, Any]:
        """The settings that shape the averages, without those that are unset."""
        values = {name: getattr(self, name) for name in _AVERAGE_SETTINGS}
        values["extra"] = self.extra or None
        return {name: value for name, value in values.items() if value is not None}

    def averages(self) -> AverageSet | None:
        """The run's averages, or None if averaging is off."""
        asked = self.given() or self.offload or self.tune or self.tune_examples
        on = asked if self.enabled is None else self.enabled
        return AverageSet.from_json(self.given()) if on else None


@dataclass
class LoRASettings:
    """Training low-rank adapters with PEFT, on a frozen model. Needs `--engine deepspeed`."""

    enabled: bool | None = None
    """Train adapters in place of all weights. A bare `--lora`, or any other setting here, turns
    it on."""
    r: int | None = None
    """The rank of each adapter. By default 16."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha / r. By default twice r."""
    target_modules: str | list[str] | None = None
    """The layers to adapt, by the ends of their names, such as `q_proj v_proj`. By default
    `all-linear`: every linear layer but the output layer."""

    def __post_init__(self) -> None:
        if self.r is not None and not 1 <= self.r <= MAX_LORA_RANK:
            raise InputError(f"lora.r must be from 1 to {MAX_LORA_RANK:,}, not {self.r}.")
        if self.alpha is not None and not 0 < self.alpha <= MAX_LORA_ALPHA:
            raise InputError(
                f"lora.alpha must be above 0 and at most {MAX_LORA_ALPHA:,}, not {self.alpha}."
            )
        if not (targets := self._targets()) or (ALL_LINEAR in targets and len(targets) > 1):
            raise InputError(
                f"lora.target_modules must be names of layers, or {ALL_LINEAR} alone, not "
                f"{self.target_modules!r:.80}."
            )

    def adapters(self) -> dict[str, Any] | None:
        """The settings that shape the adapters, with defaults filled in. None if LoRA is off."""
        asked = self.r or self.alpha or self.target_modules
        if not (asked if self.enabled is None else self.enabled):
            return None
        r = self.r or 16
        return {"r": r, "alpha": float(self.alpha or 2 * r), "target_modules": self._targets()}

    def _targets(self) -> list[str]:
        """Spaces, commas, brackets and quotes all separate names."""
        given = ALL_LINEAR if self.target_modules is None else self.target_modules
        text = given if isinstance(given, str) else " ".join(given)
        return sorted(set(re.findall(r"[^\s,\[\]'\"]+", text)))


@dataclass
class ExactMatchSettings:
    """Scoring greedy answers to the held-out prompts. Needs `--engine deepspeed`."""

    enabled: bool | None = None
    """At each evaluation, report the share of answers that equal the held-out ones. A bare
    `--exact_match`, or any other setting here, turns it on."""
    answer_after: str = ""
    """Compare only the line that follows the last such marker, such as '####' for GSM8K, and
    numbers by their value. By default whole answers are compared."""
    max_new_tokens: int | None = None
    """The longest answer to generate. By default twice the longest held-out one."""
    batch_size: int | None = None
    """Prompts that one data-parallel rank answers at once. By default 16."""
    tune: bool = False
    """Tune the weights to ship by exact match in place of loss. Needs `--bema`."""

    def __post_init__(self) -> None:
        for name, limit in (("max_new_tokens", 2**20), ("batch_size", 2**16)):
            if (value := getattr(self, name)) is not None and not 1 <= value <= limit:
                raise InputError(f"exact_match.{name} must be from 1 to {limit:,}, not {value}.")
        if self.answer_after.isspace():
            raise InputError("exact_match.answer_after must be a marker, and is blank.")

    @property
    def on(self) -> bool:
        asked = self.answer_after or self.max_new_tokens or self.batch_size or self.tune
        return bool(asked if self.enabled is None else self.enabled)

    @property
    def tunes(self) -> bool:
        return self.on and self.tune


@dataclass
class ProfileSettings:
    """A torch.profiler trace of a few steps, in the run's `profiles/`."""

    first_step: int | None = None
    """The first step to trace, counted from 1. Profiling is off without it."""
    steps: int = 3
    """How many steps to trace. A trace stays in memory until its last step."""
    ranks: list[int] = field(default_factory=lambda: [0])
    """The global ranks that trace, such as `[0,8]`. Each writes its own file. By default 0."""

    def __post_init__(self) -> None:
        if self.first_step is not None and self.first_step < 1:
            raise InputError(f"profile.first_step counts from 1, and cannot be {self.first_step}.")
        if not 1 <= self.steps <= MAX_PROFILED_STEPS:
            raise InputError(
                f"profile.steps must be from 1 to {MAX_PROFILED_STEPS}, not {self.steps}."
            )
        if not self.ranks or min(self.ranks) < 0:
            raise InputError(f"profile.ranks must list ranks from 0 up, not {self.ranks}.")


@dataclass(kw_only=True)
class Settings:
    """The settings that every engine takes."""

    engine: Literal["deepspeed", "megatron"] = "deepspeed"
    """The engine that trains the model."""
    model: str | None = None
    """A Hugging Face causal LM, by name or folder. By default a tiny one with random weights."""
    precision: Precision | None = None
    """The dtype of the working weights and the exports. By default bf16 on GPUs that have it, fp16
    on others, and fp32 on a CPU."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""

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

    output_dir: str | None = None
    """The run's folder. A run that is already there is resumed. By default one under `runs/`."""
    seed: int = 0
    """Seeds the data order, dropout and the tiny model's weights."""
    distributed_timeout_minutes: float = 30
    """How long a rank waits for the others before it ends the job."""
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
    profile: ProfileSettings = field(default_factory=ProfileSettings)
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
        if self.epochs is not None:
            return  # The steps are not known yet. These checks run again on the resolved settings.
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
    """The `warmup_ratio` and the examples per rank that gave the warm-up and the batch, if any."""
