"""`scale-bema average`: the averaged model of a run that is over."""

from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import METHOD_CLASSES
from scale_bema.cli.flags import Parser, add_checkpoint_flags
from scale_bema.posthoc.recipe import MERGES
from scale_bema.text import printable

_SCHEDULE_FLAGS = {
    "ema_power": "how fast β, the weight of the newest checkpoint, decays",
    "bias_power": "how fast the correction α decays; 0 is the strongest correction",
    "lag": "head start of both schedules",
    "multiplier": "how far one step moves both schedules",
    "min_ema_multiplier": "floor under β",
    "gamma": "power weighs step τ by τ^γ, so a smaller γ reaches further back",
}
_METHOD_FLAGS = (
    *("initial", "method", "last", "shrink", "alpha", "decay", "update_after", "update_freq"),
    *_SCHEDULE_FLAGS,
)


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings = {n: value for n in _METHOD_FLAGS if (value := getattr(args, n)) is not None}

    # After parsing, so that help and mistakes do not wait for torch.
    from scale_bema.posthoc.average import average_checkpoints
    from scale_bema.posthoc.output import Options

    options = Options.from_flags(vars(args))
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    progress = Progress(console=console, transient=True)
    task = progress.add_task("Averaging", total=1)

    def say(line: str) -> None:
        console.print(printable(line))

    def advance(fraction: float) -> None:
        if console.is_terminal:
            progress.start()  # not sooner: a download shows a bar of its own
            progress.advance(task, fraction)

    try:
        record = average_checkpoints(
            args.paths, args.output_dir, args.last_step, settings, options, say, advance
        )
    finally:
        if progress.live.is_started:
            progress.stop()
    weights = "standard BEMA" if record.weights == "standard" else record.weights
    alpha = f", with α = {record.alpha:.3g}," if record.alpha is not None else ""
    step = f" of step {record.step}" if record.step else ""
    print(printable(f"Wrote the {weights} weights{step}{alpha} to {args.output_dir}"))
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="scale-bema average",
        description="Average the checkpoints of a run, which need not have used scale_bema. If it "
        "did, the default is the average that it kept. It needs no GPU.",
    )
    add = parser.add_argument
    inputs = "a run's folder, or several checkpoints or model folders, oldest first"
    add("paths", metavar="DIR", nargs="+", type=Path, help=inputs)
    add("--output_dir", metavar="DIR", type=Path, required=True, help="a new folder")
    add("--initial", metavar="MODEL", help="θ₀: a folder or a Hub name (default: checkpoint-0)")
    add("--last_step", metavar="N", type=int, help="leave out the checkpoints after this one")
    add("--dtype", choices=["float32", "bfloat16"], help="of the result (default: the model's)")
    add_checkpoint_flags(parser)
    parser.set_defaults(format="both")
    add = parser.add_argument_group("the average").add_argument
    add(
        "--method",
        choices=[*METHOD_CLASSES, *MERGES],
        help="how to merge the live weights (default: the run's stored average, or else power)",
    )
    add("--last", metavar="N", type=int, help="mean and wsm take only the last N checkpoints")
    add("--shrink", metavar="X", type=float, help="move power this share of the way to θ₀")
    add("--alpha", metavar="X", type=float, help="an α in place of the schedule's")
    add("--decay", metavar="X", type=float, help="a constant decay for each checkpoint")
    add("--update_after", metavar="N", type=int, help="start at step N, with checkpoint-N as θ₀")
    add("--update_freq", metavar="N", type=int, help="update only at multiples of N steps")
    for name, meaning in _SCHEDULE_FLAGS.items():
        text = f"{meaning} (default: {getattr(BEMAConfig, name)})"
        add(f"--{name}", metavar="X", type=float, help=text)
    return parser
