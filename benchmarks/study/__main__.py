"""Compare the live weights with EMA, BEMA, OUEMA, DEMA and tuned BEMA, over seeds.

Without --train, only the noisy quadratic runs. A seed that is finished is not run again.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.study import quadratic, results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--train", help="training data, such as GSM8K's train.jsonl")
    parser.add_argument("--eval", help="held-out data, split into --report_on and --choose_on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--update_freq", type=int, nargs="+", default=[1, 5, 10, 25])
    parser.add_argument("--report_on", type=int, default=32, metavar="EXAMPLES")
    parser.add_argument("--choose_on", type=int, default=16, metavar="EXAMPLES")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    if bool(args.train) != bool(args.eval):
        parser.error("give both --train and --eval, or neither")
    if min(args.seeds, args.report_on, args.choose_on, *args.update_freq) < 1:
        parser.error("counts must be at least 1")
    if max(args.update_freq) > args.steps or len(set(args.update_freq)) < len(args.update_freq):
        parser.error("each --update_freq must differ from the others, and be at most --steps")
    args.output_dir.mkdir(parents=True, exist_ok=True)

    settings = quadratic.study(args)
    if args.train:
        from benchmarks.study import language_model

        settings.insert(0, language_model.study(args))
    print(*(setting.markdown() for setting in settings), sep="\n\n")
    record = {"version": 1, "arguments": vars(args), "settings": [*map(asdict, settings)]}
    (args.output_dir / "study.json").write_text(json.dumps(record, default=str) + "\n")
    results.plot(settings, args.output_dir / "study.png")


if __name__ == "__main__":
    main()
