"""The parts that `make gpu` runs: `kernels`, `gpu_update` and `gpu_step`.

`kernels` also runs on a CPU.
"""

import gc
import math
import statistics
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.hook.models import MODELS, Shapes, Weights, elements, gpu_gib, gpu_llama
from benchmarks.hook.report import Table, Target
from benchmarks.hook.timing import bare_add, interleaved, timed
from scale_bema import BEMAConfig, attach
from scale_bema.averaging import kernels


def measure_kernels(args: Namespace) -> Table:
    """The update and the read alone, beside a bare `add_` and the device's copy bandwidth."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    how = kernels.why_not_fused(device)
    table = Table(f"Kernels on {device} (fastest of each; {how or 'with Triton'})", ["× add_"])
    count = 10_000 if args.tiny else elements(MODELS[args.models[0]])
    if device == "cuda":
        count *= min(8, max(1, gpu_gib() // 5))
    ema, theta, theta0 = (torch.rand(count, device=device) for _ in range(3))
    half = theta.bfloat16()
    # Each with the bytes that it must read and write for one element.
    cases = {
        "copy_": (8, lambda: theta0.copy_(theta)),
        "update": (12, lambda: kernels.update([ema], [[theta]], 0, 0.1, [theta])),
        "update from bf16": (10, lambda: kernels.update([ema], [[half]], 0, 0.1, [half])),
        "read into bf16": (14, lambda: kernels.Reader(0.3).write(half, [ema, theta, theta0])),
        "the read as one expression": (14, lambda: half.copy_(ema + 0.3 * (theta - theta0))),
    }
    trials = {name: timed(work) for name, (_, work) in cases.items()}
    samples = interleaved(trials | {"add_": bare_add(count, device)}, args.rounds)
    table.samples[f"{count} elements"] = samples
    rates = {name: size * count / min(samples[name]) for name, (size, _) in cases.items()}
    for name, rate in rates.items():
        table.rows.append(
            {
                "Work": name,
                "× add_": min(samples[name]) / min(samples["add_"]),
                "GB/s": rate / 1e9,
                "Share of copy bandwidth": rate / rates["copy_"],
            }
        )
    return table


ROUND_SECONDS = 0.1
"""A round repeats its work for this long, with the host running ahead as it does in training."""
COPY_BYTES, UPDATE_BYTES = 8, 12
"""Read and written for each fp32 element."""

Work = Callable[[], object]


def measure_gpu_update(args: Namespace) -> Table:
    """An update through the real hook, beside a device copy and other libraries' updates."""
    title = "An update of fp32 weights, in milliseconds (fastest round)"
    table = Table(title, ["% of copy bandwidth"])
    with torch.device("meta"):
        llama = [tuple(weight.shape) for weight in gpu_llama(args.tiny).parameters()]
    count = elements(llama)
    layouts = {
        f"{count / 1e6:.0f}M in {len(llama)} tensors": llama,
        f"{count / 1e6:.0f}M in one buffer, as under ZeRO": [(count,)],
    }
    if not args.tiny:
        # These tensors are so small that the host's work sets the time, so they have no target.
        layouts["66M in 4,000 tensors"] = MODELS["66M in 4,000 tensors"]
    for name, shapes in layouts.items():
        samples = {
            who: _time_update(prepare, shapes, args.rounds) for who, prepare in _UPDATES.items()
        }
        table.samples[name] = samples
        ms = {who: 1e3 * min(seconds) for who, seconds in samples.items()}
        share = 100 * (UPDATE_BYTES / ms["scale_bema"]) / (COPY_BYTES / ms["copy_"])
        rate = COPY_BYTES * elements(shapes) / ms["copy_"] / 1e6
        table.rows.append({"Weights": name, **ms, "Copy, GB/s": rate, "% of copy bandwidth": share})
        if elements(shapes) == count:
            goal = "90% of copy bandwidth or more"
            table.targets.append(Target(f"Update of {name}", goal, f"{share:.1f}%", share >= 90))
    return table


