"""Finding out by a few tiny forward passes whether packing and chunked logits suit a model.

Every rank calls every function, and all get the same answer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from scale_bema.batches import Example, GlobalBatch, MicroBatch, PackedBatch
from scale_bema.parallel import ranks
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.deepspeed.forward import Forward, LogitTransform, causal_lm

EXAMPLE_LEN = 7
"""Odd, so that a model which works on blocks of positions has blocks that span two examples."""
PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Tolerances for rounding, relative to the logits' spread. A reordered row has the same shapes, so
# its kernels round alike. A padded batch has other shapes, which shows in half precision.
TOL_REORDERED, TOL_PADDED_FP32, TOL_PADDED_HALF = 1e-5, 1e-4, 0.1


def probe_batch(forward: Forward) -> MicroBatch:
    """Three examples of the same length, of random tokens."""
    vocab_size = causal_lm(forward.engine.module).config.get_text_config().vocab_size
    rows = torch.randint(vocab_size, (3, EXAMPLE_LEN), generator=torch.Generator().manual_seed(0))
    batch = GlobalBatch.collate([Example(row, 1) for row in rows.tolist()], pad_id=0)
    return MicroBatch.concatenate([batch])


def packing_obstacle(forward: Forward, longest: int) -> str | None:
    """Why the model cannot be packed with examples of up to `longest` tokens, if it cannot."""
    model, batch = causal_lm(forward.engine.module), probe_batch(forward)
    if obstacle := _obstacle_in_config(model, longest):
        return obstacle
    if not model._can_set_attn_implementation():
        return "its attention does not go through Transformers' AttentionInterface"

    @cache
    def packed(*order: int) -> Tensor:
        logits = forward.outputs(PackedBatch.of(batch[[*order]], Layout())).logits
        return logits[0].unflatten(0, batch.tokens.shape)

    if not _all_pass(lambda: packed(0, 1, 2) is not None):
        return "its layers choose or weigh keys outside the attention kernel"
    if not _all_pass(lambda: _close(packed(0, 1, 2)[1], packed(2, 1, 0)[1], TOL_REORDERED)):
        return "an example in a packed row depends on the one before it"
    rounding = TOL_PADDED_FP32 if model.dtype == torch.float32 else TOL_PADDED_HALF
    if not _all_pass(lambda: _close(packed(0, 1, 2), forward.outputs(batch).logits, rounding)):
        return "an example's logits depend on its place in a packed row"
    return None


def _obstacle_in_config(model: Any, longest: int) -> str | None:
    """The obstacles that would show only in a row of thousands of tokens, which no probe has."""
    config = model.config.get_text_config()
    ropes = getattr(config, "rope_parameters", None) or {}
    if others := set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYERS:
        return f"it has {min(others)} layers"
    # Early Transformers 5 scales queries by `cache_position`, which counts through the whole row.
    counts_row = "cache_position" in signature(model.forward).parameters
    scales_by_row = counts_row and "llama_4_scaling_beta" in ropes
    if scales_by_row or getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature follows the place in a row"
    for rope in (ropes, *ropes.values()):  # one for all layers, or one for each kind
        if isinstance(rope, dict) and rope.get("rope_type") in ("longrope", "dynamic"):
            limit = config.max_position_embeddings
            if rope["rope_type"] == "longrope":
                limit = rope.get("original_max_position_embeddings", 0)
            if longest > limit:
                return f"a long example, of more than {limit} tokens, would rescale RoPE in its row"
    return None


def with_chunked_logits(forward: Forward, notes: list[str]) -> Forward:
    """`forward` with chunked logits, if the logits are just the head's output, scaled or capped."""
    head, batch = causal_lm(forward.engine.module).get_output_embeddings(), probe_batch(forward)
    chunked, given = forward, []

    # Replace the head's output with known values, and read the scale and cap off the logits.
    def known_logits(module: Any, args: Any, logits: Tensor) -> Tensor:
        values = torch.linspace(-200, 200, logits.numel(), device=logits.device)
        values[:2] = torch.tensor([2.0**-10, 2.0**20])  # far below and far above any cap
        given.append(values.view_as(logits))
        return given[-1].clone()

    def fits() -> bool:
        nonlocal chunked
        with head.register_forward_hook(known_logits):
            logits = forward.outputs(batch).logits
        small, large = logits.flatten()[:2].tolist()
        scale = small * 2**10
        transform = LogitTransform(scale, large if large < scale * 2**19 else None)
        chunked = replace(forward, transform=transform)
        return torch.allclose(transform(*given), logits, rtol=1e-4, atol=1e-4)

    def agrees() -> bool:
        ours, own = (candidate(batch)[0][:, :-1] for candidate in (chunked, forward))
        return torch.allclose(ours, own, rtol=0.05)

    # Under ZeRO-3, a layer inside the head would be gathered once for each of a rank's chunks.
    if head is not None and not [*head.children()] and _all_pass(fits) and _all_pass(agrees):
        return chunked
    notes.append(
        "This model's logits are computed whole, which takes more memory: they are not just its "
        "output layer's, scaled or capped."
    )
    return forward


def _all_pass(check: Callable[[], bool]) -> bool:
    """Whether `check` is true, and does not raise, on every rank. A collective."""
    try:
        held = check()
    except (AttributeError, TypeError, ValueError, RuntimeError, IndexError):
        held = False  # if the model is simply broken, its first step raises the error again
    return not ranks.all_reduce_max([not held])[0]


def _close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    actual, expected = actual.float().log_softmax(-1), expected.float().log_softmax(-1)
    spread = (expected - expected.median(-1, keepdim=True).values).abs().median()
    return bool((actual - expected).abs().mean() <= tolerance * spread)
