"""SGD on a noisy quadratic, the model that motivates BEMA, through the real hook.

The loss is ½·Σ hᵢ·(θᵢ − 1)² from θ = 0, with curvatures hᵢ = 1/i, so it is 0 at the optimum. Each
gradient has noise of variance noise²·hᵢ: that of one example, whose own optimum lies elsewhere.
"""

from argparse import Namespace

import torch
from torch import nn

from benchmarks.study.results import METHODS, Seed, Setting
from scale_bema import BEMAConfig, attach

DIMENSIONS, LEARNING_RATE, SEEDS = 100, 0.5, 30
NOISES = {"little": 0.3, "much": 1.5}


def study(args: Namespace) -> list[Setting]:
    return [
        Setting(
            f"Quadratic with {amount} noise, {args.steps} steps",
            args.update_freq,
            [_run(args, noise, seed) for seed in range(SEEDS)],
        )
        for amount, noise in NOISES.items()
    ]


@torch.no_grad()
def _run(args: Namespace, noise: float, seed: int) -> Seed:
    torch.manual_seed(seed)
    curvature = 1 / torch.arange(1, DIMENSIONS + 1)
    theta = nn.Parameter(torch.zeros(DIMENSIONS))
    optimizer = torch.optim.SGD([theta], lr=LEARNING_RATE)
    extra = {
        f"{method}-{frequency}": BEMAConfig(frequency, method=method)
        for frequency in args.update_freq
        for method in ("bema", "ouema", "dema")
    }
    main = BEMAConfig(args.update_freq[0])
    bema = attach(nn.ParameterList([theta]), main, optimizer=optimizer, extra=extra)

    def sample_optimum(examples: int) -> torch.Tensor:
        return 1 + noise * torch.randn(DIMENSIONS) / (curvature * examples).sqrt()

    def loss(optimum: torch.Tensor | float = 1.0) -> float:
        return (curvature * (theta - optimum).square()).sum().item() / 2

    def true_loss(*weights: object, **choice: object) -> float:
        with bema.swapped(*weights, **choice):
            return loss()

    for _ in range(args.steps):
        theta.grad = curvature * (theta - sample_optimum(1))
        optimizer.step()

    held_out = sample_optimum(args.choose_on)
    tuning = bema.tune(lambda: loss(held_out))
    result = Seed(loss(), {method: [] for method in METHODS}, [], true_loss(tuning.best))
    for frequency in args.update_freq:
        name = f"bema-{frequency}"
        result.losses["ema"].append(true_loss("ema", average=name))
        for method in ("bema", "ouema", "dema"):
            result.losses[method].append(true_loss(average=f"{method}-{frequency}"))
        own = (t for t in tuning.trials if t.choice.average == name or t.choice.weights == "live")
        best = min(own, key=lambda trial: trial.score)
        result.losses["tuned"].append(true_loss(best.choice))
        result.alphas.append(best.alpha)
    return result
