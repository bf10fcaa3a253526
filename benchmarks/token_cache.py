"""What a launch spends on its data, without the token cache and with it, at two sizes.

The data is copies of the rows of a JSON Lines file with `question` and `answer`, such as GSM8K's,
made into distinct conversations. Each trial is a fresh process that has already loaded its
tokenizer, and ends when it holds a first batch.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.hook.report import Table
from scale_bema.data import DataConfig, load_data
from scale_bema.data.readers.files import CLOCK_TICK
from scale_bema.train.model import model_tokenizer

BATCH = 128
TRAINER = "from scale_bema.train.entry import main; main()"


def write_chats(source: Path, count: int, path: Path) -> None:
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    with path.open("w") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            turns = {"user": f"{number}. {row['question']}", "assistant": row["answer"]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def usage() -> tuple[float, float]:
    """CPU seconds with those of child processes, and this process's peak MB."""
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(u.ru_utime + u.ru_stime for u in (own, children)), own.ru_maxrss / 1024


def launch(config: DataConfig, model: str) -> dict[str, float]:
    tokenizer = model_tokenizer(model)
    (cpu_before, peak_before), began = usage(), time.perf_counter()
    data = load_data(config, tokenizer)
    assert len(data.train.take(data.order(seed=0).take(0, BATCH))) == BATCH
    seconds, (cpu, peak) = time.perf_counter() - began, usage()
    return {"s": seconds, "CPU s": cpu - cpu_before, "Peak MB": peak, "Rise": peak - peak_before}


def cold_faults(config: DataConfig, model: str) -> int:
    """The page faults that wait for the disk in a first batch, when none of the cache is in RAM."""
    for path in filter(Path.is_file, Path(str(config.cache_dir)).glob("tokens-*/**/*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    data = load_data(config, model_tokenizer(model))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    data.train.take(data.order(seed=0).take(0, BATCH))
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before


def trial(config: DataConfig, model: str, measure: Callable = launch) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure, (config, model))


def seconds_to_stop(config: DataConfig, model: str, folder: Path) -> float | None:
    """From a SIGTERM, a second into tokenising, until the trainer says that it has stopped.

    None if the data is so small that the signal came too late.
    """
    flags = [f"--model={model}", f"--data.train={config.train}", f"--output_dir={folder / 'run'}"]
    command = [sys.executable, "-u", "-c", TRAINER, *flags, f"--data.cache_dir={folder / 'empty'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout
        next(line for line in trainer.stdout if line.startswith("Tokenising"))
        time.sleep(1)
        trainer.send_signal(signal.SIGTERM)
        began = time.perf_counter()
        outcomes = ("Stopped while reading", "Loading the model")
        outcome = next(line for line in trainer.stdout if line.startswith(outcomes))
        seconds = time.perf_counter() - began
        trainer.kill()
    return seconds if outcome.startswith("Stopped") else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=10_000, help="rows in the smaller data set")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model_tokenizer(args.model)  # Its imports are made once, and inherited by the trials.

    table, sizes = Table("Until the first batch", []), (args.rows, 10 * args.rows)
    with tempfile.TemporaryDirectory() as scratch:
        configs = {n: DataConfig(train=f"{scratch}/{n}.jsonl", cache_dir=scratch) for n in sizes}
        for size in sizes:
            write_chats(args.data, size, Path(scratch, f"{size}.jsonl"))
        time.sleep(CLOCK_TICK)  # A file that was just written is hashed on every launch.
        for name, cache in (("No cache", False), ("First launch", True)):
            for size, config in configs.items():
                found = trial(replace(config, cache=cache), args.model)
                table.rows.append({"Launch": name, "Rows": size, **found})
        rounds = [[trial(configs[size], args.model) for size in sizes] for _ in range(args.rounds)]
        small, large = (
            {key: statistics.median(found[key] for found in trials) for key in trials[0]}
            for trials in zip(*rounds, strict=True)
        )
        for size, found in zip(sizes, (small, large), strict=True):
            table.rows.append({"Launch": "Relaunch (median)", "Rows": size, **found})
        print(table.markdown())
        ratios = (f"{key}: {large[key] / small[key]:.2f}" for key in ("s", "CPU s", "Peak MB"))
        print("\nA relaunch with ten times the data, as a ratio.", *ratios, sep="  ")
        print(
            f"A cold batch takes {trial(configs[sizes[1]], args.model, cold_faults)} page faults."
        )
        stop = seconds_to_stop(configs[sizes[1]], args.model, Path(scratch))
        if stop is None:
            print("Tokenising ended before the SIGTERM. To time a stop, give more --rows.")
        else:
            print(f"SIGTERM while tokenising stops the trainer in {stop:.2f} s.")


if __name__ == "__main__":
    main()
