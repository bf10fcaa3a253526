"""The update and the read alone, beside a bare `add_` and the device's copy bandwidth."""

from argparse import Namespace

import torch

from benchmarks.hook.models import MODELS, elements, gpu_gib
from benchmarks.hook.report import Table
from benchmarks.hook.timing import bare_add, interleaved, timed
from scale_bema.averaging import kernels


def measure(args: Namespace) -> Table:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    how = kernels.why_not_fused(device)
    table = Table(f"Kernels on {device} (fastest of each; {how or 'with Triton'})", ["× add_"])
    count = 10_000 if args.tiny else elements(MODELS[args.models[0]])
    if device == "cuda":
        count *= min(8, max(1, gpu_gib() // 5))
    ema, theta, theta0 = (torch.rand(count, device=device) for _ in range(3))
    half = theta.bfloat16()
    # Each with the bytes that it must read and write for one element.
    cases = {
        "copy_": (8, lambda: theta0.copy_(theta)),
        "update": (12, lambda: kernels.update([ema], [[theta]], 0, 0.1, [theta])),
        "update from bf16": (10, lambda: kernels.update([ema], [[half]], 0, 0.1, [half])),
        "read into bf16": (14, lambda: kernels.Reader(0.3).write(half, [ema, theta, theta0])),
        "the read as one expression": (14, lambda: half.copy_(ema + 0.3 * (theta - theta0))),
    }
    trials = {name: timed(work) for name, (_, work) in cases.items()}
    samples = interleaved(trials | {"add_": bare_add(count, device)}, args.rounds)
    table.samples[f"{count} elements"] = samples
    rates = {name: size * count / min(samples[name]) for name, (size, _) in cases.items()}
    for name, rate in rates.items():
        table.rows.append(
            {
                "Work": name,
                "× add_": min(samples[name]) / min(samples["add_"]),
                "GB/s": rate / 1e9,
                "Share of copy bandwidth": rate / rates["copy_"],
            }
        )
    return table
