"""The bytes that a job's averages, checkpoints and exports take, from the model's config alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.blend import THETA0
from scale_bema.errors import InputError
from scale_bema.export import libraries
from scale_bema.train.config import ResolvedConfig, RunConfig
from scale_bema.train.lora import add_adapters
from scale_bema.train.model import model_config
from scale_bema.train.resolve import resolve

MAX_LAYERS = 1000
FP32 = 4
TRAINING_GROUPS = 3
"""The masters and Adam's two moments."""


@dataclass(frozen=True)
class Plan:
    config: ResolvedConfig
    averages: AverageSet
    parameters: int
    """The trained ones."""
    local_elements: int
    """The master weights of the fullest rank."""

    def state_bytes(self, elements: int) -> tuple[int, int]:
        """The averages of so many masters: on the device, and on the host."""
        names, offload = self.averages.state_names, self.config.bema.offload
        if offload == "all" or self.config.backend.masters_on_host():
            on_host = len(names)
        else:
            on_host = int(offload == "theta0" and THETA0 in names)
        return FP32 * elements * (len(names) - on_host), FP32 * elements * on_host

    def checkpoint_bytes(self, elements: int) -> int:
        return FP32 * elements * (TRAINING_GROUPS + len(self.averages.state_names))

    def export_bytes(self) -> int:
        return self.parameters * (FP32 if self.config.precision == "fp32" else 2)


def project(asked: RunConfig, world_size: int) -> Plan:
    hf_config = model_config(asked.model)
    asked = replace(asked, bema=replace(asked.bema, enabled=True))
    config, _ = resolve(asked, world_size, hf_config)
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
        with torch.device("meta"), libraries.restricted():
            return transformers.AutoModelForCausalLM.from_config(
                hf_config, trust_remote_code=False, attn_implementation="eager"
            )
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"No model can be built from this config: {reason}") from error
