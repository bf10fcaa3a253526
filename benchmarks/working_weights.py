"""How far an average of bf16 working weights is from the same average of their fp32 masters.

    python -m benchmarks.working_weights

A tiny Llama learns two-digit sums, and is then fine-tuned on three-digit ones in mixed precision.
Two hooks watch each run: one follows the masters, the other the working weights.
"""

import argparse
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.study import data, training
from scale_bema import BEMA, BEMAConfig, attach
from scale_bema.batches import Example

BATCH_SIZE, HELD_OUT = 32, 2048
PRETRAINING_STEPS, PRETRAINING_RATE = 1500, 2e-3


class MixedPrecision(torch.optim.Optimizer):
    """Steps fp32 masters with the gradients of a bf16 model, and rounds them back into it."""

    def __init__(self, working: nn.Module, masters: nn.Module, rate: float) -> None:
        super().__init__(working.parameters(), {"lr": rate})
        self.inner = training.adamw(masters, rate)
        self._pairs = list(zip(working.parameters(), masters.parameters(), strict=True))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        for weight, master in self._pairs:
            master.grad = None if weight.grad is None else weight.grad.float()
        self.inner.step()
        for weight, master in self._pairs:
            weight.copy_(master)


def pretrain(seed: int) -> nn.Module:
    """The weights are rounded to bf16, as those of a published model are."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    config = LlamaConfig(
        vocab_size=len(data.SUM_ALPHABET), num_attention_heads=4, initializer_range=0.08, **sizes
    )
    model = LlamaForCausalLM(config)
    length = {"steps": PRETRAINING_STEPS, "batch_size": BATCH_SIZE}
    optimizer = training.adamw(model, PRETRAINING_RATE)
    training.train(model, optimizer, data.sums(100, 10_000), schedule="decay", seed=seed, **length)
    return model.bfloat16().float()


def flat(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach().float()


def read(hook: BEMA, model: nn.Module, average: str | None) -> Tensor:
    with hook.swapped(average=average):
        return flat(model)


def compare(start: nn.Module, sums: Sequence[Example], rate: float, steps: int, seed: int) -> None:
    """Prints a row for each method."""
    masters, working, scored = (copy.deepcopy(start) for _ in range(3))
    optimizer = MixedPrecision(working.bfloat16(), masters, rate)
    config, extra = BEMAConfig(update_freq=10, method="bema"), {"power": BEMAConfig(method="power")}
    of_masters = attach(masters, config, optimizer=optimizer.inner, extra=extra)
    of_working = attach(working, config, optimizer=optimizer, extra=extra)
    length = {"steps": steps, "batch_size": BATCH_SIZE}
    training.train(working, optimizer, sums[HELD_OUT:], schedule="constant", seed=seed, **length)

    def loss(weights: Tensor) -> str:
        vector_to_parameters(weights, scored.parameters())
        return f"{training.loss(scored, sums[:HELD_OUT]):.4f}"

    for method, average in (("BEMA", None), ("Power", "power")):
        exact = read(of_masters, masters, average)
        shipped = exact.bfloat16().float(), read(of_working, working, average)
        moved = (exact - flat(start)).norm()
        distances = [f"{(weights - exact).norm() / moved:.1%}" for weights in shipped]
        losses = map(loss, (flat(working), *shipped))
        print(f"| {rate:.0e} | {method} |", " | ".join([*distances, *losses]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4, 1e-3])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start, sums = pretrain(options.seed), data.sums(1000, 40_000)
    print(f"{flat(start).numel():,} weights, loss {training.loss(start, sums[:HELD_OUT]):.4f}")
    print("| Rate | Method | Distance: masters | working | Loss: live | masters | working |")
    for rate in options.rates:
        compare(start, sums, rate, options.steps, options.seed)


if __name__ == "__main__":
    main()
