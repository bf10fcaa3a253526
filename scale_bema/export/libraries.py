"""Which library a model comes from, and what that library would build when it loads an export.

A library is recognised by the names of a model's classes, so that none has to be imported.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from scale_bema.errors import UnsupportedError
from scale_bema.sharding.names import named_tensors, plain_name
from scale_bema.text import first_few

# What PEFT's wrappers add to the names of the base model's tensors.
_PEFT_LEVELS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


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


def generation_config_of(model: Any) -> Any:
    """The generation config to ship, or None.

    During training, ms-swift replaces the model's own with one for its evaluations: greedy, and
    at most 64 new tokens. A server would take those as the model's defaults.
    """
    original = getattr(model, "origin_generation_config", None)
    return original or getattr(model, "generation_config", None)


def check_loadable(model: Any, trained: Collection[str]) -> None:
    """Raise if the model's class, built from its config, lacks a tensor that has been trained."""
    base = base_model(model)
    if (fresh := _rebuilt(base)) is None:
        return
    adapters, trained = set(getattr(model, "peft_config", ())), set(map(plain_name, trained))
    changed = {
        id(t) for key, t in named_tensors(model).items() if t.requires_grad or key in trained
    }
    names = [
        _PEFT_LEVELS.sub("", key)
        for key, tensor in named_tensors(base).items()
        if id(tensor) in changed and adapters.isdisjoint(key.split("."))
    ]
    check_known(names, fresh.state_dict().keys(), type(fresh).__name__)


def check_known(trained: Collection[str], known: Collection[str], class_name: str) -> None:
    if unknown := [name for name in trained if name not in known]:
        raise UnsupportedError(
            f"An export would load as another model: {class_name} does not know, and so would "
            f"drop, {len(unknown)} trained tensor(s): {first_few(unknown, 2)}. Use PEFT's adapters "
            f"or a subclass that builds these layers, or save the model your own way inside "
            f"`with bema.swapped()`."
        )


def _rebuilt(model: Any) -> Any:
    """The model as its library builds it before a load, without weights. None if that fails."""
    model_class: Any = original_class(model)
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            if is_diffusers_model(model):
                return model_class.from_config(model.config)
            if is_transformers_model(model):
                with restricted_kernels():
                    return model_class(copy.deepcopy(model.config))
    except Exception:  # a constructor that takes more than a config, or that needs values
        return None


def meta_model(config: Mapping[str, Any]) -> Any:
    """Like `build_meta_model`, but None if the model cannot be built for any reason."""
    try:
        return build_meta_model(config)
    except Exception:  # a missing extra, a config from another release, …
        return None


def build_meta_model(config: Mapping[str, Any]) -> Any:
    """The model of a config.json without weights, or None if Transformers lacks its class.

    No remote code (`trust_remote_code`) is run.
    """
    if not config.get("architectures"):
        return None
    import transformers

    model_class = getattr(transformers, config["architectures"][0].removeprefix("FSDP"), None)
    if model_class is None:
        return None
    with torch.device("meta"), restricted_kernels():
        return model_class(model_class.config_class.from_dict(copy.deepcopy(dict(config))))


@contextmanager
def restricted_kernels(allowed: Callable[[str], bool] = lambda repo: False) -> Iterator[None]:
    """Keep Transformers from downloading compiled kernels from the Hub, except `allowed` ones.

    `use_kernels=False` and `USE_HUB_KERNELS` stop only the replacement of layers. A kernel is also
    fetched for a FlashAttention that is not installed, for a config.json that names one, and by
    some models as they are built.
    """
    from transformers.integrations import hub_kernels

    names = vars(hub_kernels)
    if (fetch := names.get("get_kernel_hub")) is None:  # the `kernels` package is not installed
        yield
        return

    def fetch_if_allowed(repo: str, *args: Any, **kwargs: Any) -> Any:
        if not allowed(repo):  # on this error, models use their fallback if they have one
            raise FileNotFoundError(f"scale_bema does not download the kernel {repo} unasked")
        return fetch(repo, *args, **kwargs)

    names["get_kernel_hub"] = fetch_if_allowed
    try:
        yield
    finally:
        names["get_kernel_hub"] = fetch
