"""Training steps of a small Llama with and without the hook, on one model and in turns."""

import statistics
from argparse import Namespace
from functools import partial

import torch

from benchmarks.hook.models import llama
from benchmarks.hook.report import Table
from benchmarks.hook.timing import interleaved, timed
from scale_bema import BEMAConfig, attach

STEPS, TOKENS = 10, 512


def measure(args: Namespace) -> Table:
    model = llama(layers=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(model.config.vocab_size, (4, TOKENS // 4))
    own: dict[int, list[float]] = {1: [], 10: []}

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def trial(frequency: int | None) -> float:
        bema = frequency and attach(model, BEMAConfig(frequency), optimizer=optimizer)
        step()  # in which θ₀ is taken, once in a run
        before = bema.seconds if bema else 0
        seconds = timed(lambda: [step() for _ in range(STEPS)])()
        if bema:
            own[frequency].append((bema.seconds - before) / seconds)
            bema.detach()
        return seconds

    samples = interleaved({str(f): partial(trial, f) for f in (None, *own)}, args.rounds)
    title = f"{STEPS} AdamW steps of {TOKENS} tokens, {model.num_parameters() / 1e6:.0f}M weights"
    table = Table(title, ["Time in the hook, %"], samples={"steps": samples})
    for frequency, shares in own.items():
        pairs = zip(samples[str(frequency)], samples["None"], strict=True)
        slower = [100 * (hooked / plain - 1) for hooked, plain in pairs]
        table.rows.append(
            {
                "update_freq": str(frequency),
                "Time in the hook, %": 100 * statistics.median(shares[1:]),
                "Slower than without, % (median)": statistics.median(slower),
                "least": min(slower),
                "most": max(slower),
            }
        )
    return table
