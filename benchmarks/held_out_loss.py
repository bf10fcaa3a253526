"""Check a finished run's exports: their held-out loss in plain Transformers, against the run's log.

    python benchmarks/held_out_loss.py RUN_FOLDER

One example at a time, in fp32, with Transformers' own loss. Only the tokenised examples come from
scale_bema. Exits with 1 if a loss differs by more than --tolerance.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scale_bema.data import load_data
from scale_bema.train.config import parse_config

EXPORTS = {"model": "eval/live/loss", "bema": "eval/bema/loss"}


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
    logged, worst = last_logged(args.run), 0.0
    for name, tag in EXPORTS.items():
        if (args.run / name).is_dir():
            loss = held_out_loss(args.run / name, examples)
            worst = max(worst, difference := abs(loss - logged[tag]))
            print(
                f"{name}/: {loss:.6f} in Transformers, {logged[tag]:.6f} logged ({difference:.1e})"
            )
    return int(not worst <= args.tolerance)


if __name__ == "__main__":
    sys.exit(main())
