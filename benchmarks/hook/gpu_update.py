"""An update on a GPU, through the real hook, beside a device copy and other libraries' updates."""

import gc
import math
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.hook.models import MODELS, Shapes, Weights, elements, gpu_llama
from benchmarks.hook.report import Table, Target
from benchmarks.hook.timing import interleaved, timed
from scale_bema import BEMAConfig, attach

ROUND_SECONDS = 0.1
"""A round repeats its work for this long, with the host running ahead as it does in training."""
COPY_BYTES, UPDATE_BYTES = 8, 12
"""Read and written for each fp32 element."""

Work = Callable[[], object]


def measure(args: Namespace) -> Table:
    title = "An update of fp32 weights, in milliseconds (fastest round)"
    table = Table(title, ["% of copy bandwidth"])
    with torch.device("meta"):
        llama = [tuple(weight.shape) for weight in gpu_llama(args.tiny).parameters()]
    count = elements(llama)
    # The last is small enough that the host's work sets its time, so it has no target.
    layouts = {
        f"{count / 1e6:.0f}M in {len(llama)} tensors": llama,
        f"{count / 1e6:.0f}M in one buffer, as under ZeRO": [(count,)],
    }
    if not args.tiny:
        layouts["66M in 4,000 tensors"] = MODELS["66M in 4,000 tensors"]
    for name, shapes in layouts.items():
        samples = {who: _time(prepare, shapes, args.rounds) for who, prepare in _UPDATES.items()}
        table.samples[name] = samples
        ms = {who: 1e3 * min(seconds) for who, seconds in samples.items()}
        share = 100 * (UPDATE_BYTES / ms["scale_bema"]) / (COPY_BYTES / ms["copy_"])
        rate = COPY_BYTES * elements(shapes) / ms["copy_"] / 1e6
        table.rows.append({"Weights": name, **ms, "Copy, GB/s": rate, "% of copy bandwidth": share})
        if elements(shapes) == count:
            goal = "90% of copy bandwidth or more"
            table.targets.append(Target(f"Update of {name}", goal, f"{share:.1f}%", share >= 90))
    return table


def _time(prepare: Callable[[Weights], Work], shapes: Shapes, rounds: int) -> list[float]:
    """One library at a time, so that the card need not hold the copies of all."""
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        model = Weights.of(shapes)
    work = prepare(model)
    work()  # the first call may compile or allocate
    repeats = math.ceil(ROUND_SECONDS / timed(work)())
    trial = timed(lambda: [work() for _ in range(repeats)])
    return [seconds / repeats for seconds in interleaved({"": trial}, rounds)[""]]


def _copy(model: Weights) -> Work:
    source = torch.cat([weight.detach().flatten() for weight in model.weights])
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


class _Idle(torch.optim.Optimizer):
    """Its step does nothing, so all of that step's time is the hook's."""

    def step(self, closure: Work) -> None:
        closure()


def _ours(model: Weights) -> Work:
    optimizer = _Idle(model.parameters(), {})
    bema = attach(model, BEMAConfig(update_freq=1, method="bema"), optimizer=optimizer)
    first = model.weights[0].detach().view(-1)[:1]

    def step() -> None:
        before = bema.step
        optimizer.step(lambda: first.add_(1))  # weights that never move would look rolled back
        assert bema.step == before + 1

    return step


def _averaged_model(model: Weights) -> Work:
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    return lambda: averaged.update_parameters(model)


def _trl(model: Weights) -> Work:
    from trl import BEMACallback

    state = SimpleNamespace(global_step=1)
    callback = BEMACallback(update_freq=1, device="cuda")  # its default, the host, is far slower
    with torch.device("cuda"):
        callback.on_train_begin(None, state, None, model)
    return lambda: callback.on_step_end(None, state, None, model)


_UPDATES = {"scale_bema": _ours, "AveragedModel": _averaged_model, "TRL": _trl, "copy_": _copy}
