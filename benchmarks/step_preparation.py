"""The time that one rank takes to prepare a step, as the ranks and the batch grow together.

    python benchmarks/step_preparation.py gsm8k/train.jsonl [--per_rank 8] [--ranks 8 64]

It times the data order, the division of the step, reading and collating the rank's share, and
counting the step's FLOPs. No other rank is started: none has a part in that.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scale_bema.data import Data, DataConfig, load_data
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.batching import Batching
from scale_bema.train.flops import Flops
from scale_bema.train.job import Job

MODEL, GROWTH, STEPS, MICRO_BATCH_SIZE = "HuggingFaceTB/SmolLM2-135M", 16, 60, 2


def step_seconds(data: Data, flops: Flops, ranks: int, per_rank: int, packing: bool):
    """Yields the CPU time of one step after another."""
    batching = Batching(Layout(ranks), ranks // 2, MICRO_BATCH_SIZE, packing, None)
    backend, tokenizer = SimpleNamespace(batching=batching), SimpleNamespace(eos_token_id=0)
    job = Job(None, None, data, tokenizer, None, backend, None)
    order, size = data.order(seed=0), ranks * per_rank
    for step in range(STEPS):
        started = time.process_time()
        batch = job.batch(data.train, order.take(step * size, size))
        flops.step(batch.lengths, batch.loss_tokens)
        yield time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--per_rank", type=int, default=8, help="examples in a rank's step")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], help="the smaller jobs")
    parser.add_argument("--copies", type=int, default=12, help="sources, each of all the problems")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with torch.device("meta"):
        flops = Flops.of(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)))
    print(f"| Ranks | Packed | Weights | ms | ms at {GROWTH} times the ranks | Ratio |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        config = DataConfig(train=[str(args.problems)] * args.copies, cache_dir=folder)
        weighted = replace(config, weights=list(range(1, args.copies + 1)))
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        datas = [load_data(each, tokenizer) for each in (config, weighted)]
        for ranks, packing, data in product(args.ranks, (True, False), datas):
            jobs = (
                step_seconds(data, flops, n, args.per_rank, packing)
                for n in (ranks, GROWTH * ranks)
            )
            # The two jobs take turns, so that other work on the machine slows both alike.
            steps = list(zip(*jobs, strict=True))
            small, large = (1000 * statistics.median(times) for times in zip(*steps, strict=True))
            case = f"{ranks} | {packing} | {bool(data.weights)}"
            print(f"| {case} | {small:.2f} | {large:.2f} | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    main()
