"""The trainer's settings that every engine takes. Optimizer settings have Megatron's names."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(kw_only=True)
class TrainingSettings:
    """What to train, and how. The trainer fills in every None before an engine sees it."""

    model: str | None = None
    """A Hugging Face causal LM, by name or folder. By default a tiny one with random weights."""
    precision: Precision | None = None
    """By default bf16 on GPUs that have it, fp16 on others, and fp32 on a CPU."""
    steps: int = 100
    """Optimizer steps in the whole run."""
    micro_batch_size: int | None = None
    """Examples in one forward pass of one data-parallel rank. By default 2."""
    global_batch_size: int | None = None
    """Examples in one step. By default one micro-batch for each data-parallel rank."""
    lr: float | None = None
    """Peak learning rate. By default 1e-4, and 3e-3 for the tiny model."""
    min_lr: float = 0.0
    """The learning rate that a decay ends at."""
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after warm-up. Averaging takes the place of a decay."""
    lr_warmup_iters: int = 0
    """Steps of linear warm-up."""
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
