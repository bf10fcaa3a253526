"""Training steps of a small Llama with and without the hook: three copies that step in turns."""

import statistics
from argparse import Namespace

import torch

from benchmarks.hook.models import llama
from benchmarks.hook.report import Table
from benchmarks.hook.timing import Trial, interleaved, timed
from scale_bema import BEMAConfig, attach

STEPS, TOKENS = 10, 512
"""A round has STEPS steps, and so one update at update_freq=10."""


def measure(args: Namespace) -> Table:
    in_hook: dict[str, list[float]] = {"1": [], "10": []}
    trials = {name: _trainer(int(name), seconds) for name, seconds in in_hook.items()}
    samples = interleaved({"none": _trainer(None, []), **trials}, STEPS * args.rounds)
    title = f"AdamW steps of {TOKENS} tokens on 8M weights"
    table = Table(title, ["Time in the hook, %"], samples={"steps": samples})
    rounds = {
        name: [sum(seconds[at : at + STEPS]) for at in range(0, len(seconds), STEPS)]
        for name, seconds in samples.items()
    }
    for name, seconds in in_hook.items():
        slower = [100 * (a / b - 1) for a, b in zip(rounds[name], rounds["none"], strict=True)]
        table.rows.append(
            {
                "update_freq": name,
                "Time in the hook, %": 100 * (seconds[-1] - seconds[0]) / sum(samples[name]),
                "Slower than without, % (median round)": statistics.median(slower),
                "least": min(slower),
                "most": max(slower),
            }
        )
    return table


def _trainer(update_freq: int | None, in_hook: list[float]) -> Trial:
    """After each step, the hook's time so far is added to `in_hook`."""
    torch.manual_seed(0)
    model = llama(layers=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (4, TOKENS // 4))
    bema = update_freq and attach(
        model, BEMAConfig(update_freq, method="bema"), optimizer=optimizer
    )

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        in_hook.append(bema.seconds if bema else 0.0)

    return timed(step)
