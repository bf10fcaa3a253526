"""Compare what `method="auto"` ships with the live weights, standard BEMA and a decayed rate.

Finished runs are kept in --output_dir and are not run again.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.study import results, tasks
from benchmarks.study.measure import measure
from benchmarks.study.results import Cell
from benchmarks.study.tasks import Cache


def main() -> None:
    args = parse_arguments()
    cache = Cache(args.output_dir)
    plan = [(task, args.seeds) for task in tasks.small_tasks(args.train, args.eval, cache)]
    if args.speeches:
        plan.append((tasks.speeches_task(args.speeches), args.seeds))
    if args.model:
        plan.append((tasks.hub_task(args.model, args.train, args.eval), min(2, args.seeds)))
    cells = [cell for task, seeds in plan for cell in run_task(task, seeds, cache)]

    rates = {cell.task: cell.rate for cell in cells}
    print(
        f"Peak rates: {', '.join(f'{task} {rate:g}' for task, rate in rates.items())}.",
        "Loss less the live loss, as mean ± standard deviation over seeds:",
        results.loss_table(cells),
        "What a falling rate does to the live loss, and the share of it that auto gains:",
        results.decay_table(cells),
        "What a further power average adds under LoRA:",
        results.lora_table(cells),
        "Accuracy of sampled answers less the live accuracy, in points:",
        results.accuracy_table(cells),
        f"The runs took {sum(cache.cpu_seconds.values()) / 60:.0f} minutes of CPU time.",
        sep="\n\n",
    )
    results.draw_figure(cells, args.output_dir / "study.png")


def run_task(task: tasks.Task, seeds: int, cache: Cache) -> Iterator[Cell]:
    rate = tasks.best_rate(task, cache)
    settings = task.settings(rate) | {"method": "auto"}

    def run(schedule: str, seed: int) -> dict:
        compute = partial(measure, task, rate, schedule, seed)
        return cache.get(f"{task.name}/{schedule}-{seed}", settings, compute)

    def cooled_loss(seed: int) -> float:
        compute = partial(task.live_loss, rate, "cooldown", seed, task.test_split())
        return cache.get(f"{task.name}/cooldown-{seed}", settings, compute)

    constant, decayed = ([run(s, seed) for seed in range(seeds)] for s in ("constant", "decay"))
    yield Cell(task.name, "constant", rate, constant, decayed, [*map(cooled_loss, range(seeds))])
    yield Cell(task.name, "decay", rate, decayed)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--eval", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--speeches", type=Path, help="also train on this .txt.xz, a speech a line")
    parser.add_argument("--model", help="also fine-tune this published model, with two seeds")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    for path in filter(None, [args.train, args.eval, args.speeches]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return args


if __name__ == "__main__":
    main()
