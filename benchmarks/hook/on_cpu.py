"""The parts that run each real engine on one CPU core: `update`, `swap` and `growth`."""

import tempfile
import warnings
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import MODELS, Shapes, Weights, elements
from benchmarks.hook.report import Table
from benchmarks.hook.timing import Trial, bare_add, extra_mib, interleaved, timed
from scale_bema import BEMAConfig


def measure_update(args: Namespace) -> Table:
    """An update inside each engine's real step, beside a bare `add_` and other libraries."""
    title = "Time of an update, as a multiple of a bare add_ (fastest of each)"
    table = Table(title, ["scale_bema", "AveragedModel", "ema-pytorch", "TRL"])
    for engine in args.engines:
        for model in args.models:
            shapes = MODELS[model]
            samples = table.samples[f"{engine}, {model}"] = _time_updates(
                engine, shapes, args.rounds
            )
            limit = min(samples["add_"])
            ratios = {name: min(some) / limit for name, some in samples.items() if name != "add_"}
            table.rows.append({"Model": model, "Engine": engine, "add_, ms": 1e3 * limit, **ratios})
    return table


def _time_updates(engine: str, shapes: Shapes, rounds: int) -> dict[str, list[float]]:
    job = ENGINES[engine](shapes)
    bema = job.attach(BEMAConfig(update_freq=1, method="bema"))

    def hook() -> float:
        before = bema.seconds
        job.step()
        return bema.seconds - before

    trials = {"scale_bema": hook, "add_": bare_add(elements(shapes)), **_other_libraries(shapes)}
    samples = interleaved(trials, rounds)
    assert bema.step == rounds + 1
    bema.detach()
    job.close()
    return samples


def _other_libraries(shapes: Shapes) -> dict[str, Trial]:
    """Each library at its fastest settings, on a plain fp32 model."""
    from ema_pytorch import EMA
    from trl import BEMACallback

    model = Weights.of(shapes)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    ema = EMA(model, update_after_step=0, update_every=1, use_foreach=True)
    ema.update()  # the first call only copies
    trl, state = BEMACallback(update_freq=1), SimpleNamespace(global_step=1)
    trl.on_train_begin(None, state, None, model)
    pairs = list(zip(trl.ema_params, trl.theta0_params, strict=True))

    def add_each() -> None:
        for total, term in pairs:
            total.add_(term)

    return {
        "add_ on each tensor": timed(add_each),
        "AveragedModel": timed(lambda: averaged.update_parameters(model)),
        "ema-pytorch": timed(ema.update),
        "TRL": timed(lambda: trl.on_step_end(None, state, None, model)),
    }


def measure_swap(args: Namespace) -> Table:
    """A swap through each engine's real hook: its time, and the memory that it takes."""
    title = "Time of a swap, with the engine's refresh, as a multiple of a bare add_ (fastest)"
    table = Table(title, ["In", "Out"])
    for engine in args.engines:
        for model in args.models:
            row, table.samples[f"{engine}, {model}"] = _time_swaps(
                engine, MODELS[model], args.rounds
            )
            table.rows.append({"Model": model, "Engine": engine, **row})
    return table


def _time_swaps(engine: str, shapes: Shapes, rounds: int) -> tuple[dict, dict[str, list[float]]]:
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


GROWTH: dict[str, tuple[Shapes, Shapes]] = {
    "10M → 100M weights": ([(1000, 1000)] * 10, [(10_000, 1000)] * 10),
    "400 → 4,000 tensors": ([(8, 8)] * 400, [(8, 8)] * 4000),
}
CALLS = ("attach", "save", "load", "export")


def measure_growth(args: Namespace) -> Table:
    """`attach`, save, load and export at ten times the elements, and ten times the tensors."""
    warnings.filterwarnings("ignore", "BEMA was attached at step")  # as it is in every round
    table = Table("Time at ten times the size, as a multiple: 10 is linear (fastest)", CALLS)
    for engine in args.engines:
        for growth, sizes in GROWTH.items():
            small, large = (_time_calls(engine, shapes, args) for shapes in sizes)
            table.samples |= {f"{engine}, {growth}, 1×": small, f"{engine}, {growth}, 10×": large}
            ratios = {call: min(large[call]) / min(small[call]) for call in CALLS}
            seconds = {f"{call}, s": min(large[call]) for call in CALLS}
            table.rows.append({"Growth": growth, "Engine": engine, **ratios, **seconds})
    return table


def _time_calls(engine: str, shapes: Shapes, args: Namespace) -> dict[str, list[float]]:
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
