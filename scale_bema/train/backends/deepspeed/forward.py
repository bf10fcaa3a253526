"""The forward pass of a Hugging Face causal LM, from a micro-batch to its log-probabilities.

Two things differ from calling the model: the logits are computed in chunks, and in a packed row
each example attends only to itself. `probes.py` finds out whether a model allows them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from scale_bema.batches import LogitChunk, MicroBatch, PackedBatch
from scale_bema.errors import UnsupportedError
from scale_bema.train.backends.log_probs import chunked_log_probs, loss_positions, replaced_forward

_PER_EXAMPLE_KERNELS = ("sdpa", "eager")
"""These would score every pair in a packed row, so they are called once for each example."""

# Not cuDNN, which would plan its kernel anew for every length.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The tensors that a kernel may get in a packed row: ours, and the attention sinks `s_aux`.
_KNOWN_TENSORS = {"position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "s_aux"}
_IN_PACKED_ROW = ContextVar("in_packed_row", default=False)


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft-capping that a model applies to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


@dataclass(frozen=True)
class Forward:
    """Calls the engine's model on a micro-batch, packed or padded."""

    engine: Any
    transform: LogitTransform | None = None
    """None leaves the logits to the model, which computes them whole."""

    def __call__(
        self, micro: MicroBatch | PackedBatch, router_logits: bool = False
    ) -> tuple[Tensor, Any]:
        """log p(targets), valid where there is a loss, and the routers' logits if asked for."""
        targets = micro.targets.to(self.engine.device)
        options = {"output_router_logits": True} if router_logits else {}
        if self.transform is None:
            output = self.outputs(micro, **options)
            log_probs = _log_probs(output.logits.flatten(0, 1), targets.flatten())
        else:
            positions = loss_positions(micro.loss_weights).to(self.engine.device)
            with _chunked_logits(causal_lm(self.engine.module), self.transform, targets, positions):
                output = self.outputs(micro, **options)
            log_probs = output.logits
        return log_probs.view_as(targets), output.router_logits if router_logits else None

    def outputs(self, micro: MicroBatch | PackedBatch, **options: Any) -> Any:
        """The model's own output."""
        # Padding is on the right, where a causal model never looks, so it needs no mask.
        given = {"input_ids": micro.tokens, "use_cache": False, "return_dict": True, **options}
        if not isinstance(micro, PackedBatch):
            return self._call(given)
        kernel = causal_lm(self.engine.module).config.get_text_config()._attn_implementation
        with _packed_attention(micro, kernel) as arguments:
            return self._call(given | arguments)

    def _call(self, given: dict[str, Any]) -> Any:
        device = self.engine.device
        return self.engine(
            **{k: v.to(device) if torch.is_tensor(v) else v for k, v in given.items()}
        )


def causal_lm(module: nn.Module) -> Any:
    """The model itself, also inside a wrapper such as PEFT's."""
    return next(part for part in module.modules() if isinstance(part, PreTrainedModel))


@contextmanager
def _chunked_logits(
    model: Any, transform: LogitTransform, targets: Tensor, positions: Tensor
) -> Iterator[None]:
    """Inside, the model's `logits` are [batch, seq_len, 1]: the log-probabilities of `targets`.

    All chunks are scored within one call of the head, however many a rank has. ZeRO-3 therefore
    gathers the head once in each direction, at the same point on every rank.
    """
    head, scored = model.get_output_embeddings(), []
    vocab_size = model.config.get_text_config().vocab_size

    def score(logits_of: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
        chunk = LogitChunk(logits_of(hidden[None])[0], targets)
        return _log_probs(transform(chunk.logits.float()), chunk.targets)

    def head_forward(logits_of: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        scorer = partial(score, logits_of)
        return chunked_log_probs(scorer, hidden, targets, positions, vocab_size)[..., None]

    def capture(module: nn.Module, args: Any, log_probs: Tensor) -> Tensor:
        scored.append(log_probs)  # after ZeRO-3's hooks, and before the model scales or caps it
        return log_probs.detach().clone()

    def model_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        (output.logits,) = scored
        return output

    with (
        replaced_forward(head, head_forward),
        head.register_forward_hook(capture),
        replaced_forward(model, model_forward),
    ):
        yield


def _log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


@contextmanager
def _packed_attention(row: PackedBatch, kernel: str) -> Iterator[dict[str, Any]]:
    """Call the model inside, with the extra arguments that this yields. `row` is on the CPU.

    Packing is right only if positions interact in the attention kernel and nowhere else. So the
    model gets no mask that it could read, and the kernel refuses unknown tensors. A model with an
    indexer or a learned mask then raises an error instead of giving wrong results.
    """
    lengths = row.cu_seqlens.diff().tolist()
    given: dict[str, Any] = {"position_ids": row.position_ids}
    if kernel in _PER_EXAMPLE_KERNELS:
        # Given a padding mask, Transformers treats the row as one example, and asks for its mask.
        given["attention_mask"] = torch.ones_like(row.tokens)
    else:
        given |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), row.cu_seqlens)
        given |= dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
        lengths = [row.seq_len]
    _wrap_kernel(kernel)
    masks = ALL_MASK_ATTENTION_FUNCTIONS
    masks[kernel] = partial(_ExampleMasks, masks[kernel], lengths)
    _IN_PACKED_ROW.set(True)
    try:
        yield given
    finally:
        _IN_PACKED_ROW.set(False)
        del masks[kernel]


