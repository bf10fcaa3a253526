"""A swap through each engine's real hook: its time, and the memory that it takes."""

from argparse import Namespace
from contextlib import ExitStack

from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import MODELS, Shapes, elements
from benchmarks.hook.report import Table
from benchmarks.hook.timing import bare_add, extra_mib, interleaved, timed
from scale_bema import BEMAConfig


def measure(args: Namespace) -> Table:
    title = "Time of a swap, with the engine's refresh, as a multiple of a bare add_ (fastest)"
    table = Table(title, ["In", "Out"])
    for engine in args.engines:
        for model in args.models:
            row, table.samples[f"{engine}, {model}"] = _run(engine, MODELS[model], args.rounds)
            table.rows.append({"Model": model, "Engine": engine, **row})
    return table


def _run(engine: str, shapes: Shapes, rounds: int) -> tuple[dict, dict[str, list[float]]]:
    job, block = ENGINES[engine](shapes), ExitStack()
    bema = job.attach(BEMAConfig(update_freq=1, method="bema"))
    job.step()

    def enter() -> None:
        block.enter_context(bema.swapped())

    trials = {"In": timed(enter), "Out": timed(block.close), "add_": bare_add(elements(shapes))}
    samples = interleaved(trials, rounds)
    row = {name: min(samples[name]) / min(samples["add_"]) for name in ("In", "Out")}
    row["Extra MiB"] = extra_mib(lambda: (enter(), block.close()))
    row["State, bytes per weight"] = bema.state_bytes / elements(shapes)
    bema.detach()
    job.close()
    return row, samples
