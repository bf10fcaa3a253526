"""`scale-bema export`: a Hugging Face model from a trainer checkpoint."""

import argparse
from pathlib import Path
from typing import get_args

from scale_bema.averaging.family import Choice, Weights


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="scale-bema export",
        description="Write the BEMA, EMA or live model of a checkpoint. It needs no GPU.",
    )
    parser.add_argument("checkpoint", type=Path, help="a step's folder, or a run for its newest")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--weights", choices=get_args(Weights), default="bema")
    parser.add_argument("--alpha", type=float, help="an α in place of the schedule's")
    parser.add_argument("--average", metavar="NAME", help="one of the run's extra averages")
    parser.add_argument(
        "--max_file_bytes", type=int, help="split the weights into files of this size (5 GB)"
    )
    args = parser.parse_args(argv)
    choice = Choice(args.weights, args.average, args.alpha)

    # After parsing, so that help and mistakes do not wait for torch.
    from scale_bema.checkpoint.export import MAX_FILE_BYTES
    from scale_bema.checkpoint.offline import export_checkpoint, find_checkpoint

    checkpoint = find_checkpoint(args.checkpoint)
    limit = MAX_FILE_BYTES if args.max_file_bytes is None else args.max_file_bytes
    written = export_checkpoint(checkpoint, args.output_dir, choice, limit)
    print(f"Wrote the {written} weights of {checkpoint} to {args.output_dir}")
    return 0
