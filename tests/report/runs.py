"""Folders laid out like a run's, with losses and records that a test chooses."""

import json
from dataclasses import asdict
from html.parser import HTMLParser

from scale_bema.export.record import Comparison, Verdict
from scale_bema.metrics.attempts import next_attempt, record_attempt
from scale_bema.report.summary import read_run

MIX = {"weights": "mix", "mix": {"power": 0.75, "live": 0.25}}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text.append(data)


def verdict(step=30, **changes):
    trials = [("the live weights", 1.2), ("the EMA", None), ("the mix", 1.0)]
    stated = {"weights": "the mix", "trials": trials, "test": Comparison(24, 1.5, 2.0, 0.5, 0.1)}
    return Verdict(step, selection_examples=8, **stated | changes)


def shipped(step=30, **changes):
    """The record of a `bema/` that a run's end wrote."""
    return {"step": step, **MIX, "verdict": asdict(verdict(step, **changes))}


def write_exports(folder, **records):
    """A number stands for a record of that step without a verdict."""
    for name, record in records.items():
        if isinstance(record, int):
            record = {"step": record, "weights": "live" if name == "model" else name}
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "scale_bema.json").write_text(json.dumps(record))
    return folder


def make_run(folder, held_out=None, *, steps=30, checkpoints=(30,), exports=None, **more):
    """The trainer's. `held_out` maps steps to losses by name.

    `more` takes resumes, rows, planned, start, bema and lora.
    """
    folder.mkdir(parents=True)
    attempt, start = None, more.get("start", 0)
    for step in (start, *more.get("resumes", ())):
        record_attempt(folder, attempt := next_attempt(folder, attempt, step, None))
    with (folder / "metrics.jsonl").open("w") as log:
        for step in range(start + 1, steps + 1):
            row = {"step": step, "train/loss": 1 + 3 / step, **more.get("rows", {}).get(step, {})}
            row |= {f"eval/{k}/loss": loss for k, loss in (held_out or {}).get(step, {}).items()}
            print(json.dumps(row), file=log)
    config = {"steps": more.get("planned", steps), "bema": {"enabled": more.get("bema", True)}}
    config["lora"] = {"enabled": more.get("lora", False)}
    (folder / "config.yaml").write_text(json.dumps(config))
    for step in checkpoints:
        (folder / f"checkpoints/step-{step:08d}").mkdir(parents=True)
    return write_exports(folder, **{"model": 30, "bema": shipped()} if exports is None else exports)


def make_pretrain_run(folder, held_out=None, *, tracker="30", planned=30, **how):
    """What Megatron's `pretrain` leaves under `--save`."""
    make_run(folder, held_out, checkpoints=(), **how)
    (folder / "config.yaml").unlink()
    (folder / "bema_run.json").write_text(json.dumps({"version": 1, "steps": planned}))
    (folder / "latest_checkpointed_iteration.txt").write_text(tracker)
    (folder / "iter_0000030").mkdir()
    return folder


def write_trainer_state(folder, step, **losses):
    """A Transformers Trainer's."""
    folder.mkdir(parents=True, exist_ok=True)
    history = [{"step": step, "loss": 1.0, **losses}]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))


def said(folder):
    """The status and the lines after it, with RUN for the folder."""
    run = read_run(folder, "run")
    return [line.replace(str(folder), "RUN") for line in (run.status, *run.lines)]


def ships(folder):
    """The name of the folder that the report says to ship, if any."""
    names = [line.removeprefix("Ship RUN/") for line in said(folder) if line.startswith("Ship")]
    assert len(names) <= 1
    return next(iter(names), None)
