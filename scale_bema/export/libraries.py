"""Which library a model comes from, told without importing any of them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from scale_bema.export import hub_kernels


def is_transformers_model(model: Any) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_diffusers_model(model: Any) -> bool:
    return {"ModelMixin", "ConfigMixin"} <= {cls.__name__ for cls in type(model).__mro__}


def base_model(model: Any) -> Any:
    """The model inside a `PeftModel`, or else `model`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def original_class(model: Any) -> type:
    """FSDP2 gives a module a new class, such as FSDPLlamaForCausalLM, that no loader knows."""
    classes = type(model).__mro__
    return next(cls for cls in classes if not cls.__module__.startswith("torch.distributed"))


def meta_model(config: Mapping[str, Any]) -> Any:
    """The model of a config.json without weights, or None if Transformers lacks its class.

    No code of the model's own is run.
    """
    if not config.get("architectures"):
        return None
    import transformers

    try:
        model_class = getattr(transformers, config["architectures"][0].removeprefix("FSDP"))
        with torch.device("meta"), hub_kernels.restricted():
            return model_class(model_class.config_class.from_dict(copy.deepcopy(dict(config))))
    except Exception:  # custom code, a missing extra, a config from another release, …
        return None
