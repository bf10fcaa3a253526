"""What an export sends and writes, beside DCP's Hugging Face writer.

Start it under torchrun. The model is sharded by FSDP2. The bytes sent are the kernel's count for
whole machines, so nothing else should use the network or loopback meanwhile.
"""

import argparse
import json
import shutil
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _consolidate_hf_safetensors as consolidation
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.hook.models import MODELS, Weights, elements
from benchmarks.hook.report import Table
from scale_bema import BEMA, BEMAConfig, attach
from scale_bema.parallel import launch, ranks

SHAPES = MODELS["135M in 272 tensors"]
OURS = "scale_bema"

Export = Callable[[Path], object]


def model_after_one_step() -> tuple[Weights, BEMA]:
    torch.manual_seed(0)
    model = Weights.of(SHAPES)
    for weight in model.parameters():
        weight.data.uniform_()
    mesh = init_device_mesh(ranks.collective_device().type, (ranks.world_size(),))
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), lr=0.01)
    bema = attach(model, BEMAConfig(update_freq=1, method="bema"), optimizer=optimizer)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    return model, bema


def export_with_dcp(model: Weights, files: dict[str, int], in_parallel: bool, folder: Path) -> None:
    """It gets the live weights, so unlike scale_bema it has no average to compute."""
    shards = str(folder / "sharded" if in_parallel else folder)
    writer = dcp.HuggingFaceStorageWriter(
        shards, files, save_distributed=True, enable_consolidation=not in_parallel
    )
    dcp.save(model.state_dict(), storage_writer=writer)
    if in_parallel:
        consolidation.consolidate_safetensors_files_on_every_rank(shards, str(folder), files)


def measure(export: Export, folder: Path) -> dict[str, float]:
    """The figures of one export, on rank 0. Bytes are multiples of the model's."""

    def counters() -> list[float]:
        dist.barrier()
        written, sent = psutil.Process().io_counters().write_bytes, psutil.net_io_counters()
        now = [time.perf_counter(), time.process_time(), written, sent.bytes_sent]
        dist.barrier()
        return now

    if ranks.rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    before = counters()
    export(folder)
    mine = [late - early for early, late in zip(before, counters(), strict=True)]
    if not (everyone := ranks.gather_object([socket.gethostname(), *mine])):
        return {}
    hosts, seconds, cpu_seconds, written, sent = zip(*everyone, strict=True)
    size = 4 * elements(SHAPES)
    return {
        "Sent": sum(dict(zip(hosts, sent, strict=True)).values()) / size,
        "Written": sum(written) / size,
        "Written by the busiest rank": max(written) / size,
        "Seconds": max(seconds),
        "CPU seconds": sum(cpu_seconds),
        "CPU seconds of the busiest rank": max(cpu_seconds),
    }


def compare(folder: Path, file_bytes: int, rounds: int) -> Table:
    model, bema = model_after_one_step()
    exports: dict[str, Export] = {OURS: partial(bema.export, max_file_bytes=file_bytes)}

    exports[OURS](folder / OURS)
    index = json.loads((folder / OURS / "model.safetensors.index.json").read_text())
    files = {key: int(name.split("-")[1]) for key, name in index["weight_map"].items()}
    exports["DCP, joined by rank 0"] = partial(export_with_dcp, model, files, False)
    exports["DCP, joined by all ranks"] = partial(export_with_dcp, model, files, True)

    trials = [{n: measure(e, folder / n) for n, e in exports.items()} for _ in range(rounds)]
    title = f"{ranks.world_size()} ranks, {max(files.values())} files, medians of {rounds}."
    table = Table(f"{title} Bytes are multiples of the model's.", [])
    for name, figures in trials[0].items():
        medians = {f: statistics.median(trial[name][f] for trial in trials) for f in figures}
        table.rows.append({"Export": name, **medians})
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="one that all ranks see (the temporary folder)")
    parser.add_argument("--max_file_bytes", type=int, default=70 * 10**6)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.rounds > 0 and 0 < args.max_file_bytes < 4 * elements(SHAPES)):
        parser.error("give at least one round, and files that are smaller than the model's 538 MB")
    warnings.simplefilter("ignore")
    launch.start(timedelta(minutes=10))
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder = Path(ranks.broadcast_object(scratch))
        table = compare(folder, args.max_file_bytes, args.rounds)
        dist.barrier()
    if ranks.rank() == 0:
        print(table.markdown())


if __name__ == "__main__":
    main()