def _time_update(prepare: Callable[[Weights], Work], shapes: Shapes, rounds: int) -> list[float]:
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


class _IdleOptimizer(torch.optim.Optimizer):
    """Its step does nothing, so all of that step's time is the hook's."""

    def step(self, closure: Work) -> None:
        closure()


def _scale_bema(model: Weights) -> Work:
    optimizer = _IdleOptimizer(model.parameters(), {})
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


_UPDATES = {
    "scale_bema": _scale_bema,
    "AveragedModel": _averaged_model,
    "TRL": _trl,
    "copy_": _copy,
}


UPDATE_FREQ = 4
"""A round of `gpu_step` has this many steps, and ends with an update."""
MICRO_BATCHES, ROWS = 4, 2


def measure_gpu_step(args: Namespace) -> Table:
    """The hook's share of a Llama's training steps, at the default settings.

    A difference of 0.1% between two runs would drown in their noise. So events mark on the device's
    own timeline where the hook's work starts and ends, which counts any time that the device spends
    waiting for the hook's Python. Updates come more often than by default, and are weighted to
    match.
    """
    with torch.device("cuda"):
        model = gpu_llama(args.tiny)
    length = model.config.max_position_embeddings
    samples = _time_steps(model, length, UPDATE_FREQ * (args.rounds + 1))
    samples = {name: seconds[UPDATE_FREQ:] for name, seconds in samples.items()}  # warmed up
    step = statistics.median(samples["step"])
    title = (
        f"The hook in AdamW steps of {MICRO_BATCHES * ROWS * length:,} tokens on "
        f"{model.num_parameters() / 1e6:.0f}M weights, in bf16 autocast: {1e3 * step:.0f} ms each"
    )
    column = f"% of a step at update_freq={BEMAConfig.update_freq}"
    table = Table(title, [column], samples={"steps": samples})
    for clock in ("device", "host"):
        due = samples[clock][UPDATE_FREQ - 1 :: UPDATE_FREQ]
        others = [seconds for at, seconds in enumerate(samples[clock], 1) if at % UPDATE_FREQ]
        update, usual = statistics.mean(due), statistics.mean(others)
        share = (usual + (update - usual) / BEMAConfig.update_freq) / step
        times = {"Without an update, ms": 1e3 * usual, "With one, ms": 1e3 * update}
        table.rows.append({"Time on the": clock, **times, column: 100 * share})
        if clock == "device":  # the host's time costs nothing while the device has work queued
            name = "The hook's share of a step, at the default settings"
            table.targets.append(Target(name, "under 0.1%", f"{share:.3%}", share < 0.001))
    return table


def _time_steps(model: torch.nn.Module, length: int, steps: int) -> dict[str, list[float]]:
    """Each step's seconds, and the hook's part of them on the device and on the host."""
    marks: list[torch.cuda.Event] = []

    def mark(*_: object) -> None:
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # Hooks run in the order of their registration, so these two enclose the optimizer's own work.
    optimizer.register_step_post_hook(mark)
    bema = attach(model, BEMAConfig(update_freq=UPDATE_FREQ, method="bema"), optimizer=optimizer)
    optimizer.register_step_pre_hook(mark)
    batches = torch.randint(model.config.vocab_size, (MICRO_BATCHES, ROWS, length), device="cuda")
    samples: dict[str, list[float]] = {"step": [], "device": [], "host": []}
    for _ in range(steps):
        marks.clear()
        in_hook = bema.seconds
        mark()
        for tokens in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        mark()
        optimizer.step()
        mark()
        optimizer.zero_grad()
        torch.cuda.synchronize()  # as a loop does that logs its loss
        start, called, stepping, stepped, end = marks
        samples["step"].append(start.elapsed_time(end) / 1e3)
        samples["device"].append((called.elapsed_time(stepping) + stepped.elapsed_time(end)) / 1e3)
        samples["host"].append(bema.seconds - in_hook)
    assert bema.step == steps
    return samples
