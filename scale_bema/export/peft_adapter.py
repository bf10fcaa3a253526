"""Exporting a model that has a PEFT adapter: as the adapter's files, or merged into its base.

Under ZeRO-3 and FSDP no rank has whole weights. So PEFT names the adapter's tensors from stand-ins
without values, and runs its own `merge` on a copy of one layer at a time.
"""

import copy
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.config_files import settings_in, token_ids
from scale_bema.export.libraries import base_model, generation_config_of, original_class
from scale_bema.export.source_files import local_folder
from scale_bema.export.tensors import Derivations, Tensors, aliases, live_spec, metas
from scale_bema.sharding.assembly import checked_cast
from scale_bema.sharding.names import first_names, named_tensors, plain_name
from scale_bema.sharding.shard import LazyShard, TensorSpec

DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"
_PEFT_PREFIX = "base_model.model."
_MERGEABLE_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "VERA")


def active_adapter(model: Any) -> str:
    """The name of the PEFT adapter that `model` trains."""
    if not getattr(model, "peft_config", None):
        raise InputError("The trained model has no PEFT adapter.")
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise UnsupportedError(f"One PEFT adapter must be active, not {len(names)}: {names}.")
    return names[0]


def file_names(model: Any, trained: Collection[str]) -> dict[str, str]:
    """Map each name in the adapter's file to that tensor's first name in `model`.

    The file has the active adapter and any other tensor that differs from the base model's, which
    PEFT loads too. A tied tensor is there under each of its names.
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
    """Ids of tensors that change without a gradient: running statistics and resized embeddings."""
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
        generation_config_of(base_model(model)).to_json_file(folder / "generation_config.json")


def _saved_config(model: Any, adapter: str) -> Any:
    """The adapter's config for the export. It keeps all ranks of an AdaLoRA adapter.

    Pruned ranks are zero in the live weights, but not in an average. Only an adapter that was
    loaded already pruned has smaller tensors, and keeps its `rank_pattern`.
    """
    config = copy.deepcopy(model.peft_config[adapter])
    if config.peft_type == "ADALORA":
        layers = (layer for layer in model.modules() if adapter in layer._modules.get("lora_E", ()))
        if all(layer.r[adapter] == config.init_r for layer in layers):
            config.rank_pattern = None
    return config


def adds_stop_tokens(model: Any) -> bool:
    """Whether a PEFT model stops generating at tokens at which its published base does not.

    Transformers and PEFT load an adapter with the base's generation config, even if it has its own.
    """
    generation = generation_config_of(base_model(model))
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


class Merge:
    """How the tensors of a PEFT model become those of its base model."""

    def __init__(self, model: Any) -> None:
        _check_mergeable(model)
        self.base = base_model(model)
        self._first_name = {key: keys[0] for keys in aliases(named_tensors(model)) for key in keys}
        self._layers: dict[str, nn.Module] = {}
        """The adapted layers, by the prefix of their keys."""
        self._kept: dict[str, tuple[str, str | None]] = {}
        """For each module that a merge keeps: its new prefix, and the adapted layer it is in."""
        path = next(path for path, module in model.named_modules() if module is self.base)
        self._visit(self.base, plain_name(f"{path}.").lstrip("."), "", None)

        self._sources: dict[str, tuple[str, str | None]] = {}
        """For each name in the base model: its key in `model`, and the layer that changes it."""
        for key in self._first_name:
            prefix, name = _split_key(key)
            if prefix in self._kept:
                new_prefix, layer = self._kept[prefix]
                self._sources[new_prefix + name] = key, layer
        self._inputs = {
            prefix: frozenset(
                first for key, first in self._first_name.items() if key.startswith(prefix)
            )
            for prefix in self._layers
        }

    @property
    def inputs(self) -> set[str]:
        """The tensors that go into a merge, and are not just renamed."""
        return set().union(*self._inputs.values())

    def ties(self) -> list[list[str]]:
        """The base model's names, grouped if their values are bound to be equal after the merge."""
        groups = defaultdict(list)
        for name, (key, layer) in self._sources.items():
            groups[self._first_name[key], layer and self._inputs[layer]].append(name)
        return [*groups.values()]

    def apply(self, tensors: Tensors, dtype_of: Callable[[LazyShard], torch.dtype]) -> Tensors:
        """The base model's tensors. Each merged one is rounded to the dtype from `dtype_of`."""
        result = {name: tensors[self._first_name[key]] for name, (key, _) in self._sources.items()}
        derivations = Derivations()
        for prefix in self._layers:
            outputs = {
                name: TensorSpec(result[name].shard.shape, dtype_of(result[name]))
                for name, (_, layer) in self._sources.items()
                if layer == prefix
            }
            inputs = {key: tensors[key] for key in sorted(self._inputs[prefix])}
            result |= derivations.add(inputs, partial(self._merge, prefix, outputs), outputs)
        return result

    def _visit(self, module: nn.Module, prefix: str, new_prefix: str, layer: str | None) -> None:
        """Walk the modules that `merge_and_unload` would leave."""
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

        module, inner = _unwrapped(module), None
        if isinstance(module, ModulesToSaveWrapper):
            saved = [name for name in module.active_adapters if name in module.modules_to_save]
            inner = f"modules_to_save.{saved[0]}" if saved else "original_module"
        elif isinstance(module, TrainableTokensWrapper):
            inner = "token_adapter"
        elif isinstance(module, BaseTunerLayer):
            _check_layer(module, new_prefix.rstrip("."))
            inner, layer = "base_layer", layer or prefix
            self._layers.setdefault(layer, module)
        if inner:
            self._visit(module.get_submodule(inner), f"{prefix}{inner}.", new_prefix, layer)
            return
        self._kept[prefix] = new_prefix, layer
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", f"{new_prefix}{name}.", layer)

    def _merge(
        self, prefix: str, outputs: Mapping[str, TensorSpec], values: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        from peft.tuners.tuners_utils import BaseTunerLayer

        whole = {
            key: values[first] for key, first in self._first_name.items() if key.startswith(prefix)
        }
        device = next(iter(values.values())).device
        layer = _copy_with(self._layers[prefix], prefix, whole, device)
        try:
            with torch.autocast(device.type, enabled=False):
                # Adapters on several parameters of one module, such as experts, are nested.
                for module in layer.modules():
                    if isinstance(module, BaseTunerLayer):
                        module.merge()
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(f"PEFT cannot merge {prefix.rstrip('.')}: {error}") from error
        merged = {}
        for name, spec in outputs.items():
            tensor = attrgetter(self._sources[name][0].removeprefix(prefix))(layer)
            merged[name] = checked_cast(name, tensor.detach(), spec.dtype)
        return merged


def _check_mergeable(model: Any) -> None:
    if not getattr(model, "peft_config", None):
        raise InputError(
            "merge_adapter=True, but the trained model has no PEFT adapter of its own. If it only "
            "holds a PEFT model, attach to that one."
        )
    if type(model).__name__ == "PeftMixedModel":
        raise UnsupportedError("A PeftMixedModel cannot be merged. Leave merge_adapter out.")
    for config in model.peft_config.values():
        variants = [
            v for v in ("alora_invocation_tokens", "arrow_config") if getattr(config, v, None)
        ]
        if config.peft_type not in _MERGEABLE_TYPES or variants:
            raise UnsupportedError(
                f"A {type(config).__name__} adapter{''.join(f' with {v}' for v in variants)} "
                f"cannot be merged. Leave merge_adapter out."
            )
    if getattr(model, "hf_quantizer", None) is not None:
        raise UnsupportedError(
            "An adapter cannot be merged into a quantised model. Export the adapter, and merge it "
            "into the unquantised model with PEFT."
        )


def _check_layer(layer: Any, name: str) -> None:
    if layer.merged:
        raise UnsupportedError(
            f"{name} already has its live adapter merged in. Call `unmerge_adapter()` first."
        )
    if isinstance(layer.get_base_layer(), nn.MultiheadAttention):
        raise UnsupportedError(f"The adapter on {name}, a MultiheadAttention, cannot be merged.")


def _copy_with(
    module: nn.Module, prefix: str, whole: Mapping[str, torch.Tensor], device: torch.device
) -> nn.Module:
    """Copy `module`, with `whole` as its tensors. `deepcopy` would follow hooks into the engine."""
    module = _unwrapped(module)
    # A shallow copy, whose parameters, buffers and children are then replaced.
    twin: nn.Module = object.__new__(original_class(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (list, dict) else value
    twin._parameters = dict.fromkeys(module._parameters)
    twin._buffers = {n: b if b is None else b.to(device) for n, b in module._buffers.items()}
    for key, tensor in whole.items():
        owner, name = _split_key(key)
        if owner == prefix and name in twin._buffers:
            twin._buffers[name] = tensor
        elif owner == prefix:
            vars(twin).pop(name, None)  # FSDP1 keeps a view of its flat parameter there
            twin._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    twin._modules = {
        name: None if child is None else _copy_with(child, f"{prefix}{name}.", whole, device)
        for name, child in module._modules.items()
    }
    return twin


def _unwrapped(module: nn.Module) -> Any:
    """Strip wrappers that do not show in state dict keys, such as activation checkpointing's."""
    inner = (child for name, child in module.named_children() if not plain_name(name))
    return next(map(_unwrapped, inner), module)


def _split_key(key: str) -> tuple[str, str]:
    """The prefix of a tensor's module, and its name there."""
    path, dot, name = key.rpartition(".")
    return path + dot, name
