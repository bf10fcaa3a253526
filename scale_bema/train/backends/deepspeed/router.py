"""A mixture of experts' load-balancing loss, over the tokens of the whole global batch.

It is Transformers' loss, E · Σ f·P over the E experts: f is how often a token chooses an expert,
and P the expert's mean probability, both over all layers. Only P has a gradient. So once f is
known for the whole step, the loss is a sum over tokens, like the cross-entropy, and depends on
neither the layout nor the micro-batches.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from scale_bema.batches import MicroBatch, PackedBatch
from scale_bema.errors import UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.train.backends.deepspeed.forward import Forward, causal_lm
from scale_bema.train.backends.deepspeed.probes import probe_batch

Routing = Float[Tensor, "tokens_in_all_layers experts"]
"""A router's probabilities."""


def routing(micro: MicroBatch | PackedBatch, router_logits: Iterable[Tensor]) -> Routing:
    """The routers' probabilities for all layers and real tokens, without those of padding."""
    if isinstance(micro, PackedBatch):
        real = micro.token_mask
    else:
        real = micro.attention_mask * micro.response_mask.amax(1, keepdim=True)
    tokens = real.flatten().nonzero()[:, 0]
    layers = [logits.flatten(0, -2)[tokens] for logits in router_logits]
    return torch.cat(layers).softmax(-1)


@dataclass(frozen=True)
class RouterLoss:
    top_k: int
    """How many experts each token chooses."""

    @classmethod
    def of(cls, forward: Forward) -> Self | None:
        """Find the `top_k` that reproduces the model's own `aux_loss`. None if none does."""
        batch = probe_batch(forward)
        output = forward.outputs(batch, output_router_logits=True)
        own = getattr(output, "aux_loss", None)
        if not (torch.is_tensor(own) and output.router_logits):
            return None
        probabilities = routing(batch, output.router_logits)

        def error(loss: Self) -> float:
            return abs(loss.part(probabilities, loss.choices(probabilities)) / own - 1).item()

        best = min(map(cls, range(1, probabilities.shape[1] + 1)), key=error)
        return best if error(best) < 1e-2 else None

    def choices(self, probabilities: Routing) -> Float[Tensor, " experts"]:
        """How often each expert is chosen."""
        chosen = probabilities.topk(self.top_k).indices.flatten()
        return chosen.bincount(minlength=probabilities.shape[1]).float()

    def all_choices(self, routings: Iterable[Routing], copies: int) -> Float[Tensor, " experts"]:
        """`choices` summed over the whole step. A collective. Each token is on `copies` ranks."""
        mine = torch.stack([*map(self.choices, routings)]).sum(0)
        return mine.new_tensor(ranks.all_reduce_sum(mine.tolist())) / copies

    def part(self, probabilities: Routing, all_choices: Tensor) -> Float[Tensor, ""]:
        """These tokens' part of the step's loss."""
        tokens = all_choices.sum() / self.top_k
        return len(all_choices) * (all_choices / tokens) @ (probabilities.float().sum(0) / tokens)


def router_loss_for(forward: Forward, coef: float | None, notes: list[str]) -> RouterLoss | None:
    """The loss that `router_aux_loss_coef` asks for. A collective."""
    config = causal_lm(forward.engine.module).config.get_text_config()
    if coef is None and getattr(config, "router_aux_loss_coef", None):
        notes.append(
            "This mixture of experts trains without its router's load-balancing loss, which "
            "neither its config's output_router_logits nor --router_aux_loss_coef asks for."
        )
    if not coef:
        return None
    if loss := RouterLoss.of(forward):
        return loss
    raise UnsupportedError(
        f"router_aux_loss_coef is {coef}, but this {config.model_type} model does not report "
        f"Transformers' load-balancing loss. Give --router_aux_loss_coef 0."
    )
