"""Time and peak memory of `scale-bema average` at two model sizes, ten times apart.

    python benchmarks/average.py [--layers 1 10] [--checkpoints 4]

A layer is one bf16 tensor of 8192 × 4096, which is two blocks. The files have just been written, so
they are read from the page cache. Each command runs in a process of its own; the first row, with
next to no weights, is the cost of starting it. The folders have no config.json, with which the
command would also import Transformers.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, COLUMNS = 8192, 4096


def write_run(root: Path, layers: int, checkpoints: int) -> None:
    import torch
    from safetensors.torch import save_file

    for step in range(checkpoints + 1):
        tensors = {
            f"layers.{layer}": torch.full((ROWS, COLUMNS), step, dtype=torch.bfloat16)
            for layer in range(layers)
        }
        (folder := root / f"checkpoint-{100 * step}").mkdir()
        save_file({"bias": torch.ones(1), **tensors}, folder / "model.safetensors")


def measure(layers: int, checkpoints: int) -> str:
    with tempfile.TemporaryDirectory() as root:
        # In another process: on Linux a child's peak memory starts at that of its parent.
        writer = multiprocessing.Process(target=write_run, args=(Path(root), layers, checkpoints))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "scale_bema.cli.main", "average", root]
        started = time.perf_counter()
        process = subprocess.Popen([*command, f"--output_dir={root}/out"], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
    if status or writer.exitcode:
        raise SystemExit(f"The run with {layers} layers failed.")
    weights, cpu = layers * ROWS * COLUMNS, usage.ru_utime + usage.ru_stime
    return (
        f"{weights / 1e6:5.0f}M weights, {2 * weights * (checkpoints + 1) / 1e9:.2f} GB read: "
        f"{cpu:.1f} CPU s, {wall:.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--checkpoints", type=int, default=4, help="besides checkpoint-0")
    args = parser.parse_args()
    print(*[measure(layers, args.checkpoints) for layers in (0, *args.layers)], sep="\n")


if __name__ == "__main__":
    main()
