"""Measure what checkpoints cost. Each part prints its tables, and has its own --help."""

import argparse
import os
import runpy
import sys

import torch

from benchmarks.hook import report

PARTS = ("blocking", "export", "metadata", "offline", "throughput")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    part = parser.parse_args(sys.argv[1:2]).part
    del sys.argv[1]
    torch.set_num_threads(1)
    runpy.run_module(f"benchmarks.checkpoints.{part}", run_name="__main__", alter_sys=True)
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{report.hardware(report.machine())}")


if __name__ == "__main__":
    main()
