"""Work out the memory that averaging and checkpoints take, from a model's config alone.

Takes the trainer's own --config and flags as well as the option below, and assumes --bema.
"""

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.plan import FP32, Plan, project

MAX_RANKS = 1 << 20


def main(argv: list[str]) -> int:
    print(_describe(make_plan(argv)))
    return 0


def make_plan(argv: list[str]) -> Plan:
    parser = Parser(
        prog="scale-bema plan",
        usage="%(prog)s [--config FILE] [trainer flags] --world-size N",
        description=__doc__,
    )
    parser.add_argument("--world-size", metavar="N", type=int, required=True, help="ranks in all")
    args, trainer_flags = parser.parse_known_args(argv)
    if not 1 <= args.world_size <= MAX_RANKS:
        raise InputError(f"--world-size must be from 1 to {MAX_RANKS:,}, not {args.world_size}.")
    return project(parse_config(trainer_flags), args.world_size)


def _describe(plan: Plan) -> str:
    config, local, whole = plan.config, plan.local_elements, plan.parameters
    device, host = plan.state_bytes(local)
    full_device, full_host = plan.state_bytes(whole)
    states = {
        "state on the device": (device, full_device),
        "state on the host": (host, full_host),
        "masters to gather": (0, FP32 * max(0, whole - local)),
    }
    files = {
        "a checkpoint": plan.checkpoint_bytes(whole),
        "a rank's host copy": plan.checkpoint_bytes(local) if config.async_save else 0,
        "an exported model": plan.export_bytes(),
    }
    return "\n".join(
        [
            f"{config.model or 'The tiny default model'}: {whole:,} parameters.",
            f"{config.describe_engine()}.",
            f"The fullest rank has {local:,} masters, and keeps "
            f"{len(plan.averages.state_names)} fp32 value(s) for each.",
            "",
            f"{'sharded':>32}{'full copy':>12}",
            *(f"{row:<20}{_size(own):>12}{_size(full):>12}" for row, (own, full) in states.items()),
            "",
            *(f"{row:<20}{_size(count):>12}" for row, count in files.items()),
            "",
            "The full copy is the same state on one rank.",
        ]
    )


def _size(count: float) -> str:
    units = ["B", "kB", "MB", "GB", "TB", "PB"]
    while count >= 999.5 and units[1:]:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"
