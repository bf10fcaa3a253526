"""The tensors of a sharded checkpoint as a Hugging Face folder has them, given its config.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from scale_bema.errors import InputError
from scale_bema.export.conversion import rearranged, to_disk_layout
from scale_bema.export.libraries import meta_model
from scale_bema.export.source_files import HUB_PATTERNS
from scale_bema.export.tensors import Tensors, live_spec, placeholders
from scale_bema.posthoc.formats import megatron
from scale_bema.posthoc.formats.contents import Contents

CONFIG = "config.json"


class HuggingFaceLayout:
    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self.config = _with_class(json.loads(file.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{file} cannot be read as a model's config: {error}.") from None
        self.skeleton = meta_model(self.config)
        self.left_out: list[str] = []
        """The tensors that the last conversion found outside the model."""

    @classmethod
    def find(cls, name: str) -> "HuggingFaceLayout":
        """From a config file, its folder, or a model on the Hub."""
        if Path(name).exists():
            return cls(Path(name) if Path(name).is_file() else Path(name) / CONFIG)
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(name, allow_patterns=["*config.json", *HUB_PATTERNS])
        except Exception as error:  # the client's, or those of whichever HTTP library it uses
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{name} does not exist here, nor on the Hub: {cause}") from None
        return cls(Path(folder) / CONFIG)

    def convert(self, contents: Contents) -> Tensors:
        """Raises if the config describes another model."""
        if isinstance(contents, megatron.MegatronContents):
            if self.skeleton is None:
                raise InputError("Transformers does not know its model's class.")
            return megatron.in_hf_names(contents, self.skeleton.config)
        # The names of a class that Transformers lacks cannot be checked.
        if self.skeleton is None or contents.as_exported:
            return contents.tensors
        parameters = self.skeleton.named_parameters()
        in_memory = placeholders({key: live_spec(parameter) for key, parameter in parameters})
        try:
            return rearranged(self.skeleton, self._model_in(contents.tensors, in_memory))
        except InputError as error:
            # Transformers 4 had in memory the names that 5 has only on disk.
            with suppress(InputError):
                return self._model_in(contents.tensors, to_disk_layout(self.skeleton, in_memory))
            raise error from None

    def _model_in(self, tensors: Tensors, wanted: Tensors) -> Tensors:
        prefix = _prefix(tensors, next(iter(wanted)))
        model = {
            key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)
        }
        for key, (shard, *_) in wanted.items():
            if key not in model:
                raise InputError(f"The checkpoint has no {key}.")
            if (shape := model[key].shard.shape) != shard.shape:
                raise InputError(f"The checkpoint's {key} has shape {shape}, not {shard.shape}.")
        for name, source in self.skeleton.all_tied_weights_keys.items():
            if {name, source} <= model.keys() and _start_alike(model, name, source):
                del model[name]
        self.left_out = [key for key in tensors if not key.startswith(prefix)]
        return model


def _with_class(config: Any) -> dict[str, Any]:
    """A config that was saved without its model names no class, and FSDP2 changes the name."""
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError("it has no model_type")
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    classes = config.get("architectures") or [
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    ]
    return config | {"architectures": [str(name).removeprefix("FSDP") for name in classes if name]}


def _prefix(tensors: Tensors, name: str) -> str:
    """The attribute under which a wrapper, such as a LightningModule, holds the model."""
    prefixes = [key.removesuffix(name) for key in tensors if f".{key}".endswith(f".{name}")]
    if len(prefixes) > 1 and "" not in prefixes:
        raise InputError(
            f"The checkpoint has such a model under each of {', '.join(map(repr, prefixes))}: "
            f"choose one with --model_key."
        )
    return min(prefixes, default="")


def _start_alike(tensors: Tensors, *names: str) -> bool:
    """A tie that the config declares may have been lost in training, as `to_empty` loses it."""
    one, other = (tensors[name] for name in names)
    shape = one.shard.shape
    row = tuple(slice(0, n) for n in (*(min(n, 1) for n in shape[:1]), *shape[1:]))
    return shape == other.shard.shape and torch.equal(one.read(row), other.read(row))
