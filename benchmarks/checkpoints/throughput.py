"""`bema.save` and `bema.load` beside DCP and bare safetensors, on the same tensors."""

import argparse
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints.simulation import cpu_seconds
from benchmarks.hook.models import MODELS, Shapes, Weights, elements
from benchmarks.hook.report import Table
from benchmarks.hook.timing import interleaved
from scale_bema import BEMAConfig, attach
from scale_bema.checkpoint.store import rank_file

GROUPS = ("ema", "theta0")
OURS = "scale_bema"


def _with_zlib(work: Callable[[Path], object], folder: Path) -> None:
    with mock.patch.object(rank_file, "crc32", zlib.crc32):
        work(folder)


def measure(shapes: Shapes, folder: Path, rounds: int) -> dict[str, float]:
    """The fewest CPU seconds of each program's save and load, since noise only adds to them."""
    model = Weights.of(shapes)
    for weight in model.parameters():
        weight.data.normal_()
    optimizer = torch.optim.SGD(model.parameters())
    bema = attach(model, BEMAConfig(update_freq=1, method="bema"), optimizer=optimizer)
    model().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {f"{g}.{k}": w.detach().clone() for g in GROUPS for k, w in model.named_parameters()}

    def save_bare(folder: Path) -> None:
        folder.mkdir()
        save_file(state, folder / "state.safetensors")

    def load_bare(folder: Path) -> None:
        for key, values in load_file(folder / "state.safetensors").items():
            state[key].copy_(values)

    def then_delete(work: Callable[[Path], object]) -> float:
        seconds = cpu_seconds(partial(work, folder))
        shutil.rmtree(folder)
        return seconds

    programs = {
        OURS: (bema.save, bema.load),
        f"{OURS} without zlib-ng": [partial(_with_zlib, f) for f in (bema.save, bema.load)],
        "DCP": [lambda at, f=f: f(state, checkpoint_id=at) for f in (dcp.save, dcp.load)],
        "safetensors": (save_bare, load_bare),
    }
    trials = {}
    for name, (save, load) in programs.items():
        trials[name, "Save"] = partial(cpu_seconds, partial(save, folder))
        trials[name, "Load"] = partial(then_delete, load)
    samples = interleaved(trials, rounds)
    return {trial: min(each) for trial, each in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: TMPDIR)")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    table = Table("MB for each CPU second", [])
    for model, shapes in MODELS.items():
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            seconds = measure(shapes, Path(name, "state"), args.rounds)
        nbytes = 4 * len(GROUPS) * elements(shapes)
        for program in dict.fromkeys(program for program, _ in seconds):
            row = {"Model": model, "Program": program}
            for job in ("Save", "Load"):
                row[job] = f"{nbytes / 1e6 / seconds[program, job]:,.0f}"
                row[f"{job} / DCP"] = seconds["DCP", job] / seconds[program, job]
            table.rows.append(row)
    print(table.markdown())


if __name__ == "__main__":
    main()
