"""An update inside each engine's real step, beside a bare `add_` and other libraries' updates."""

from argparse import Namespace
from types import SimpleNamespace

from ema_pytorch import EMA
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from trl import BEMACallback

from benchmarks.hook.engines import ENGINES
from benchmarks.hook.models import MODELS, Shapes, Weights, elements
from benchmarks.hook.report import Table
from benchmarks.hook.timing import Trial, bare_add, interleaved, timed
from scale_bema import BEMAConfig


def measure(args: Namespace) -> Table:
    title = "Time of an update, as a multiple of a bare add_ (fastest of each)"
    table = Table(title, ["scale_bema", "AveragedModel", "ema-pytorch", "TRL"])
    for engine in args.engines:
        for model in args.models:
            shapes = MODELS[model]
            samples = table.samples[f"{engine}, {model}"] = _run(engine, shapes, args.rounds)
            limit = min(samples["add_"])
            ratios = {name: min(some) / limit for name, some in samples.items() if name != "add_"}
            table.rows.append({"Model": model, "Engine": engine, "add_, ms": 1e3 * limit, **ratios})
    return table


def _run(engine: str, shapes: Shapes, rounds: int) -> dict[str, list[float]]:
    job = ENGINES[engine](shapes)
    bema = job.attach(BEMAConfig(update_freq=1, method="bema"))

    def hook() -> float:
        before = bema.seconds
        job.step()
        return bema.seconds - before

    trials = {"scale_bema": hook, "add_": bare_add(elements(shapes)), **_others(shapes)}
    samples = interleaved(trials, rounds)
    assert bema.step == rounds + 1
    bema.detach()
    job.close()
    return samples


def _others(shapes: Shapes) -> dict[str, Trial]:
    """Each library at its fastest settings, on a plain fp32 model."""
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
