"""The table of docs/planning.md: `scale-bema plan` for three models. Nothing here is measured."""

import argparse
from pathlib import Path

from scale_bema.cli.plan import duration, make_plan, size

# The model, the world size and, under Megatron, the tensor and pipeline sizes.
JOBS = [
    ("8B", 8, None),
    ("8B", 64, None),
    ("8B", 1024, None),
    ("8B", 64, (2, 1)),
    ("70B", 64, None),
    ("70B", 256, None),
    ("70B", 1024, None),
    ("70B", 1024, (8, 4)),
    ("405B", 256, None),
    ("405B", 1024, None),
    ("405B", 1008, (8, 14)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory_bandwidth", default="3000", help="GB/s")
    bandwidth = parser.parse_args().memory_bandwidth
    print("| Model | Layout | Ranks | State a rank | Update | Full copy: state | update |")
    print("|---" * 7 + "|")
    for name, ranks, split in JOBS:
        folder = Path(__file__).parent / "models" / f"llama-{name.lower()}"
        flags = [f"--model={folder}", f"--world-size={ranks}", f"--memory-bandwidth={bandwidth}"]
        layout = "ZeRO-3"
        if split:
            flags += ["--engine=megatron", "--use_distributed_optimizer"]
            flags += [f"--tensor_model_parallel_size={split[0]}"]
            flags += [f"--pipeline_model_parallel_size={split[1]}"]
            layout = f"Megatron TP{split[0]} × PP{split[1]}"
        plan, cells = make_plan(flags), [name, layout, f"{ranks:,}"]
        for cost in (plan.sharded, plan.full_copy):
            cells += [size(cost.beside_masters), duration(cost.update_seconds)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
