"""Time and peak memory of `scale-bema average` for each format, at sizes ten times apart.

    python benchmarks/average.py [--formats zero fsdp2] [--layers 0 1 10] [--checkpoints 4]

A layer is one matrix of 8192 × 4096, and no layers give the cost of starting. Safetensors hold
bf16. The other formats hold fp32, and are written by their own tools on two ranks, without an
optimizer's moments. The files are read from the page cache. They have no config.json, with which
the command would also import Transformers.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROWS, COLUMNS, RANKS = 8192, 4096, 2

Save = Callable[[int], object]


def new_model(layers: int) -> Any:
    import torch

    shapes = [(8, 8)] + [(ROWS, COLUMNS)] * layers
    return torch.nn.Sequential(
        *(torch.nn.Embedding.from_pretrained(torch.full(s, 0.5), freeze=False) for s in shapes)
    )


def safetensors(root: Path, model: Any) -> Save:
    from safetensors.torch import save_file

    def save(step: int) -> None:
        (folder := root / f"checkpoint-{step}").mkdir()
        save_file(model.bfloat16().state_dict(), folder / "model.safetensors")

    return save


def zero(root: Path, model: Any) -> Save:
    import deepspeed
    import torch

    from scale_bema.engines.deepspeed import cpu

    cpu.prepare()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return lambda step: engine.save_checkpoint(root, f"global_step{step}")


def fsdp2(root: Path, model: Any) -> Save:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    return lambda step: dcp.save({"model": model.state_dict()}, checkpoint_id=root / f"step-{step}")


def megatron(root: Path, model: Any) -> Save:
    import torch.distributed as dist

    from scale_bema.engines.megatron import cpu

    cpu.patch_if_no_gpu()
    from megatron.core import dist_checkpointing

    split = (1, dist.get_rank(), RANKS)  # by columns, as tensor parallelism splits half of them
    state = {
        key: dist_checkpointing.ShardedTensor.from_rank_offsets(
            key, whole.chunk(RANKS, dim=1)[dist.get_rank()].contiguous(), split
        )
        for key, whole in model.state_dict().items()
    }

    def save(step: int) -> None:
        (folder := root / f"iter_{step:07d}").mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(state, str(folder))

    return save


FORMATS = {writer.__name__: writer for writer in (safetensors, zero, fsdp2, megatron)}


def write_run(kind: str, root: Path, layers: int, checkpoints: int, rank: int, ranks: int) -> None:
    os.dup2(2, 1)  # DeepSpeed logs to stdout
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{ranks}")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{root}/.rendezvous", rank=rank, world_size=ranks)
    save = FORMATS[kind](root, new_model(layers))
    for step in range(checkpoints + 1):
        save(100 * step)
    dist.barrier()
    dist.destroy_process_group()


def measure(kind: str, layers: int, checkpoints: int) -> str:
    with tempfile.TemporaryDirectory() as root:
        # In other processes: on Linux a child's peak memory starts at that of its parent.
        ranks = 1 if kind == "safetensors" else RANKS
        run = kind, Path(root), layers, checkpoints
        writers = [
            multiprocessing.Process(target=write_run, args=(*run, rank, ranks))
            for rank in range(ranks)
        ]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        size = sum(file.stat().st_size for file in Path(root).rglob("*") if file.is_file())
        command = [sys.executable, "-m", "scale_bema.cli.main", "average", root, "--allow_pickle"]
        started = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--method=bema", f"--output_dir={root}/out"], stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - started
    if status or any(writer.exitcode for writer in writers):
        raise SystemExit(f"The {kind} run with {layers} layers failed.")
    weights, cpu = layers * ROWS * COLUMNS, usage.ru_utime + usage.ru_stime
    return (
        f"{kind:11} {weights / 1e6:5.0f}M weights, {size / 1e9:.2f} GB of files: "
        f"{cpu:.1f} CPU s, {wall:.1f} s, peak {usage.ru_maxrss / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=[*FORMATS])
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 1, 10])
    parser.add_argument("--checkpoints", type=int, default=4, help="besides that of step 0")
    args = parser.parse_args()
    for kind in args.formats:
        for layers in args.layers:
            print(measure(kind, layers, args.checkpoints), flush=True)


if __name__ == "__main__":
    main()
