"""Project the memory and time that averaging takes on each rank, from a model's config alone.

Takes the trainer's own --config and flags as well as the options below, and assumes --bema.
"""

import argparse
from dataclasses import dataclass, replace

import torch

from scale_bema.averaging.average_set import AverageSet
from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.deepspeed import settings as deepspeed
from scale_bema.train.config import parse_config
from scale_bema.train.model import model_config
from scale_bema.train.plan.costs import Cost, Machine, cost_of, measured_bandwidth
from scale_bema.train.plan.shares import Share, share_of
from scale_bema.train.resolve import resolve
from scale_bema.train.settings import RunConfig

MAX_RANKS = 1 << 20


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    layout: Layout
    family: AverageSet
    share: Share
    masters_on_host: bool
    basis: str
    """Where the bandwidths come from."""
    sharded: Cost
    full_copy: Cost


def main(argv: list[str]) -> int:
    print(_describe(make_plan(argv)))
    return 0


def make_plan(argv: list[str]) -> Plan:
    args, trainer_flags = _parser().parse_known_args(argv)
    if not 1 <= args.world_size <= MAX_RANKS:
        raise InputError(f"--world-size must be from 1 to {MAX_RANKS:,}, not {args.world_size}.")
    config = parse_config(trainer_flags)
    config = replace(config, bema=replace(config.bema, enabled=True))
    model = model_config(config.model)
    config, layout, _ = resolve(config, args.world_size, model)
    family, share = config.bema.family(), share_of(config, layout, model)
    assert family
    path = "zero_optimization.offload_optimizer.device"
    on_host = deepspeed.lookup(deepspeed.read_json(config), path) == "cpu"
    machine, basis = _machine(args, masters_on_host=on_host)
    sharded, full_copy = (
        cost_of(family, config.bema.offload, elements, machine)
        for elements in (share.fullest, share.whole)
    )
    if sharded.offloaded and machine.link:
        basis += f", and {args.link_bandwidth:g} GB/s to the host"
    return Plan(config, layout, family, share, on_host, basis, sharded, full_copy)


def _machine(args: argparse.Namespace, *, masters_on_host: bool) -> tuple[Machine, str]:
    link = None if masters_on_host else 1e9 * args.link_bandwidth
    if (given := args.memory_bandwidth) is not None:
        return Machine(1e9 * given, link), f"a memory bandwidth of {given:g} GB/s"
    if torch.cuda.is_available() and not masters_on_host:
        machine, where = Machine(measured_bandwidth("cuda"), link), torch.cuda.get_device_name()
    else:
        machine = Machine(measured_bandwidth("cpu"), None)
        where = f"CPU with {torch.get_num_threads()} thread(s)"
    return machine, f"{machine.memory / 1e9:,.1f} GB/s, measured on this machine's {where}"


def _describe(plan: Plan) -> str:
    config, layout, share = plan.config, plan.layout, plan.share
    rows = [
        ("", "sharded", "full copy"),
        *zip(
            ("state on the device", "state on the host", "an update", "mean cost a step"),
            _column(plan, plan.sharded),
            _column(plan, plan.full_copy),
            strict=True,
        ),
        ("masters to gather", "0 B", size(4 * max(0, share.whole - share.fullest))),
    ]
    averages = [
        f"{name + ': ' if name else ''}{average.method} every {average.update_freq} step(s)"
        for name, average in plan.family.configs.items()
    ]
    return "\n".join(
        [
            f"{config.model or 'The tiny default model'}: {share.whole:,} parameters.",
            f"{config.describe_engine(layout)}.",
            f"The fullest rank has {share.fullest:,} masters, and keeps "
            f"{len(plan.family.kept)} fp32 value(s) for each ({'; '.join(averages)}).",
            "",
            *(f"{label:<20}{sharded:>12}{full:>12}" for label, sharded, full in rows),
            "",
            f"Times are projected from {plan.basis}.",
            "The full copy is the same state on one rank. Its times leave out the gathering.",
        ]
    )


def _column(plan: Plan, cost: Cost) -> tuple[str, ...]:
    device = 0 if plan.masters_on_host else cost.beside_masters
    host = cost.beside_masters + cost.offloaded - device
    return size(device), size(host), duration(cost.update_seconds), duration(cost.step_seconds)


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(seconds: float) -> str:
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
        ("link", 25.0, "between a GPU and its host, for bema.offload (default: 25)"),
    ):
        parser.add_argument(
            f"--{name}-bandwidth", metavar="GB/S", type=_bandwidth, default=default, help=meaning
        )
    return parser
