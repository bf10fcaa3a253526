"""Check a finished run's exports: their held-out loss in plain Transformers, against the run's log.

    python benchmarks/held_out_loss.py RUN_FOLDER

One example at a time, in fp32, with Transformers' own loss. Only the tokenised examples and their
split come from scale_bema. A tuned bema/ is compared with its verdict, on the test split.
Exits with 1 if a loss differs by more than --tolerance.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scale_bema.data import load_data
from scale_bema.export.record import read_record
from scale_bema.hook.finish import HeldOut
from scale_bema.train.config import parse_config


@torch.no_grad()
def held_out_loss(folder, examples):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loss_sum = count = 0
    for example in examples:
        tokens = torch.tensor([list(example.tokens)], dtype=torch.int64)
        scored = torch.arange(tokens.shape[1]) >= example.prompt_len
        if example.loss_mask is not None:
            scored[example.prompt_len :] = torch.tensor(list(example.loss_mask)) > 0
        loss = model(tokens, labels=tokens.masked_fill(~scored, -100)).loss
        loss_sum += loss.item() * int(scored.sum())
        count += int(scored.sum())
    return loss_sum / count


def last_logged(run):
    logged = {}
    for line in (run / "metrics.jsonl").read_text().splitlines():
        logged |= json.loads(line)
    return logged


def reported_losses(run, config, examples):
    """For each folder, the loss that the run reported, and the examples that it was measured on."""
    logged, record = last_logged(run), read_record(run / "bema")
    yield "model", logged["eval/live/loss"], examples
    if not (verdict := record.get("verdict")):
        return
    if record["weights"] == "live":
        yield "bema", logged["eval/live/loss"], examples
    elif verdict["why_untuned"]:
        yield "bema", logged["eval/bema/loss"], examples
    elif verdict["metric"] == "loss":
        held_out = HeldOut(len(examples), None, selection_examples=config.bema.tune_examples)
        yield "bema", verdict["test"]["score"], [examples[n] for n in held_out.splits().test]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the run's --output_dir")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="default: %(default)g")
    args = parser.parse_args()
    if not (args.run / "model").is_dir():
        parser.error(f"{args.run} has no model/ folder, so it is not a finished run")
    config = parse_config(["--config", str(args.run / "config.yaml")])
    positions = AutoConfig.from_pretrained(args.run / "model").max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(args.run / "model")
    examples = load_data(config.data, tokenizer, max_positions=positions).eval
    worst = 0.0
    for name, reported, scored in reported_losses(args.run, config, examples):
        loss = held_out_loss(args.run / name, scored)
        worst = max(worst, difference := abs(loss - reported))
        print(f"{name}/: {loss:.6f} in Transformers, {reported:.6f} reported ({difference:.1e})")
    return int(not worst <= args.tolerance)


if __name__ == "__main__":
    sys.exit(main())
