"""What averaging would cost the fullest rank of a job, and one rank that kept a full copy."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from scale_bema.averaging.average_set import AverageSet
from scale_bema.errors import InputError
from scale_bema.export import hub_kernels
from scale_bema.train.config import ResolvedConfig, RunConfig
from scale_bema.train.lora import add_adapters
from scale_bema.train.model import model_config
from scale_bema.train.plan.checkpoints import CheckpointCost, ShardedModel, checkpoint_cost
from scale_bema.train.plan.costs import Cost, Machine, cost_of, measured_bandwidth
from scale_bema.train.resolve import resolve

MAX_LAYERS = 1000
STORAGE_BANDWIDTH = 10.0


@dataclass(frozen=True)
class Plan:
    config: ResolvedConfig
    averages: AverageSet
    parameters: int
    local_elements: int
    """The master weights of the fullest rank."""
    basis: str
    """Where the bandwidths come from."""
    sharded: Cost
    full_copy: Cost
    checkpoint: CheckpointCost


def project(
    asked: RunConfig,
    world_size: int,
    memory: float | None,
    link: float,
    storage: float = STORAGE_BANDWIDTH,
) -> Plan:
    """The last three are bandwidths in GB/s. Without `memory`, it is measured here."""
    if asked.epochs:
        raise InputError("A plan reads no data, so it cannot count epochs. Give --steps.")
    hf_config = model_config(asked.model)
    asked = replace(asked, bema=replace(asked.bema, enabled=True))
    config, _ = resolve(asked, world_size, hf_config)
    model, averages = _on_meta_device(hf_config), config.bema.averages()
    assert averages
    averages = replace(averages, for_adapter=bool(config.lora.enabled))
    add_adapters(model, config)
    whole = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    local = config.backend.local_elements(config.layout, model)
    machine, basis = _machine(memory, None if config.backend.masters_on_host() else 1e9 * link)
    sharded, full_copy = (
        cost_of(averages, config.bema.offload, n, config.steps, machine) for n in (local, whole)
    )
    if machine.link:
        basis += f", {link:g} GB/s to the host"
    basis += f", and {storage:g} GB/s of storage"
    tensors = sum(parameter.requires_grad for parameter in model.parameters())
    width = 4 if config.precision == "fp32" else 2
    saved = ShardedModel(whole, tensors, world_size, local, width)
    checkpoint = checkpoint_cost(saved, len(averages.state_names), machine, 1e9 * storage)
    return Plan(config, averages, whole, local, basis, sharded, full_copy, checkpoint)


def _on_meta_device(hf_config: Any) -> torch.nn.Module:
    layers = getattr(hf_config.get_text_config(), "num_hidden_layers", 0)
    if layers > MAX_LAYERS:
        raise InputError(f"The model has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    try:
        with torch.device("meta"), hub_kernels.restricted():
            return transformers.AutoModelForCausalLM.from_config(
                hf_config, trust_remote_code=False, attn_implementation="eager"
            )
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"No model can be built from this config: {reason}") from error


def _machine(memory: float | None, link: float | None) -> tuple[Machine, str]:
    if memory is not None:
        return Machine(1e9 * memory, link), f"a memory bandwidth of {memory:g} GB/s"
    if torch.cuda.is_available() and link:
        machine, where = Machine(measured_bandwidth("cuda"), link), torch.cuda.get_device_name()
    else:
        machine = Machine(measured_bandwidth("cpu"), None)
        where = f"CPU with {torch.get_num_threads()} thread(s)"
    return machine, f"{machine.memory / 1e9:,.1f} GB/s, measured on this machine's {where}"
