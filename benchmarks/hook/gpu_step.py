"""The hook's share of a Llama's training steps on a GPU, at the default settings.

A difference of 0.1% between two runs would drown in their noise. So events mark on the device's
own timeline where the hook's work starts and ends, which counts any time that the device spends
waiting for the hook's Python. Updates come more often than by default, and are weighted to match.
"""

import statistics
from argparse import Namespace

import torch

from benchmarks.hook.models import gpu_llama
from benchmarks.hook.report import Table, Target
from scale_bema import BEMAConfig, attach

UPDATE_FREQ = 4
"""A round has so many steps, and ends with an update."""
MICRO_BATCHES, ROWS = 4, 2


def measure(args: Namespace) -> Table:
    with torch.device("cuda"):
        model = gpu_llama(args.tiny)
    length = model.config.max_position_embeddings
    samples = _train(model, length, UPDATE_FREQ * (args.rounds + 1))
    samples = {name: seconds[UPDATE_FREQ:] for name, seconds in samples.items()}  # warmed up
    step = statistics.median(samples["step"])
    title = (
        f"The hook in AdamW steps of {MICRO_BATCHES * ROWS * length:,} tokens on "
        f"{model.num_parameters() / 1e6:.0f}M weights, in bf16 autocast: {1e3 * step:.0f} ms each"
    )
    column = f"% of a step at update_freq={BEMAConfig.update_freq}"
    table = Table(title, [column], samples={"steps": samples})
    for clock in ("device", "host"):
        due = samples[clock][UPDATE_FREQ - 1 :: UPDATE_FREQ]
        others = [seconds for at, seconds in enumerate(samples[clock], 1) if at % UPDATE_FREQ]
        update, usual = statistics.mean(due), statistics.mean(others)
        share = (usual + (update - usual) / BEMAConfig.update_freq) / step
        times = {"Without an update, ms": 1e3 * usual, "With one, ms": 1e3 * update}
        table.rows.append({"Time on the": clock, **times, column: 100 * share})
        if clock == "device":  # the host's time costs nothing while the device has work queued
            name = "The hook's share of a step, at the default settings"
            table.targets.append(Target(name, "under 0.1%", f"{share:.3%}", share < 0.001))
    return table


def _train(model: torch.nn.Module, length: int, steps: int) -> dict[str, list[float]]:
    """Each step's seconds, and the hook's part of them on the device and on the host."""
    marks: list[torch.cuda.Event] = []

    def mark(*_: object) -> None:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # Hooks run in the order of their registration, so these two enclose the optimizer's own work.
    optimizer.register_step_post_hook(mark)
    bema = attach(model, BEMAConfig(update_freq=UPDATE_FREQ, method="bema"), optimizer=optimizer)
    optimizer.register_step_pre_hook(mark)
    batches = torch.randint(model.config.vocab_size, (MICRO_BATCHES, ROWS, length), device="cuda")
    samples: dict[str, list[float]] = {"step": [], "device": [], "host": []}
    for _ in range(steps):
        marks.clear()
        in_hook = bema.seconds
        mark()
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        mark()
        optimizer.step()
        mark()
        optimizer.zero_grad()
        torch.cuda.synchronize()  # as a loop does that logs its loss
        start, called, stepping, stepped, end = marks
        samples["step"].append(start.elapsed_time(end) / 1e3)
        samples["device"].append((called.elapsed_time(stepping) + stepped.elapsed_time(end)) / 1e3)
        samples["host"].append(bema.seconds - in_hook)
    assert bema.step == steps
    return samples
