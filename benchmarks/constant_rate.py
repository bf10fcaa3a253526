"""Pre-train at a constant rate with the power average, beside the same run with a decay.

    python benchmarks/constant_rate.py runs/rates --plot docs/images/constant_rate.png

Both runs are configs/megatron/tiny.sh, so this needs megatron-core 0.21. They have the same seed
and batches, and part ways when the decay begins. Other flags go to both. A run that is finished
is not trained again.
"""

import argparse
import subprocess
from pathlib import Path

from matplotlib.figure import Figure

from scale_bema.report.records import LIVE, Weights
from scale_bema.report.summary import read_run

SCRIPT = Path(__file__).parents[1] / "configs/megatron/tiny.sh"
POWER = Weights("bema")  # a logged curve is untuned
CURVES = {
    "constant rate, live weights": ("constant", LIVE, "#222222"),
    "constant rate, power average": ("constant", POWER, "#882255"),
    "decay to 0, live weights": ("decay", LIVE, "#0072B2"),
}


def is_finished(run: Path) -> bool:
    return (run / "bema").exists() and read_run(run, run.name).status.startswith("Finished")


def train(folder: Path, steps: int, more: list[str]) -> None:
    # 40 batches are nearly all of the validation split, so every point sees about the same text.
    common = f"--train-iters {steps} --eval-interval {steps // 20} --eval-iters 40"
    common += f" --save-interval {steps // 2} --no-bema-snapshot --no-bema-tune"
    decay = f"--lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-iters {steps // 5}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, flags in {"constant": common, "decay": f"{common} {decay}"}.items():
        if not is_finished(folder / name):
            with (folder / f"{name}.log").open("a") as log:
                command = [SCRIPT, folder / name, *flags.split(), *more]
                subprocess.run(command, stdout=log, stderr=log, check=True)


def plot(curves: dict[str, dict[int, float]], steps: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(steps - steps // 5, steps, color="#EEEEEE", label="steps of the decay")
    for label, curve in reversed(curves.items()):
        shown = {step: loss for step, loss in curve.items() if step >= steps // 4}
        axes.plot([*shown], [*shown.values()], "o-", ms=3, color=CURVES[label][2], label=label)
    axes.set(xlabel="step", ylabel="validation loss (nats a byte)")
    axes.legend(frameon=False, reverse=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path)
    args, more = parser.parse_known_args()
    train(args.folder, args.steps, more)
    curves = {}
    for label, (name, weights, _) in CURVES.items():
        losses = read_run(args.folder / name, name).held_out
        curves[label] = {step: row[weights] for step, row in losses.items()}
    print("step", *curves, sep=" | ")
    for step in next(iter(curves.values())):
        print(step, *(f"{curve[step]:.4f}" for curve in curves.values()), sep=" | ")
    if args.plot:
        plot(curves, args.steps, args.plot)


if __name__ == "__main__":
    main()
