"""Kill the trainer at random moments, and check that it always ends in the same weights.

    python benchmarks/kills.py --kills 30 [trainer flags, such as --engine megatron]

Each trial starts a 2-rank run, sends SIGKILL to one rank or to both at a random moment between
the first step and the end, and runs the same command again. Every step is saved in the background,
and every other kill waits for a write to begin. Ranks are forked from this process, which spares
them the imports.
"""

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")

import transformers

from scale_bema.parallel import ranks
from scale_bema.train import model
from scale_bema.train.config import parse_config
from scale_bema.train.trainer import train

RANKS = 2
TIMEOUT = 120
FLAGS = [
    *("--bema.update_freq=2", "--bema.update_after=1", "--steps=6", "--save_every=1"),
    *("--keep_checkpoints=1", "--data.max_eval_examples=1", "--snapshot.enabled=false"),
]


def write_inputs(folder: Path) -> list[str]:
    """Flags for a model of one layer and a few sums, so that a run is mostly its saves."""
    config = model.model_config(None)
    config.num_hidden_layers = 1
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
    model.model_tokenizer(None).save_pretrained(folder / "source")
    rows = (json.dumps({"prompt": f"{n} + {n} =", "completion": f" {2 * n}"}) for n in range(100))
    (folder / "sums.jsonl").write_text("\n".join(rows))
    places = {"model": "source", "data.train": "sums.jsonl", "data.cache_dir": "cache"}
    return [f"--{flag}={folder / name}" for flag, name in places.items()]


def rank_main(rank: int, port: int, flags: list[str], log: Path) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # A rank whose peer dies in a swap, or while they connect, would give up after a minute.
    ranks.StoreBarrier.timeout, ranks.CONNECT_SECONDS = 2, 10
    train(parse_config(flags))
    log.with_suffix(".modules").write_text(" ".join(sys.modules))


class Launch:
    """One start of the run in `folder`."""

    def __init__(self, folder: Path, flags: list[str]) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.folder, self.log = folder, folder.with_suffix(".log")
        flags = [*flags, f"--output_dir={folder}"]
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=rank_main, args=(rank, port, flags, self.log), daemon=True)
            for rank in range(RANKS)
        ]
        for process in self.ranks:
            process.start()

    def wait_for_training(self) -> None:
        while not (self.folder / "metrics.jsonl").exists():
            if not all(process.is_alive() for process in self.ranks):
                raise SystemExit(self.log.read_text())
            time.sleep(0.002)

    def wait_for_a_save(self) -> None:
        while activity(self.folder) == "training or evaluating" and self.ranks[0].is_alive():
            time.sleep(0.002)

    def join(self) -> list[int | None]:
        for process in self.ranks:
            process.join(TIMEOUT)
            if process.is_alive():
                raise SystemExit(f"A rank hangs:\n{self.log.read_text()}")
        return [process.exitcode for process in self.ranks]

    def finish(self) -> list[bytes]:
        if any(self.join()):
            raise SystemExit(self.log.read_text())
        # bema/ may lack a part of the averages, so their last state counts too.
        last_state = max(self.folder.glob("checkpoints/step-*/bema"))  # a kill may leave one more
        folders = self.folder / "bema", self.folder / "model", last_state
        return [file.read_bytes() for at in folders for file in sorted(at.glob("*.safetensors"))]


def activity(folder: Path) -> str:
    """What the leftovers say that a killed run was doing."""
    if list(folder.glob("checkpoints/.step-*")):
        return "saving or deleting a checkpoint"
    return "exporting" if list(folder.glob(".*.partial")) else "training or evaluating"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    args, more = parser.parse_known_args()
    flags = [*FLAGS, *more]
    if parse_config(flags).engine == "deepspeed":  # Megatron is patched first, on its own ranks
        importlib.import_module("scale_bema.train.backends.deepspeed.backend")
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # slow to import
    importlib.import_module("transformers.models.llama.modeling_llama")
    gc.freeze()
    rng, killed = random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*write_inputs(Path(scratch)), *flags]
        Launch(Path(scratch, "first"), flags).finish()
        if "deepspeed" in sys.modules:  # and what the ranks import only as they go
            for name in Path(scratch, "first.modules").read_text().split():
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
            gc.freeze()
        whole = Launch(Path(scratch, "whole"), flags)
        whole.wait_for_training()
        started = time.monotonic()
        expected = whole.finish()
        duration = time.monotonic() - started

        folder = Path(scratch, "killed")
        while killed.total() < args.kills:
            launch = Launch(folder, flags)
            launch.wait_for_training()
            time.sleep(rng.uniform(0, duration))
            if killed.total() % 2:
                launch.wait_for_a_save()
                time.sleep(rng.uniform(0, 0.03))
            victims = rng.choice([(0,), (1,), (0, 1)])
            for rank in victims:
                launch.ranks[rank].kill()
            # A survivor must end by itself, and it may tidy up, so the folder is read first.
            during = activity(folder)
            launch.join()
            if not (folder / "bema").exists():  # otherwise the run had ended, and does not count
                if Launch(folder, flags).finish() != expected:
                    raise SystemExit(f"Other weights after killing ranks {victims} while {during}.")
                if (folder / "checkpoints/damaged").exists():  # which the resume would hide
                    raise SystemExit(
                        f"Killing ranks {victims} while {during} damaged a checkpoint."
                    )
                killed[during] += 1
                print(f"{killed.total():3d}: ranks {victims} killed while {during}", flush=True)
            shutil.rmtree(folder)
    print(f"All {args.kills} runs ended bit-identical to the uninterrupted one: {dict(killed)}")


if __name__ == "__main__":
    main()
