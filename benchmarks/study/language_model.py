"""One run of the real trainer for each seed, which keeps every average of the study."""

import json
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.held_out_loss import held_out_loss
from benchmarks.study.results import METHODS, Seed, Setting
from scale_bema.averaging.average_set import Choice
from scale_bema.data import load_data
from scale_bema.posthoc.export import export_checkpoint
from scale_bema.run_folder.steps import find_checkpoint
from scale_bema.train.config import parse_config


def study(args: Namespace) -> Setting:
    seeds = []
    for seed in range(args.seeds):
        run = args.output_dir / f"seed-{seed}"
        result, flags = run / "study.json", _flags(args, seed)
        if not result.exists() or json.loads(result.read_text())["flags"] != flags:
            command = [sys.executable, "-m", "scale_bema.train", "--output_dir", str(run)]
            subprocess.run([*command, *flags], check=True)
            result.write_text(json.dumps({"flags": flags, "seed": vars(_read(run, args))}))
            shutil.rmtree(run / "checkpoints")  # 80 bytes for each weight
        seeds.append(Seed(**json.loads(result.read_text())["seed"]))
    return Setting(f"{Path(args.model).name}, {args.steps} steps", args.update_freq, seeds)


def _flags(args: Namespace, seed: int) -> list[str]:
    extra = {
        f"{method}-{frequency}": {"method": method, "update_freq": frequency}
        for frequency in args.update_freq
        for method in ("bema", "ouema", "dema")
    }
    del extra[f"bema-{args.update_freq[0]}"]  # the main one
    settings = {
        "model": args.model,
        "data.train": args.train,
        "data.eval": args.eval,
        "data.max_eval_examples": args.report_on + args.choose_on,
        "bema.tune_examples": args.choose_on,
        "bema.update_freq": args.update_freq[0],
        "bema.extra": json.dumps(extra),
        "steps": args.steps,
        "micro_batch_size": 1,
        "zero_stage": 0,
        "seed": seed,
    }
    return [f"--{name}={value}" for name, value in settings.items()]


def _read(run: Path, args: Namespace) -> Seed:
    record = json.loads((run / "tuning.json").read_text())
    unseen, trials = record["unseen"], record["trials"]
    seed = Seed(unseen["live"], {method: [] for method in METHODS}, [], unseen["tuned"])
    for frequency in args.update_freq:
        name = None if frequency == args.update_freq[0] else f"bema-{frequency}"
        prefix = f"{name}/" if name else ""
        for method in ("ema", "bema"):
            seed.losses[method].append(unseen[prefix + method])
        for method in ("ouema", "dema"):
            seed.losses[method].append(unseen[f"{method}-{frequency}/{method}"])
        # What tuning would have chosen had the run kept this average alone.
        own = (t for t in trials if t["average"] == name or t["weights"] == "live")
        best = min(own, key=lambda trial: trial["loss"])
        if best["searched"]:
            loss = _loss_of(run, best, args.report_on)
        else:
            loss = seed.live if best["weights"] == "live" else seed.losses[best["weights"]][-1]
        seed.losses["tuned"].append(loss)
        seed.alphas.append(best["alpha"])
    return seed


def _loss_of(run: Path, trial: dict[str, Any], examples: int) -> float:
    config = parse_config(["--config", str(run / "config.yaml")])
    data = load_data(config.data, AutoTokenizer.from_pretrained(run / "model"))
    with tempfile.TemporaryDirectory() as folder:
        choice = Choice("bema", trial["average"], trial["alpha"])
        export_checkpoint(find_checkpoint(run), Path(folder, "model"), choice)
        return held_out_loss(Path(folder, "model"), data.eval[:examples])
