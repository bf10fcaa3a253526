"""Set `scale-bema plan` against the hook on real ranks. Start it like the trainer, with its flags.

It loads the model into the trainer's engine, and times updates without training in between.
"""

import os
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from scale_bema.cli.plan import duration, make_plan
from scale_bema.hook import BEMA
from scale_bema.parallel import launch, ranks
from scale_bema.train import model, resolve, run
from scale_bema.train.config import parse_config

UPDATES = 9


def attached(flags: list[str]) -> BEMA:
    """The hook, on the engine that the trainer would build for `flags`."""
    config = parse_config(["--bema", *flags])
    model_config = model.model_config(config.model)
    config, _ = resolve.resolve(config, ranks.world_size(), model_config)
    backend, averages = run.build_backend(config, model_config, 2), config.bema.averages()
    return run.attach_averages(backend, averages, config)


def update_seconds(bema: BEMA) -> float:
    """On the slowest rank."""
    bema._attached_listener.before_step()
    dist.barrier()
    started = time.perf_counter()
    bema._attached_listener.after_step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return ranks.all_reduce_max([time.perf_counter() - started])[0]


def main() -> None:
    flags = [*sys.argv[1:], "--bema.update_freq=1"]
    launch.start(timedelta(minutes=30))
    bema = attached(flags)
    state_bytes = int(ranks.all_reduce_max([bema.state_bytes])[0])
    measured = statistics.median(update_seconds(bema) for _ in range(UPDATES))
    # On every rank at once, so that they compete for the memory as they do in an update.
    plan = make_plan([*flags, f"--world-size={ranks.world_size()}"])
    if ranks.rank() == 0:
        print(
            "| Ranks | Parameters | State, planned | real | Update, planned | measured |",
            "|---" * 6 + "|",
            f"| {ranks.world_size()} | {plan.parameters:,} "
            f"| {plan.sharded.beside_masters + plan.sharded.offloaded:,} B | {state_bytes:,} B "
            f"| {duration(plan.sharded.update_seconds)} | {duration(measured)} |",
            f"\nPlanned from {plan.basis}. Load average: {os.getloadavg()[0]:.1f}.",
            sep="\n",
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
