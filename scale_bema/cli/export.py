"""`scale-bema export`: the average that a checkpoint holds, as a model folder."""

import sys
from pathlib import Path

from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.cli.flags import Parser, add_checkpoint_flags
from scale_bema.text import printable


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="scale-bema export",
        description="Write the average that any checkpoint holds. It needs no GPU.",
    )
    add = parser.add_argument
    add("path", metavar="RUN_OR_CHECKPOINT", type=Path, help="a checkpoint, or a run's folder")
    add("--output_dir", metavar="DIR", type=Path, required=True, help="new, or an earlier export")
    add("--step", metavar="N", type=int, help="the checkpoint's step (default: the newest)")
    add("--gamma", metavar="G", type=float, help="another γ, rebuilt from the run's checkpoints")
    add("--weights", choices=WEIGHTS, default="bema", help="default: bema, the weights to ship")
    add("--alpha", metavar="X", type=float, help="standard BEMA with this α")
    add("--shrink", metavar="X", type=float, help="move a power average this far towards θ₀")
    add("--average", metavar="NAME", help="one of the run's extra averages")
    add("--merge_adapter", action="store_true", help="merge a LoRA adapter into its base model")
    add_checkpoint_flags(parser)
    args = parser.parse_args(argv)
    choice = Choice(args.weights, args.average, args.alpha, args.shrink)

    # After parsing, so that help and mistakes do not wait for torch.
    from scale_bema.posthoc.export import Wanted, export_checkpoint
    from scale_bema.posthoc.inputs import find_checkpoint
    from scale_bema.posthoc.output import Options

    def say(line: str) -> None:
        print(printable(line), file=sys.stderr)

    options = Options.from_flags(vars(args))
    checkpoint = find_checkpoint(args.path, args.step, options.allow_pickle, say)
    wanted = Wanted(choice, args.gamma, args.merge_adapter)
    record = export_checkpoint(checkpoint, args.output_dir, wanted, options, say)
    written = str(Choice.from_json(record.as_json()))
    window = "" if args.gamma is None else f" at γ = {args.gamma:g}"
    print(printable(f"Wrote {written}{window} of {checkpoint} to {args.output_dir}"))
    return 0
