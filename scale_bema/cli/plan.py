"""Project the memory and time that averaging and checkpoints take, from a model's config alone.

Takes the trainer's own --config and flags as well as the options below, and assumes --bema.
"""

import argparse

from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.train.config import parse_config
from scale_bema.train.plan.costs import Cost
from scale_bema.train.plan.projection import STORAGE_BANDWIDTH, Plan, project

MAX_RANKS = 1 << 20


def main(argv: list[str]) -> int:
    print(_describe(make_plan(argv)))
    return 0


def make_plan(argv: list[str]) -> Plan:
    args, trainer_flags = _parser().parse_known_args(argv)
    if not 1 <= args.world_size <= MAX_RANKS:
        raise InputError(f"--world-size must be from 1 to {MAX_RANKS:,}, not {args.world_size}.")
    config = parse_config(trainer_flags)
    bandwidths = args.memory_bandwidth, args.link_bandwidth, args.storage_bandwidth
    return project(config, args.world_size, *bandwidths)


def _describe(plan: Plan) -> str:
    config = plan.config
    rows = [
        ("", "sharded", "full copy"),
        *zip(
            ("state on the device", "state on the host", "an update", "mean cost a step"),
            _column(plan, plan.sharded),
            _column(plan, plan.full_copy),
            strict=True,
        ),
        ("masters to gather", "0 B", size(4 * max(0, plan.parameters - plan.local_elements))),
    ]
    averages = [
        f"{method.average + ': ' if method.average else ''}{method.name} every "
        f"{method.mean_interval(config.steps):,.0f} step(s)"
        for method in plan.averages.methods
    ]
    return "\n".join(
        [
            f"{config.model or 'The tiny default model'}: {plan.parameters:,} parameters.",
            f"{config.describe_engine()}.",
            f"The fullest rank has {plan.local_elements:,} masters, and keeps "
            f"{len(plan.averages.state_names)} fp32 value(s) for each ({'; '.join(averages)}).",
            "",
            *(f"{label:<20}{sharded:>12}{full:>12}" for label, sharded, full in rows),
            "",
            *(f"{label:<22}{value:>10}" for label, value in _checkpoint_rows(plan)),
            "",
            f"Times are projected from {plan.basis}.",
            "The full copy is the same state on one rank. Its times leave out the gathering.",
        ]
    )


def _checkpoint_rows(plan: Plan) -> list[tuple[str, str]]:
    cost, background = plan.checkpoint, plan.config.async_save
    return [
        ("a checkpoint", size(cost.nbytes)),
        ("a rank's host copy", size(cost.rank_bytes if background else 0)),
        ("a save blocks", duration(cost.copy_seconds if background else cost.write_seconds)),
        ("its write", duration(cost.write_seconds)),
        ("a load", duration(cost.load_seconds)),
        ("an exported model", size(cost.export_bytes)),
        (f"export, {cost.export_writers:,} writer(s)", duration(cost.export_seconds)),
        ("scale-bema export", duration(cost.offline_export_seconds)),
    ]


def _column(plan: Plan, cost: Cost) -> tuple[str, ...]:
    device = 0 if plan.config.backend.masters_on_host() else cost.beside_masters
    host = cost.beside_masters + cost.offloaded - device
    return size(device), size(host), duration(cost.update_seconds), duration(cost.step_seconds)


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(seconds: float) -> str:
    if seconds >= 999.5:
        return f"{seconds / 60:,.0f} min"
    return _scaled(1e6 * seconds, ("µs", "ms", "s"))


def _scaled(value: float, units: tuple[str, ...]) -> str:
    while value >= 999.5 and units[1:]:
        value, units = value / 1000, units[1:]
    return f"{value:.3g} {units[0]}"


def _bandwidth(text: str) -> float:
    if not 1e-3 <= (value := float(text)) <= 1e6:
        raise argparse.ArgumentTypeError(f"it is in GB/s, from 0.001 to 1000000, unlike {text}")
    return value


def _parser() -> Parser:
    parser = Parser(
        prog="scale-bema plan",
        usage="%(prog)s [--config FILE] [trainer flags] --world-size N [options]",
        description=__doc__,
    )
    parser.add_argument("--world-size", metavar="N", type=int, required=True, help="ranks in all")
    for name, default, meaning in (
        ("memory", None, "of the memory that holds the masters (default: measured here)"),
        ("link", 25.0, "between a GPU and its host, for saves and bema.offload (default: 25)"),
        ("storage", STORAGE_BANDWIDTH, "of the file system, for all ranks (default: %(default)g)"),
    ):
        parser.add_argument(
            f"--{name}-bandwidth", metavar="GB/S", type=_bandwidth, default=default, help=meaning
        )
    return parser
