"""The trainer's Megatron settings, and the layout that they ask for. Needs no torch."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Literal

from scale_bema.engines.megatron.architecture import DENSE_TYPES, Architecture, unsupported_feature
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.settings import Settings

_PARALLEL_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
)


@dataclass(kw_only=True)
class MegatronSettings(BackendSettings):
    """Settings of `--engine megatron`, under Megatron's own names."""

    tensor_model_parallel_size: int = 1
    """Ranks that split each layer's heads and matrices."""
    pipeline_model_parallel_size: int = 1
    """Ranks that split the layers."""
    virtual_pipeline_model_parallel_size: int | None = None
    """Groups of layers on each pipeline rank, interleaved to shorten the pipeline's idle time."""
    sequence_parallel: bool = False
    """Between layers, split the positions over the tensor-parallel ranks."""
    context_parallel_size: int = 1
    """Ranks that split each sequence, in attention too."""
    use_distributed_optimizer: bool = False
    """Split master weights, Adam's moments and the average over the data-parallel ranks."""
    overlap_grad_reduce: bool = False
    """Reduce gradients while the backward pass runs."""
    overlap_param_gather: bool = False
    """Gather the distributed optimizer's weights while the forward pass runs."""
    make_vocab_size_divisible_by: int = 128
    """Pad each tensor rank's vocabulary to a multiple of this. The loss does not change."""
    recompute_granularity: Literal["selective", "full"] | None = None
    """Recompute attention, or whole layers as `activation_checkpointing` does."""
    transformer_impl: Literal["local", "transformer_engine"] | None = None
    """Whose layers to use. By default Transformer Engine's, on a GPU where it is installed."""

    def __str__(self) -> str:
        return "Megatron"

    @property
    def chunks_per_rank(self) -> int:
        return self.virtual_pipeline_model_parallel_size or 1

    def complete(self, settings: Settings, given: Set[str], notes: list[str]) -> Settings:
        for name in (*_PARALLEL_SIZES, "make_vocab_size_divisible_by"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise InputError(f"{name} must be at least 1, not {size}.")
        if self.overlap_param_gather and not (
            self.use_distributed_optimizer and self.overlap_grad_reduce
        ):
            raise InputError(
                "overlap_param_gather needs use_distributed_optimizer and overlap_grad_reduce."
            )
        if settings.activation_checkpointing and self.recompute_granularity == "selective":
            raise InputError(
                "activation_checkpointing recomputes whole layers, and recompute_granularity="
                "selective only attention. Set one of them."
            )
        return settings

    def refuse_unused(self, settings: Settings, given: Set[str]) -> None:
        turned_off = "activation_checkpointing" in given and not settings.activation_checkpointing
        if turned_off and self.recompute_granularity == "full":
            raise InputError(
                "activation_checkpointing is false, but recompute_granularity=full turns it on. "
                "Set one of them."
            )

    def environment(self) -> dict[str, str]:
        # Kernels then start in launch order, so a collective overlaps the matmul that follows it.
        overlaps = self.tensor_model_parallel_size > 1 or self.context_parallel_size > 1
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if overlaps else {}

    def model_ranks(self) -> int:
        tensor, pipeline = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        return tensor * pipeline * self.context_parallel_size

    def layout(self, world_size: int, model_config: Any) -> Layout:
        model = _supported_architecture(model_config)
        if world_size < 1:
            raise InputError(f"The world size must be at least 1, not {world_size}.")
        if errors := _layout_errors(self, world_size, model):
            raise InputError(
                f"This layout cannot work. {' '.join(errors)} With a world size of "
                f"{world_size}, this one would: {_suggested_flags(self, world_size, model)}"
            )
        return Layout(
            world_size,
            tensor=self.tensor_model_parallel_size,
            pipeline=self.pipeline_model_parallel_size,
            context=self.context_parallel_size,
            # Without tensor ranks there is nothing to split, and Megatron-LM turns it off too.
            sequence_parallel=self.sequence_parallel and self.tensor_model_parallel_size > 1,
        )

    def local_elements(self, layout: Layout, model: Any) -> int:
        shape = Architecture.of(model.config)
        hidden, columns = shape.hidden_size, shape.intermediate_size
        queries = shape.heads * shape.head_dim
        qkv = queries + 2 * shape.kv_heads * shape.head_dim
        # In one layer: the weights that tensor ranks split, and those that each of them holds.
        split = hidden * (qkv + queries + 3 * columns)
        split += shape.qkv_bias * qkv + shape.mlp_bias * 2 * columns
        replicated = hidden * (2 + shape.attention_output_bias + shape.mlp_bias)
        replicated += shape.qk_norm * 2 * shape.head_dim
        layers = shape.layers // layout.pipeline * (split // layout.tensor + replicated)
        # The last stage is the fullest: it has the final norm, and its copy of a tied embedding.
        tables = 2 if layout.pipeline == 1 and not shape.tied_embeddings else 1
        table = self.padded_vocab_size(shape.vocab_size) // layout.tensor * hidden
        optimizer_ranks = layout.data * layout.context if self.use_distributed_optimizer else 1
        return -(-(layers + tables * table + hidden) // optimizer_ranks)

    def uses_batch_field(self, field: Any, layout: Layout) -> bool:
        # A Megatron rank computes the loss of its slice of a micro-batch, never of a whole one.
        unused = ("ScoredBatch",) if layout.pipeline > 1 else ("ScoredBatch", "StageActivation")
        return field.group != "global" and field.cls not in unused

    def padded_vocab_size(self, vocab_size: int) -> int:
        multiple = self.make_vocab_size_divisible_by * self.tensor_model_parallel_size
        return -(-vocab_size // multiple) * multiple

    def smallest_model(self) -> tuple[int, int]:
        layers = self.pipeline_model_parallel_size * self.chunks_per_rank
        return layers, max(1, self.tensor_model_parallel_size)


def uses_transformer_engine(
    settings: MegatronSettings, precision: str, model: Architecture, *, usable: bool
) -> bool:
    """`usable` says that there is a GPU, and that Transformer Engine can be imported."""
    obstacle = None
    # Megatron has one switch for both biases, and only its local layers can drop one afterwards.
    if model.attention_output_bias != model.mlp_bias:
        obstacle = "A model with biases in only one of attention and the MLP"
    # Transformer Engine has context parallelism only in its half-precision attention kernels.
    elif settings.context_parallel_size > 1 and precision == "fp32":
        obstacle = "Context parallelism in fp32"
    if settings.transformer_impl != "transformer_engine":
        return settings.transformer_impl is None and usable and not obstacle
    if not usable:
        raise InputError(
            "transformer_impl=transformer_engine needs a GPU and the transformer_engine package."
        )
    if obstacle:
        raise UnsupportedError(f"{obstacle} needs transformer_impl=local.")
    return True


def _supported_architecture(config: Any) -> Architecture:
    """Raises unless the trainer can build the model. The hook can export more architectures."""
    # These RoPE types change only the frequencies, and so fit Megatron's plain rotary layer.
    feature = unsupported_feature(config, DENSE_TYPES, ("default", "linear", "llama3"))
    if feature or (model := Architecture.of(config)).windows:
        raise UnsupportedError(
            f"The Megatron engine cannot run a model with {feature or 'sliding-window attention'}. "
            f"It runs dense {', '.join(DENSE_TYPES)} models; `--engine deepspeed` runs any causal "
            f"LM."
        )
    return model


def _layout_errors(settings: MegatronSettings, world_size: int, model: Architecture) -> list[str]:
    tensor, pipeline = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size
    chunks, needed = settings.chunks_per_rank, settings.model_ranks()
    split = {
        "attention heads": model.heads,
        "KV heads": model.kv_heads,
        "MLP columns": model.intermediate_size,
    }
    found = []
    if uneven := [f"{count} {what}" for what, count in split.items() if count % tensor]:
        found.append(
            f"tensor_model_parallel_size={tensor} does not divide the model's "
            f"{' or '.join(uneven)}."
        )
    if model.layers % (pipeline * chunks):
        virtual = f" × virtual_pipeline_model_parallel_size={chunks}" if chunks > 1 else ""
        found.append(
            f"pipeline_model_parallel_size={pipeline}{virtual} does not divide the model's "
            f"{model.layers} layers."
        )
    if chunks > 1 and pipeline == 1:
        found.append("A virtual pipeline needs a pipeline_model_parallel_size of 2 or more.")
    if world_size % needed:
        found.append(
            f"One copy of the model takes {needed} ranks (tensor {tensor} × pipeline {pipeline} × "
            f"context {settings.context_parallel_size}), so the world size must be a multiple of "
            f"{needed}, and it is {world_size}."
        )
    return found


def _suggested_flags(wanted: MegatronSettings, world_size: int, model: Architecture) -> str:
    """A layout that works, with tensor × pipeline size as near as possible to the wanted one."""
    candidates = [
        MegatronSettings(
            tensor_model_parallel_size=tensor,
            pipeline_model_parallel_size=pipeline,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            context_parallel_size=context,
        )
        for tensor in _divisors(math.gcd(model.kv_heads, world_size))
        for pipeline in _divisors(math.gcd(model.layers, world_size))
        for chunks in (wanted.chunks_per_rank, 1)
        for context in (wanted.context_parallel_size, 1)
    ]

    def distance(other: MegatronSettings) -> tuple[float, float]:
        tensor, pipeline, chunks, context = (
            math.log((getattr(other, name) or 1) / (getattr(wanted, name) or 1))
            for name in _PARALLEL_SIZES
        )
        return round(abs(tensor + pipeline), 6), sum(map(abs, (tensor, pipeline, chunks, context)))

    best = min((c for c in candidates if not _layout_errors(c, world_size, model)), key=distance)
    changed = [n for n in _PARALLEL_SIZES[2:] if getattr(best, n) != getattr(wanted, n)]
    shown = (*_PARALLEL_SIZES[:2], *changed)
    return " ".join(f"--{name.replace('_', '-')} {getattr(best, name) or 1}" for name in shown)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
