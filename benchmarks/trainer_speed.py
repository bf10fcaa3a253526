"""The trainer against TRL's SFTTrainer: tokens a second and peak memory, on one core in fp32.

    python benchmarks/trainer_speed.py gsm8k/train.jsonl [--cases gsm8k chats] [--steps 10]

Every side is a process of its own, and trains on the same tokens in the same order. The first step
is a warm-up. Memory is the process's peak by the end of the last step. Flags that this script does
not know go to the trainer.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

CASES = {
    "gsm8k": ("HuggingFaceTB/SmolLM2-135M", 8),
    "one-batch": ("HuggingFaceTB/SmolLM2-135M", 8),
    "chats": ("HuggingFaceTB/SmolLM2-135M-Instruct", 4),
}
"""The model, and the examples in a step. `one-batch` repeats the first 8 problems."""
MAX_LENGTH = 1024
"""The default of TRL."""


@dataclass
class Run:
    model: str
    batch: int
    steps: int
    data: Path
    held_out: Path | None
    flags: list[str]
    marks: list[tuple[float, float, int, int]] = field(default_factory=list)

    def step_ended(self, tokens_so_far: int) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.marks.append((time.perf_counter(), time.process_time(), tokens_so_far, peak))
        if len(self.marks) > self.steps:
            raise Measured

    def result(self) -> tuple[float, float, float]:
        """Tokens a second, tokens a CPU second, and GiB."""
        first, last = self.marks[0], self.marks[-1]
        seconds, cpu_seconds, tokens = (last[index] - first[index] for index in range(3))
        return tokens / seconds, tokens / cpu_seconds, last[3] / 2**20


class Measured(Exception):
    """Ends a run before its evaluation and its checkpoint."""


def write_chats(problems: Path, path: Path) -> None:
    """Conversations of 1 to 7 problems, short ones more often than long ones."""
    rows = [json.loads(line) for line in problems.read_text().splitlines()]
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(200):
            turns = [
                {"role": role, "content": row[key]}
                for row in rng.sample(rows, rng.choice([1, 1, 2, 2, 3, 5, 7]))
                for role, key in (("user", "question"), ("assistant", "answer"))
            ]
            print(json.dumps({"messages": turns}), file=file)


def ours(run: Run, folder: str, *flags: str) -> None:
    from scale_bema.train.config import parse_config
    from scale_bema.train.progress import StepMeter
    from scale_bema.train.trainer import train

    read, tokens = StepMeter.read, []

    def read_and_mark(meter, batch, *more):
        tokens.append(int(batch.lengths.sum()))
        run.step_ended(sum(tokens))
        return read(meter, batch, *more)

    StepMeter.read = read_and_mark
    settings = {"model": run.model, "data.train": run.data, "global_batch_size": run.batch}
    settings |= {"steps": run.steps + 1, "output_dir": folder, "snapshot.enabled": "false"}
    settings |= {"data.max_length": MAX_LENGTH, "data.eval": run.held_out}
    given = [f"--{name}={value}" for name, value in settings.items() if value]
    train(parse_config([*given, "--bema", *flags, *run.flags]))


def trl(run: Run, folder: str, packing: bool = False) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from scale_bema.data import DataConfig, Order, load_data

    held_out = run.held_out and str(run.held_out)
    files = DataConfig(train=str(run.data), eval=held_out, max_length=MAX_LENGTH)
    data = load_data(files, AutoTokenizer.from_pretrained(run.model))
    order = Order(len(data.train), 0).take(0, 2 * run.batch * (run.steps + 1))
    rows = [tokens_and_mask(data.train[row]) for row in order]
    # TRL's packed rows are MAX_LENGTH wide. Take as many as hold about one step's tokens.
    step_tokens = sum(len(row["input_ids"]) for row in rows) / len(rows) * run.batch
    packed_rows = max(1, round(step_tokens / MAX_LENGTH))
    config = SFTConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=packed_rows if packing else run.batch,
        packing=packing,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        disable_tqdm=True,
    )
    tokens = []

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, *more):
            mask = inputs.get("attention_mask")
            tokens.append(inputs["input_ids"].numel() if mask is None else int(mask.sum()))
            return super().training_step(model, inputs, *more)

    class Marking(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            run.step_ended(sum(tokens))

    Counting(run.model, config, train_dataset=Dataset.from_list(rows), callbacks=[Marking]).train()


def tokens_and_mask(example) -> dict[str, list[int]]:
    weights = [1] * example.response_len if example.loss_mask is None else example.loss_mask
    mask = [0] * example.prompt_len + [int(weight) for weight in weights]
    return {"input_ids": [int(token) for token in example.tokens], "completion_mask": mask}


SIDES = {
    "trl": trl,
    "trl-packing": lambda run, folder: trl(run, folder, packing=True),
    "ours": ours,
    "ours-unpacked": lambda run, folder: ours(run, folder, "--packing=false"),
}


def measure(side: str, run: Run) -> tuple[float, float, float]:
    os.dup2(2, 1)  # the trainers' own output stays out of the table
    with tempfile.TemporaryDirectory() as folder:
        try:
            SIDES[side](run, folder)
        except Measured:
            return run.result()
    raise RuntimeError(f"{side} ended after {len(run.marks)} steps.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("problems", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--steps", type=int, default=10, help="timed steps")
    args, flags = parser.parse_known_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    print("| Case | Trainer | Tokens a second | Tokens a CPU second | Peak GiB |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        chats, first, second = (Path(folder, f"{name}.jsonl") for name in ("chats", "1", "2"))
        write_chats(args.problems, chats)
        problems = args.problems.read_text().splitlines(keepends=True)
        first.write_text("".join(problems[:8]))
        second.write_text("".join(problems[8:16]))
        data = {
            "gsm8k": (args.problems, None),
            "one-batch": (first, second),
            "chats": (chats, None),
        }
        for case in args.cases:
            for side in args.sides:
                run = Run(*CASES[case], args.steps, *data[case], flags)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    rate, cpu_rate, peak = process.submit(measure, side, run).result()
                print(f"| {case} | {side} | {rate:.1f} | {cpu_rate:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
