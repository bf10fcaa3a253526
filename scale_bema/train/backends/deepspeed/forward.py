"""The forward pass of a Hugging Face causal LM, from a micro-batch to its log-probabilities."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from scale_bema.batches import LogitChunk, MicroBatch, PackedBatch
from scale_bema.train.backends.deepspeed.attention import packed_arguments
from scale_bema.train.backends.log_probs import chunked_log_probs, loss_positions, replaced_forward


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


def causal_lm(module: nn.Module) -> Any:
    """The model itself, also inside a wrapper such as PEFT's."""
    return next(part for part in module.modules() if isinstance(part, PreTrainedModel))


@dataclass(frozen=True)
class Forward:
    engine: Any
    transform: LogitTransform | None = None
    """None leaves the logits to the model, which computes them whole."""

    def __call__(
        self, micro: MicroBatch | PackedBatch, router_logits: bool = False
    ) -> tuple[Tensor, Any]:
        """log p(targets), at least where they have a loss, and if asked the routers' logits."""
        targets = micro.targets.to(self.engine.device)
        options = {"output_router_logits": True} if router_logits else {}
        if self.transform is None:
            output = self.outputs(micro, **options)
            log_probs = _log_probs(output.logits.flatten(0, 1), targets.flatten())
        else:
            positions = loss_positions(micro.loss_weights).to(self.engine.device)
            with _scoring(causal_lm(self.engine.module), self.transform, targets, positions):
                output = self.outputs(micro, **options)
            log_probs = output.logits
        return log_probs.view_as(targets), output.router_logits if router_logits else None

    def outputs(self, micro: MicroBatch | PackedBatch, **options: Any) -> Any:
        # Padding is on the right, where a causal model never looks, so it needs no mask.
        given = {"input_ids": micro.tokens, "use_cache": False, "return_dict": True, **options}
        if not isinstance(micro, PackedBatch):
            return self._call(given)
        kernel = causal_lm(self.engine.module).config.get_text_config()._attn_implementation
        with packed_arguments(micro, kernel) as arguments:
            return self._call(given | arguments)

    def _call(self, given: dict[str, Any]) -> Any:
        device = self.engine.device
        return self.engine(
            **{k: v.to(device) if torch.is_tensor(v) else v for k, v in given.items()}
        )


@contextmanager
def _scoring(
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

    def set_aside(module: nn.Module, args: Any, log_probs: Tensor) -> Tensor:
        scored.append(log_probs)  # after ZeRO-3's hooks, and before the model scales or caps it
        return log_probs.detach().clone()

    def model_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        (output.logits,) = scored
        return output

    with (
        replaced_forward(head, head_forward),
        head.register_forward_hook(set_aside),
        replaced_forward(model, model_forward),
    ):
        yield


def _log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")
