"""The loss of `scale-bema export --gamma`, beside a merge of the live checkpoints with that γ.

    python -m benchmarks.windows sotu.txt.xz

It trains the study's `speeches` task at a constant rate. Extra averages track each γ during
the run, for comparison. The export may use only the average with the default γ.
"""

import argparse
import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

from transformers import AutoModelForCausalLM

from benchmarks.study import tasks, training
from scale_bema import BEMAConfig, attach
from scale_bema.cli.main import main as scale_bema
from scale_bema.export.record import read_record

GAMMAS = (3, 7, 17, 35, 70)
RATE = 1e-3


def train(task: tasks.Task, run: Path, checkpoints: int, seed: int) -> dict[int, float]:
    """Returns the loss of each average that kept its γ."""
    model, optimizer = task.start(RATE, seed)
    extra = {f"gamma{gamma}": BEMAConfig(gamma=gamma) for gamma in GAMMAS}
    bema = attach(model, optimizer=optimizer, extra=extra)

    def save(*_: object) -> None:
        if bema.step % (task.steps // checkpoints) == 0:
            model.save_pretrained(run / f"checkpoint-{bema.step}")
            bema.save(run / f"checkpoint-{bema.step}/bema_state")

    optimizer.register_step_post_hook(save)
    task.fit(model, optimizer, "constant", seed)
    print(f"Live weights: {training.loss(model, task.held_out):.4f}")
    losses = {}
    for gamma in GAMMAS:
        with bema.swapped(average=f"gamma{gamma}"):
            losses[gamma] = training.loss(model, task.held_out)
    return losses


def loss_of_command(task: tasks.Task, *arguments: object) -> str:
    """The loss of what a command writes, or that it refused."""
    with tempfile.TemporaryDirectory() as out:
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = scale_bema([*map(str, arguments), "--output_dir", out])
        if "cannot give that window" in printed.getvalue():
            return "refused"
        if status:
            raise SystemExit(printed.getvalue())
        loss = training.loss(AutoModelForCausalLM.from_pretrained(out), task.held_out)
        coverage = read_record(Path(out)).get("coverage")
    return f"{loss:.4f}" + (f" (covers {coverage:.0%})" if coverage else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("speeches", type=Path, help="a .txt.xz with a speech on each line")
    parser.add_argument("--checkpoints", type=int, default=20)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    task = replace(tasks.speeches_task(args.speeches), steps=args.steps)
    with tempfile.TemporaryDirectory() as run:
        kept = train(task, Path(run), args.checkpoints, args.seed)
        print("γ | kept all along | export --gamma | merged live checkpoints")
        for gamma in GAMMAS:
            exported = loss_of_command(
                task, "export", run, "--average", "gamma17", "--gamma", gamma
            )
            merged = loss_of_command(task, "average", run, "--method", "power", "--gamma", gamma)
            print(gamma, f"{kept[gamma]:.4f}", exported, merged, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
