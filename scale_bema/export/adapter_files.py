"""What PEFT would save of a model with an adapter: which tensors, their names, and the config."""

import copy
import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.json_files import settings_in, token_ids
from scale_bema.export.libraries import base_model, original_class, own_generation_config
from scale_bema.export.source_files import local_folder
from scale_bema.export.tensors import live_spec, metas
from scale_bema.sharding.names import first_names, named_tensors

DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"
_PEFT_PREFIX = "base_model.model."


def active_adapter(model: Any) -> str:
    """The name of the PEFT adapter that `model` trains."""
    if not getattr(model, "peft_config", None):
        raise InputError("The trained model has no PEFT adapter.")
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise UnsupportedError(f"One PEFT adapter must be active, not {len(names)}: {names}.")
    return names[0]


def file_names(model: Any, trained: Collection[str]) -> dict[str, str]:
    """Each name in the adapter's file, with its tensor's first name in `model`.

    The file has the active adapter, and whatever else differs from the base model: PEFT loads every
    key that the model has. A tied tensor is there under each of its names.
    """
    from peft import PeftModel

    adapter, tensors = active_adapter(model), named_tensors(model)
    names = _saved_by_peft(model, adapter, tensors)
    first = {id(tensor): key for key, tensor in first_names(tensors).items()}
    included = {id(tensors[key]) for key in names}
    changed = _changed_base_tensors(model, adapter)
    for key in first.values():
        tensor = tensors[key]
        other_adapter = not model.peft_config.keys().isdisjoint(key.split("."))
        differs = key in trained or tensor.requires_grad or id(tensor) in changed
        if differs and id(tensor) not in included and not other_adapter:
            names[key] = key
    prefix = "" if isinstance(model, PeftModel) else _PEFT_PREFIX
    return {prefix + name: first[id(tensors[key])] for key, name in names.items()}


def write_config(model: Any, folder: Path) -> None:
    config = _saved_config(model, active_adapter(model))
    config.inference_mode = True
    mapping = None
    if config.task_type is None:  # then AutoPeftModel needs to be told the class
        cls = original_class(base_model(model))
        mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(folder, auto_mapping_dict=mapping)
    if hasattr(model, "create_or_update_model_card") and not (folder / "README.md").exists():
        model.create_or_update_model_card(folder)
    if adds_stop_tokens(model):
        own_generation_config(base_model(model)).to_json_file(folder / "generation_config.json")


def adds_stop_tokens(model: Any) -> bool:
    """Whether a PEFT model stops generating at tokens at which its published base does not.

    Transformers and PEFT load an adapter with the base's generation config, even if it has its own.
    """
    generation = own_generation_config(base_model(model))
    if generation is None or not getattr(model, "peft_config", None):
        return False
    folder = local_folder(model.peft_config[active_adapter(model)].base_model_name_or_path)
    if folder is None:
        return False
    base = settings_in(folder / "generation_config.json") or settings_in(folder / "config.json")
    return not {*token_ids(generation.eos_token_id)} <= {*token_ids(base.get("eos_token_id"))}


def copy_for_diffusers(folder: Path) -> None:
    """Write the adapter in `folder` again as `save_lora_adapter` would, with its config inside."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "adapter_model.safetensors")
    config = settings_in(folder / "adapter_config.json") | {"inference_mode": False}
    save_file(
        {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in tensors.items()},
        folder / DIFFUSERS_LORA,
        {"format": "pt", "lora_adapter_metadata": json.dumps(config)},
    )
    # safetensors lets only the owner read its file.
    shutil.copymode(folder / "adapter_config.json", folder / DIFFUSERS_LORA)


def _saved_config(model: Any, adapter: str) -> Any:
    """AdaLoRA's pruned ranks are zero in the live weights but not in an average, so all are kept.

    An adapter that was loaded already pruned has smaller tensors, and needs its pattern.
    """
    config = copy.deepcopy(model.peft_config[adapter])
    if config.peft_type == "ADALORA":
        layers = (layer for layer in model.modules() if adapter in layer._modules.get("lora_E", ()))
        if all(layer.r[adapter] == config.init_r for layer in layers):
            config.rank_pattern = None
    return config


def _saved_by_peft(model: Any, adapter: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The tensors that PEFT would save for `adapter`, with their names in its file."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    unsupported = UnsupportedError(
        f"A {type(config).__name__} adapter cannot be exported, because PEFT computes its file "
        f"from the weights. Call `model.save_pretrained` inside `with bema.swapped()` instead."
    )
    if config.is_prompt_learning:
        raise unsupported
    given = metas({key: live_spec(tensor) for key, tensor in tensors.items()})
    keys = {id(meta): key for key, meta in given.items()}
    model.peft_config[adapter] = _saved_config(model, adapter)
    try:
        kept = get_peft_model_state_dict(model, dict(given), adapter, save_embedding_layers=False)
    except (RuntimeError, IndexError) as error:
        raise unsupported from error
    finally:
        model.peft_config[adapter] = config
    if not all(id(meta) in keys for meta in kept.values()):
        raise unsupported
    return {keys[id(meta)]: name for name, meta in kept.items()}


def _changed_base_tensors(model: Any, adapter: str) -> set[int]:
    """The ids of what changes without a gradient: running statistics and resized embeddings."""
    norms = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    tensors: list[torch.Tensor] = [buffer for norm in norms for buffer in norm.buffers()]
    if _vocabulary_was_resized(model, model.peft_config[adapter].base_model_name_or_path):
        embeddings = model.get_input_embeddings(), model.get_output_embeddings()
        tensors += nn.ModuleList(filter(None, embeddings)).parameters()
    return set(map(id, tensors))


def _vocabulary_was_resized(model: Any, base: str | None) -> bool:
    config = getattr(model, "config", None)
    if not base or config is None or not hasattr(config, "get_text_config"):
        return False
    if (folder := local_folder(base)) is None or not (folder / "config.json").is_file():
        return False
    original = type(config).from_pretrained(folder)
    sizes = {getattr(each.get_text_config(), "vocab_size", None) for each in (original, config)}
    return len(sizes) > 1
