"""Measure what the hook costs. Each part prints a table and also writes it, with JSON and a plot.

`kernels` needs only torch, and uses a GPU if there is one. `gpu_update` and `gpu_step` need one.
The other parts run on one CPU core.
"""

import argparse
import os
import shlex
import sys
from pathlib import Path

import torch

from benchmarks.hook import on_cpu, on_gpu, report
from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import MODELS

PARTS = {
    "kernels": on_gpu.measure_kernels,
    "update": on_cpu.measure_update,
    "swap": on_cpu.measure_swap,
    "growth": on_cpu.measure_growth,
    "gpu_update": on_gpu.measure_gpu_update,
    "gpu_step": on_gpu.measure_gpu_step,
}
GPU_PARTS = ("gpu_update", "gpu_step")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hook", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="only rehearse a part that uses a GPU")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.part in GPU_PARTS and not torch.cuda.is_available():
        parser.error(f"{args.part} needs a GPU, and torch sees none")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    if args.part not in ("kernels", *GPU_PARTS):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    table = PARTS[args.part](args)
    command = f"{parser.prog} {shlex.join(sys.argv[1:])}"
    print(f"\n{table.markdown()}\n\n{command}\n{report.hardware(report.machine())}")
    for target in () if args.tiny else table.targets:
        print(f"{target.name}: {target.measured}. The target is {target.goal}.")
    report.write(table, command, args.output_dir / args.part)


if __name__ == "__main__":
    main()
