"""`scale-bema export`: a Hugging Face model from a trainer checkpoint."""

from pathlib import Path

from scale_bema.averaging.choice import Choice
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.cli.flags import Parser
from scale_bema.run_folder.steps import find_checkpoint
from scale_bema.text import printable


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="scale-bema export",
        description="Write the averaged or live model of a checkpoint. It needs no GPU.",
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", type=Path, help="a step's folder, or a run: its newest")
    add("--output_dir", metavar="DIR", type=Path, required=True, help="new, or an earlier export")
    add("--weights", choices=WEIGHTS, default="bema", help="(bema: the weights to ship)")
    add("--alpha", metavar="X", type=float, help="standard BEMA with this α")
    add("--shrink", metavar="X", type=float, help="move a power average this far towards θ₀")
    add("--average", metavar="NAME", help="one of the run's extra averages")
    add("--merge_adapter", action="store_true", help="of a LoRA run, write the whole model")
    add("--max_file_bytes", metavar="N", type=int, help="split the weights into such files (5 GB)")
    args = parser.parse_args(argv)
    choice = Choice(args.weights, args.average, args.alpha, args.shrink)

    # After parsing, so that help and mistakes do not wait for torch.
    from scale_bema.export.writer import MAX_FILE_BYTES
    from scale_bema.posthoc.export import export_checkpoint

    checkpoint = find_checkpoint(args.checkpoint)
    limit = MAX_FILE_BYTES if args.max_file_bytes is None else args.max_file_bytes
    written = export_checkpoint(
        checkpoint, args.output_dir, choice, limit, merge_adapter=args.merge_adapter
    )
    print(printable(f"Wrote {written} of {checkpoint} to {args.output_dir}"))
    return 0
