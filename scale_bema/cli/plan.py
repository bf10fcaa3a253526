"""Work out the memory that averaging and checkpoints take, from a model's config alone.

Takes the trainer's own --config and flags as well as the option below, and assumes --bema.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.blend import THETA0
from scale_bema.cli.flags import Parser
from scale_bema.errors import InputError
from scale_bema.export import libraries
from scale_bema.train.config import parse_config
from scale_bema.train.lora import add_adapters
from scale_bema.train.model import model_config
from scale_bema.train.resolve import ResolvedConfig, resolve

MAX_RANKS = 1 << 20
MAX_LAYERS = 1000
FP32 = 4  # bytes
OPTIMIZER_VALUES = 3
"""The fp32 values that a checkpoint has for each weight: the master, and Adam's two moments."""


@dataclass(frozen=True)
class Plan:
    config: ResolvedConfig
    averages: AverageSet
    parameters: int
    """The number of trained parameters."""
    local_elements: int
    """The master weights of the fullest rank."""

    def state_bytes(self, elements: int) -> tuple[int, int]:
        """The bytes that the averages of so many masters take on the device, and on the host."""
        names, offload = self.averages.state_names, self.config.bema.offload
        if offload == "all" or self.config.backend.masters_on_host():
            on_host = len(names)
        else:
            on_host = int(offload == "theta0" and THETA0 in names)
        return FP32 * elements * (len(names) - on_host), FP32 * elements * on_host

    def checkpoint_bytes(self, elements: int) -> int:
        return FP32 * elements * (OPTIMIZER_VALUES + len(self.averages.state_names))

    def export_bytes(self) -> int:
        return self.parameters * (FP32 if self.config.precision == "fp32" else 2)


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

    asked = parse_config(trainer_flags)
    asked = replace(asked, bema=replace(asked.bema, enabled=True))
    hf_config = model_config(asked.model)
    config, _ = resolve(asked, args.world_size, hf_config)
    model, averages = _on_meta_device(hf_config), config.bema.averages()
    assert averages
    averages = replace(averages, for_adapter=bool(config.lora.enabled))
    add_adapters(model, config)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return Plan(config, averages, trained, config.backend.local_elements(config.layout, model))


def _on_meta_device(hf_config: Any) -> torch.nn.Module:
    layers = getattr(hf_config.get_text_config(), "num_hidden_layers", 0)
    if layers > MAX_LAYERS:
        raise InputError(f"The model has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    try:
        with torch.device("meta"), libraries.restricted_kernels():
            return transformers.AutoModelForCausalLM.from_config(
                hf_config, trust_remote_code=False, attn_implementation="eager"
            )
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"No model can be built from this config: {reason}") from error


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
