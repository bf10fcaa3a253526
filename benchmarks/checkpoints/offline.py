"""How often `scale-bema export` opens the files of a ZeRO-3 checkpoint, under `ulimit -n`.

The model has the 70B's tensors, each with a piece on every rank, but they are narrow.
"""

import argparse
import resource
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.checkpoints.simulation import (
    SimulatedJob,
    cpu_seconds,
    in_child,
    sparse_files,
    without_values,
    zero3,
)
from benchmarks.hook.models import llama
from benchmarks.hook.report import Table
from benchmarks.hook.timing import extra_mib
from scale_bema import file_names
from scale_bema.checkpoint import steps, store, trainer_state
from scale_bema.cli.main import main as cli
from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.hook import saved_state
from scale_bema.train.config import parse_config
from scale_bema.train.trainer import train

STORES = {
    file_names.TRAINER_STATE: (trainer_state.KIND, ["masters"]),
    file_names.AVERAGE_STATE: (saved_state.KIND, ["ema", "theta0"]),
}
"""The kind of each store, and the groups that an export of BEMA reads."""


def _narrow_llama(layers: int, ranks: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": ranks, "intermediate_size": 8, "vocab_size": 1024, "head_dim": 8}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, num_attention_heads=1, **sizes))


def _train_one_step(build: partial, folder: Path) -> Path:
    """Returns the checkpoint."""
    model = build()
    model.save_pretrained(folder / "model")
    embedded_tokenizer().save_pretrained(folder / "model")
    flags = "--bema.method=bema --bema.tune=false --bema.update_freq=1 --steps=2 --zero_stage=0"
    flags += " --data.max_length=8 --data.max_eval_examples=1 --snapshot.enabled=false"
    train(parse_config([f"--model={folder}/model", f"--output_dir={folder}/run", *flags.split()]))
    return max(steps.checkpoints(folder / "run" / file_names.CHECKPOINTS).values())


def _reshard(checkpoint: Path, size: int) -> None:
    """Write the stores again, as `size` ranks would if all values were zero."""
    for name, (kind, groups) in STORES.items():
        saved, job = store.Store(checkpoint / name, kind), SimulatedJob(size)
        model = {key: spec.shape for key, spec in saved.tensors[groups[0]].items()}
        meta = dict(saved.meta)
        meta.pop("average_checksum", None)  # of the average's manifest, which changes here
        shutil.rmtree(saved.folder)
        with sparse_files():
            for rank in reversed(range(size)):
                pieces = dict.fromkeys(groups, without_values(zero3(model, rank, size)))
                if kind == trainer_state.KIND:
                    pieces["unaveraged"] = []
                with job.as_rank(rank):
                    store.write(saved.folder, kind, pieces, meta)


def _export(checkpoint: Path, ulimit: int, is_hard: bool) -> dict:
    hard = ulimit if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ulimit, hard))
    opened, seconds = Counter(), []

    def export() -> None:
        if status := cli(["export", str(checkpoint), f"--output_dir={checkpoint}-export"]):
            raise SystemExit(status)

    sys.addaudithook(lambda event, args: event == "open" and opened.update([str(args[0])]))
    mib = extra_mib(lambda: seconds.append(cpu_seconds(export)))
    counts = [count for path, count in opened.items() if Path(path).match("rank-*")]
    masters = store.Store(checkpoint / file_names.TRAINER_STATE, trainer_state.KIND).tensors
    return {
        "Tensors": len(masters["masters"]),
        "MB read": round(3 * sum(spec.nbytes for spec in masters["masters"].values()) / 1e6),
        "Files": len(counts),
        "Opens": sum(counts),
        "Most of one file": max(counts),
        "CPU seconds": seconds[0],
        "Extra MiB": round(mib),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--ulimit", type=int, default=1024)
    parser.add_argument("--hard", action="store_true", help="the hard limit too")
    args = parser.parse_args()
    table = Table(f"scale-bema export under ulimit -n {args.ulimit}", [])
    jobs = {1: partial(llama, 32), args.ranks: partial(_narrow_llama, args.layers, args.ranks)}
    for size, build in jobs.items():
        with tempfile.TemporaryDirectory() as name:
            checkpoint = in_child(_train_one_step, build, Path(name))
            if size > 1:
                in_child(_reshard, checkpoint, size)
            table.rows.append(
                {"Ranks": size} | in_child(_export, checkpoint, args.ulimit, args.hard)
            )
    print(table.markdown())


if __name__ == "__main__":
    main()