class _ExampleMasks:
    """What the model gets in place of a mask. `_attend` takes each example's mask out of it."""

    def __init__(self, make_mask: Callable[..., Any], lengths: list[int], **options: Any) -> None:
        self.lengths, self.pieces = lengths, []
        for length in lengths:
            own: dict[str, Any] = {"q_length": length, "kv_length": length, "attention_mask": None}
            if "cache_position" in options:  # early Transformers 5 has it in place of q_length
                own["cache_position"] = options["cache_position"][:length]
            self.pieces.append(make_mask(**options | own))


@cache
def _wrap_kernel(name: str) -> None:
    """Route the attention kernel `name` through `_attend`.

    The wrapper is never removed, since activation checkpointing calls it in the backward pass. It
    is registered under the kernel's own name, because models branch on that name.
    """
    kernels: Any = ALL_ATTENTION_FUNCTIONS
    if name == "eager":  # each architecture has its own, and gives it as the default
        find = kernels.get_interface
        kernels.get_interface = lambda wanted, default: find(wanted, partial(_attend, default))
    else:
        kernels[name] = partial(_attend, kernels[name])


def _attend(
    kernel: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *arguments: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Run `kernel` on each example of a packed row. Inputs are [batch, heads, positions, dim]."""
    masks = attention_mask
    if not (isinstance(masks, _ExampleMasks) or _IN_PACKED_ROW.get()):
        return kernel(module, query, key, value, masks, *arguments, **options)
    tensors = {name for name, option in options.items() if torch.is_tensor(option)}
    is_plain = (
        isinstance(masks, _ExampleMasks)
        and query.shape[2] == key.shape[2] == sum(masks.lengths)
        and tensors <= _KNOWN_TENSORS
    )
    if not is_plain:
        raise UnsupportedError(f"{type(module).__name__} cannot be packed. Give --packing false.")
    if len(masks.lengths) == 1:
        return kernel(module, query, key, value, *masks.pieces, *arguments, **options)

    pieces = (whole.split(masks.lengths, dim=2) for whole in (query, key, value))
    saved: list[Tensor] = []  # what the kernels save for their backward pass

    def save(tensor: Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    hooks = torch.autograd.graph.saved_tensors_hooks(save, saved.__getitem__)
    with hooks, sdpa_kernel(_SDPA_BACKENDS):
        examples = zip(*pieces, masks.pieces, strict=True)
        outputs = [kernel(module, *example, *arguments, **options)[0] for example in examples]
    return _JoinExamples.apply(saved, *outputs), None


class _JoinExamples(torch.autograd.Function):
    """Joins the examples' outputs, and keeps what their kernels `saved` until the backward pass.

    A fused kernel saves its output, and the next layer saves the joined row. Replacing each saved
    output with a view of that row stores the values only once, as in a padded batch.
    """

    @staticmethod
    def forward(ctx: Any, saved: list[Tensor], *outputs: Tensor) -> Tensor:
        row = torch.cat(outputs, dim=1)
        ctx.saved, ctx.lengths = saved, [output.shape[1] for output in outputs]
        parts = row.detach().split(ctx.lengths, dim=1)
        ctx.save_for_backward(*_as_views_of_copies(saved, outputs, parts))
        saved.clear()
        return row

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved[:] = ctx.saved_tensors  # the kernels' own backward passes come next
        del ctx.saved
        return None, *gradient.split(ctx.lengths, dim=1)


def _as_views_of_copies(
    tensors: list[Tensor], originals: Sequence[Tensor], copies: Sequence[Tensor]
) -> Iterator[Tensor]:
    """`tensors`, with each view of an original replaced by that view of its contiguous copy."""
    copy_at = {a.data_ptr(): b for a, b in zip(originals, copies, strict=True) if a.is_contiguous()}
    for tensor in tensors:
        copy = copy_at.get(tensor.data_ptr())
        if copy is not None and copy.numel() == tensor.numel():
            yield copy.as_strided(tensor.shape, tensor.stride())
        else:
            yield tensor
