"""`attach`, save, load and export at ten times the elements, and ten times the tensors."""

import tempfile
import warnings
from argparse import Namespace
from pathlib import Path

from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import Shapes
from benchmarks.hook.report import Table
from benchmarks.hook.timing import interleaved, timed
from scale_bema import BEMAConfig

GROWTH: dict[str, tuple[Shapes, Shapes]] = {
    "10M → 100M weights": ([(1000, 1000)] * 10, [(10_000, 1000)] * 10),
    "400 → 4,000 tensors": ([(8, 8)] * 400, [(8, 8)] * 4000),
}
CALLS = ("attach", "save", "load", "export")


def measure(args: Namespace) -> Table:
    warnings.filterwarnings("ignore", "BEMA was attached at step")  # as it is in every round
    table = Table("Time at ten times the size, as a multiple: 10 is linear (fastest)", CALLS)
    for engine in args.engines:
        for growth, sizes in GROWTH.items():
            small, large = (_run(engine, shapes, args) for shapes in sizes)
            table.samples |= {f"{engine}, {growth}, 1×": small, f"{engine}, {growth}, 10×": large}
            ratios = {call: min(large[call]) / min(small[call]) for call in CALLS}
            seconds = {f"{call}, s": min(large[call]) for call in CALLS}
            table.rows.append({"Growth": growth, "Engine": engine, **ratios, **seconds})
    return table


def _run(engine: str, shapes: Shapes, args: Namespace) -> dict[str, list[float]]:
    job, hooks = ENGINES[engine](shapes), []
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        trials = {
            "attach": lambda: hooks.append(job.attach(BEMAConfig(update_freq=1, method="bema"))),
            "step": job.step,
            "save": lambda: hooks[0].save(Path(folder, "state")),
            "load": lambda: hooks[0].load(Path(folder, "state")),
            "export": lambda: hooks[0].export(Path(folder, "model")),
            "detach": lambda: hooks.pop().detach(),
        }
        samples = interleaved({name: timed(work) for name, work in trials.items()}, args.rounds)
    job.close()
    return samples
