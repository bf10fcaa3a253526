"""What an update costs across machines under ZeRO-3, beside an average that gathers the model.

Start it like the trainer, with any script in launch/, once for each world size. Each launch prints
its table and adds a JSON file to --output_dir, which report.py turns into one table and a plot.
"""

import argparse
import json
import logging
import os
import platform
import warnings
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import deepspeed
import report
import torch
import torch.distributed as dist
import wire

from scale_bema import BEMAConfig, attach
from scale_bema.engines.deepspeed import cpu
from scale_bema.parallel import launch, ranks


def build_engine(layers: int, width: int) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 2 * width**2,
            "stage3_param_persistence_threshold": 0,
        },
    }
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Sequential(
            *(torch.nn.Linear(width, width, bias=False) for _ in range(layers))
        )
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def gathering_average(engine: Any) -> Callable[[], None]:
    """The usual way: gather one layer at a time, and keep the whole EMA in rank 0's host memory."""
    parameters = list(engine.module.parameters())
    emas = [torch.zeros(p.ds_shape) if ranks.rank() == 0 else None for p in parameters]

    @torch.no_grad()
    def update() -> None:
        for parameter, ema in zip(parameters, emas, strict=True):
            with deepspeed.zero.GatheredParameters([parameter]):
                if ema is not None:
                    ema.lerp_(parameter.to(ema), 0.1)

    return update


def run(scaling: str, parameters: float, args: argparse.Namespace) -> dict[str, Any]:
    layers = max(1, round(parameters / args.width**2))
    engine = build_engine(layers, args.width)
    inputs = torch.randn(1, args.width, dtype=torch.bfloat16, device=engine.device)

    def step() -> None:
        engine.backward(engine(inputs).float().square().mean())
        engine.step()

    cases = {"idle": wire.measure(lambda: None, args.repeats)}
    bema = attach(engine, BEMAConfig(update_freq=1, method="bema"))
    step()
    # All that the hook adds to an optimizer step, without the step's own traffic around it.
    cases["bema"] = wire.measure(bema._attached_listener.after_step, args.repeats)
    assert bema.step > args.repeats, "the hook did not count the steps that were timed"
    state_bytes = ranks.all_reduce_max([bema.state_bytes])[0]
    bema.detach()
    if not args.skip_gather:
        cases["gather"] = wire.measure(gathering_average(engine), args.repeats)
    engine.destroy()
    return {
        "scaling": scaling,
        "parameters": layers * args.width**2,
        "state_bytes": int(state_bytes),
        "cases": {name: [asdict(reading) for reading in found] for name, found in cases.items()},
    }


def launcher() -> str:
    kind = launch.launcher(os.environ)
    if kind == "environment" and "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return "deepspeed" if kind == "environment" and "CROSS_RANK" in os.environ else kind


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, no GPU"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--strong", type=float, default=2**25, help="parameters in all; 0 skips")
    parser.add_argument("--weak", type=float, default=2**23, help="parameters a rank; 0 skips")
    parser.add_argument("--width", type=int, default=1024, help="of the model's square layers")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip_gather", action="store_true", help="if rank 0 cannot hold it all")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    most = 100_000 * args.width**2
    if min(args.width, args.repeats) < 1 or not (0 <= args.strong < most and 0 <= args.weak < most):
        parser.error("sizes must be positive, and make at most 100,000 layers of --width")
    if not (args.strong or args.weak):
        parser.error("--strong and --weak are both 0, which leaves nothing to measure")
    return args


def main() -> None:
    args = arguments()
    started_by = launcher()
    launch.start(timedelta(minutes=10))
    cpu.prepare()
    deepspeed.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed", FutureWarning)
    deepspeed.init_distributed(verbose=False)
    with ranks.raise_on_all_ranks(action=f"Making {args.output_dir}"):
        if ranks.rank() == 0:
            args.output_dir.mkdir(parents=True, exist_ok=True)
    sizes = {"strong": args.strong, "weak": args.weak * ranks.world_size()}
    runs = [run(scaling, size, args) for scaling, size in sizes.items() if size]
    if ranks.rank() == 0:
        result = {
            "version": report.VERSION,
            "launcher": started_by,
            "load": os.getloadavg()[0],
            "hardware": hardware(),
            "settings": {name: str(value) for name, value in vars(args).items()},
            "runs": runs,
        }
        hosts = len({reading["host"] for reading in runs[0]["cases"]["bema"]})
        path = args.output_dir / f"{started_by}_{ranks.world_size()}_ranks_{hosts}_hosts.json"
        path.write_text(json.dumps(result, indent=1) + "\n")
        print(report.table([result]), f"\nEvery rank's times: {path}", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
