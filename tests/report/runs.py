"""Folders laid out like the trainer's, with losses that a test chooses."""

import json

from scale_bema.metrics.attempts import next_attempt, record_attempt


def trial(weights, loss, alpha=None, average=None, searched=False):
    return {
        "weights": weights,
        "average": average,
        "alpha": alpha,
        "searched": searched,
        "loss": loss,
    }


def tuning(step, average=None):
    best = trial("bema", 1.0, -0.25, average, searched=True)
    trials = [trial("live", 1.2), trial("ema", 1.1, 0.0, average), trial("bema", 1.3, 0.5, average)]
    return {"version": 1, "step": step, "examples": 8, "best": best, "trials": [*trials, best]}


def make_run(folder, held_out, *, steps=30, checkpoints=(30,), exports=None, **more):
    """`held_out` maps steps to losses by name. `more` takes tuning, resumes, rows and planned."""
    folder.mkdir(parents=True)
    attempt = None
    for step in (0, *more.get("resumes", ())):
        record_attempt(folder, attempt := next_attempt(folder, attempt, step, None))
    with (folder / "metrics.jsonl").open("w") as log:
        for step in range(1, steps + 1):
            row = {"step": step, "train/loss": 1 + 3 / step, **more.get("rows", {}).get(step, {})}
            row |= {f"eval/{name}/loss": loss for name, loss in held_out.get(step, {}).items()}
            print(json.dumps(row), file=log)
    (folder / "config.yaml").write_text(f"steps: {more.get('planned', steps)}\n")
    for step in checkpoints:
        (folder / f"checkpoints/step-{step:08d}").mkdir(parents=True)
    for name, step in ({"model": 30, "bema": 30} if exports is None else exports).items():
        (folder / name).mkdir()
        (folder / name / "scale_bema.json").write_text(json.dumps({"step": step}))
    if "tuning" in more:
        (folder / "tuning.json").write_text(json.dumps(more["tuning"]))
    return folder
