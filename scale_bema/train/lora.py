"""LoRA in the trainer: adding PEFT's adapters, and checking them and their base at a resume."""

import warnings
from pathlib import Path
from typing import Any

import torch

from scale_bema.checkpoint import trainer_state
from scale_bema.checkpoint.trainer_state import LoRARecord, TrainerCheckpoint
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.sharding.adapter import Adapter
from scale_bema.train.settings import ALL_LINEAR, ResolvedSettings


def add_adapters(model: Any, settings: ResolvedSettings) -> None:
    """With `--lora`, freeze `model` and adapt its layers in place, so that it keeps its class."""
    if (adapters := settings.lora.adapters()) is None:
        return
    from peft import LoraConfig

    targets = adapters["target_modules"]
    if targets == [ALL_LINEAR]:
        targets = ALL_LINEAR
    else:
        _check_targets(model, targets)
    alpha = adapters["alpha"]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=adapters["r"],
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        target_modules=targets,
    )
    # Loading leaves the RNG in a state that depends on the layout. The adapters' init must not.
    torch.manual_seed(settings.seed)
    linear = _linear_layers(model)  # before PEFT has replaced any
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it for GPT-2 by itself
            model.add_adapter(config)
    except ValueError as error:
        raise InputError(
            f"PEFT refuses lora.target_modules={','.join(adapters['target_modules']):.80}: "
            f"{error!s:.300} Give the layers to adapt. The model's linear ones are {linear}."
        ) from error
    if config.target_parameters:  # PEFT adapts routers and experts as bare parameters
        # Where their input needs no gradient, ZeRO-3 frees them before their backward pass is done.
        model.enable_input_require_grads()
    name = settings.model
    config.base_model_name_or_path = (
        str(Path(name).absolute()) if name and Path(name).is_dir() else name
    )


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT would ignore a mistyped name, as long as another one matches."""
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight")}
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    for target in targets:
        found = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
        if not found:
            raise InputError(
                f"lora.target_modules has {target!r:.80}, which names no layer of the model. Its "
                f"linear layers are {_linear_layers(model)}."
            )
        if any(layer in tables for layer in found):
            raise UnsupportedError(
                f"lora.target_modules has {target}: the embedding and the output layer stay frozen."
            )


def _linear_layers(model: Any) -> str:
    head = model.get_output_embeddings()
    names = (
        name.rpartition(".")[2]
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and layer is not head
    )
    return ", ".join(dict.fromkeys(names))


def lora_record(settings: ResolvedSettings, adapter: Adapter) -> LoRARecord | None:
    """What a checkpoint keeps in place of the frozen weights. A collective."""
    if (adapters := settings.lora.adapters()) is None:
        return None
    return LoRARecord(
        settings=adapters,
        base_checksum=trainer_state.base_checksum(adapter.unaveraged()),
        eos_token_id=adapter.exported_model.generation_config.eos_token_id,
    )


def check_same_adapters(saved: TrainerCheckpoint, settings: ResolvedSettings) -> None:
    """Raise if the adapters' settings have changed, which not even `--resume_from` allows."""
    before, now = saved.run.lora and saved.run.lora["settings"], settings.lora.adapters()
    if before == now:
        return
    if before and now:
        changes = (
            f"lora.{k} was {v} and is now {now[k]}" for k, v in before.items() if v != now[k]
        )
        change = "; ".join(changes)
    else:
        change = "it had --lora" if before else "it had no --lora"
    raise InputError(
        f"{saved.path} belongs to a run with other settings: {change}. Use those settings to go on "
        f"with it, or start a new run with its exported model as --model."
    )


def check_same_base(
    saved: TrainerCheckpoint, settings: ResolvedSettings, now: LoRARecord | None
) -> None:
    """Raise if the frozen weights are not those that the checkpoint's adapters were trained on."""
    if not (now and saved.run.lora):
        return
    # fp16 rounds the weights in its own way, so a change to or from it changes the checksum.
    precisions = {settings.precision, saved.run.settings["precision"]}
    if "fp16" in precisions and len(precisions) > 1:
        return
    if now["base_checksum"] != saved.run.lora["base_checksum"]:
        raise InputError(
            f"The weights of {settings.model or 'the tiny model'} are not those on which the "
            f"adapters in {saved.path} were trained. A LoRA checkpoint holds no copy of them."
        )
