"""The trainer's DeepSpeed settings, and the user's DeepSpeed JSON, which can set common ones too.

Reading them imports neither DeepSpeed nor torch. `engine_config.py` makes the engine's config.
"""

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.config_file import read_config, refuse_huge_integers
from scale_bema.train.settings import Settings

# Entries of the JSON that mean the same as one of the trainer's settings.
SYNONYMS = {
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "train_batch_size": "global_batch_size",
    "gradient_clipping": "clip_grad",
    "zero_optimization.stage": "zero_stage",
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
}

# These optimizers' state is element-wise, so a checkpoint of it can be resharded.
_OPTIMIZERS = ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "RMSprop", "SGD")

# Entries that must be whole numbers, with their least and greatest values.
_COUNTS = {
    "zero_optimization.stage": (0, 3),
    "gradient_accumulation_steps": (1, 2**16),
    "tensor_parallel.autotp_size": (0, 2**20),
}
_ADAM_SWITCHES = (
    *("adam_w_mode", "torch_adam", "bias_correction", "amsgrad", "set_grad_none"),
    *("fp32_optimizer_states", "maximize", "foreach", "fused"),
)
_SWITCHES = ("bf16.enabled", "fp16.enabled", *(f"optimizer.params.{n}" for n in _ADAM_SWITCHES))


@dataclass(kw_only=True)
class DeepSpeedSettings(BackendSettings):
    """Settings of `--engine deepspeed`."""

    deepspeed_config: str | None = None
    """A DeepSpeed JSON file. Its "auto" values come from the other settings."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage, if `deepspeed_config` does not give one. By default 3, or 2 on one GPU
    without that file, and on a resume as before."""
    attn_implementation: str | None = None
    """Transformers' attention kernel, such as `sdpa`, `eager` or `flash_attention_2`. By default
    Transformers' own choice: `sdpa` where the model has it."""
    use_kernels: bool = False
    """Let Transformers download compiled kernels from the Hugging Face Hub, and run them."""
    router_aux_loss_coef: float | None = None
    """The weight of a mixture of experts' load-balancing loss. By default the model's own,
    if its config has `output_router_logits`, and else 0."""

    names_the_run = ("deepspeed_config", "router_aux_loss_coef")

    @cached_property
    def json(self) -> dict[str, Any]:
        path = self.deepspeed_config
        return {} if path is None else _read_json(Path(path))

    @property
    def stage(self) -> int:
        given = 3 if self.zero_stage is None else self.zero_stage
        return _stated_settings(self.json).get("zero_stage", given)

    def __str__(self) -> str:
        return f"DeepSpeed ZeRO-{self.stage}"

    def complete(self, settings: Settings, given: Set[str], notes: list[str]) -> Settings:
        if not 0 <= (coef := self.router_aux_loss_coef or 0) <= 1e30:
            raise InputError(f"router_aux_loss_coef must be from 0 to 1e30, not {coef}.")
        if self.attn_implementation is not None and not self.attn_implementation.strip():
            raise InputError("attn_implementation is empty. Name a kernel, such as sdpa.")
        stated, file = _stated_settings(self.json), self.deepspeed_config
        for name, value in stated.items():
            asked = getattr(self if name == "zero_stage" else settings, name)
            if name in given and asked != value:
                raise InputError(
                    f"{name} is {asked}, but {file} makes it {value}. "
                    f'Leave the setting out, or write "auto" in the file.'
                )
        if stated:
            notes.append(f"From {file}: {', '.join(f'{k}={v}' for k, v in stated.items())}.")
        if self.json.get("scheduler"):
            notes.append(f"The learning rate follows the scheduler in {file}.")
        stated.pop("zero_stage", None)
        return replace(settings, **stated)

    def refuse_unused(self, settings: Settings, given: Set[str]) -> None:
        file, optimizer = self.deepspeed_config, optimizer_type(self.json)
        if optimizer == "AdamW" and lookup(self.json, "optimizer.params.adam_w_mode") is False:
            raise InputError(f'adam_w_mode in {file} is false, which needs the type "Adam".')
        for name, reason in _unused_settings(self.json, settings).items():
            if name in given:
                raise InputError(f"{name} is set, but would have no effect: in {file}, {reason}.")

    def with_defaults(self, counters: dict[str, Any] | None, *, one_gpu: bool) -> Self:
        if self.zero_stage is not None or self.deepspeed_config:
            return self
        if counters is not None:  # the first release recorded no stage, and defaulted to 3
            return replace(self, zero_stage=counters.get("zero_stage", 3))
        # One rank has nothing to partition, and ZeRO-3's gathers around each layer only cost time.
        return replace(self, zero_stage=2 if one_gpu else 3)

    def with_model_defaults(
        self, model_config: Any, saved: dict[str, Any] | None, notes: list[str]
    ) -> Self:
        if self.router_aux_loss_coef is not None or not (coef := _router_coef(model_config)):
            return self
        if saved is not None and "router_aux_loss_coef" not in saved:
            notes.append("The run goes on without its router's load-balancing loss, as before.")
            return replace(self, router_aux_loss_coef=0.0)
        notes.append(f"From the model's config: router_aux_loss_coef={coef}.")
        return replace(self, router_aux_loss_coef=coef)

    def may_fetch(self, repo: str) -> bool:
        return self.use_kernels or repo == re.split("[@:]", self.attn_implementation or "")[0]

    def model_ranks(self) -> int:
        return lookup(self.json, "tensor_parallel.autotp_size") or 1

    def layout(self, world_size: int, model_config: Any) -> Layout:
        return Layout(world_size, tensor=self.model_ranks())

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"zero_stage": self.stage}

    def optimization(self) -> dict[str, Any]:
        found = {"optimizer.type": optimizer_type(self.json).lower()}
        found["scheduler.type"] = lookup(self.json, "scheduler.type")
        for section in ("optimizer.params", "scheduler.params"):
            parameters = lookup(self.json, section) or {}
            found |= {f"{section}.{name}": lookup(parameters, name) for name in parameters}
        # The betas are settings. A resume may change the run's length and the optimizer's kernel.
        ignored = ("betas", "torch_adam", "fused", "total_num_steps")
        kept: dict[str, Any] = {
            path: value
            for path, value in found.items()
            if value is not None and path not in SYNONYMS and path.rpartition(".")[2] not in ignored
        }
        if self.router_aux_loss_coef:
            kept["router_aux_loss_coef"] = float(self.router_aux_loss_coef)
        return kept

    def config_file(self) -> str | None:
        return self.deepspeed_config

    def accumulation_steps(self) -> int | None:
        return lookup(self.json, "gradient_accumulation_steps")

    def masters_on_host(self) -> bool:
        return lookup(self.json, "zero_optimization.offload_optimizer.device") == "cpu"

    def local_elements(self, layout: Layout, model: Any) -> int:
        from torch.nn import Linear  # not at the top, or `--help` would wait for torch

        # AutoTP splits the linear layers, except an output layer that is tied to the embedding.
        split = {id(layer.weight) for layer in model.modules() if isinstance(layer, Linear)}
        split.discard(id(model.get_input_embeddings().weight))
        trained = [p for p in model.parameters() if p.requires_grad]
        sizes = [-(-p.numel() // (layout.tensor if id(p) in split else 1)) for p in trained]
        if self.stage == 3:  # pads each parameter, where stages 1 and 2 pad a flat group
            return sum(-(-size // layout.data) for size in sizes)
        return -(-sum(sizes) // (layout.data if self.stage else 1))

    def uses_batch_field(self, field: Any, layout: Layout) -> bool:
        return field.group in ("data", "tensor")  # each rank scores whole micro-batches

    def batch_layout(self, layout: Layout) -> Layout:
        return Layout(layout.data)  # AutoTP gives every tensor rank the whole vocabulary


def _router_coef(model_config: Any) -> float | None:
    """The weight with which Transformers would add the routers' loss to the model's."""
    if not hasattr(model_config, "get_text_config"):
        return None
    if not getattr(config := model_config.get_text_config(), "output_router_logits", False):
        return None
    values = config.to_dict()
    names = ("router_aux_loss_coef", "aux_loss_coef", "ffn_config.moe_loss_weight")  # JetMoE, DBRX
    return next((coef for name in names if (coef := lookup(values, name))), None)


def lookup(config: Any, path: str) -> Any:
    """The entry at a dotted path, or None if it is absent or "auto"."""
    entry = _entry(config, path)
    return None if entry == "auto" else entry


def _entry(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def optimizer_type(config: dict[str, Any]) -> str:
    """The optimizer, spelled as torch and DeepSpeed name its class."""
    name = str(lookup(config, "optimizer.type") or "AdamW")
    return next((known for known in _OPTIMIZERS if known.lower() == name.lower()), name)


def _stated_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The trainer's settings for which the JSON has a value of its own."""
    stated = {name: lookup(config, path) for path, name in SYNONYMS.items()}
    if betas := lookup(config, "optimizer.params.betas"):
        stated["adam_beta1"], stated["adam_beta2"] = betas
    if config and "zero_optimization" not in config:
        stated["zero_stage"] = 0
    switches = {name: config.get(name, {}).get("enabled") for name in ("bf16", "fp16")}
    enabled = [name for name, switch in switches.items() if switch and switch != "auto"]
    if len(enabled) > 1:
        raise InputError("The DeepSpeed config enables both bf16 and fp16.")
    if enabled:
        stated["precision"] = enabled[0]
    elif False in switches.values() and "auto" not in switches.values():
        stated["precision"] = "fp32"
    return {name: value for name, value in stated.items() if value is not None}


def _unused_settings(config: dict[str, Any], settings: Settings) -> dict[str, str]:
    """The trainer's settings that the JSON's optimizer and scheduler would not see, and why."""
    unused = {}
    if settings.precision == "fp32" and lookup(config, "torch_autocast.enabled"):
        unused["precision"] = "torch_autocast computes in half precision"
    if (optimizer := optimizer_type(config)) not in ("Adam", "AdamW"):
        for name, key in (("adam_beta1", "betas"), ("adam_beta2", "betas"), ("adam_eps", "eps")):
            if _entry(config, f"optimizer.params.{key}") is None:
                unused[name] = f'the optimizer {optimizer} has no "{key}": "auto"'
    if not (scheduler := lookup(config, "scheduler.type")):
        return unused
    for name in ("lr_decay_style", "lr_wsd_decay_iters", "min_lr"):
        unused[name] = f"the scheduler {scheduler} sets the learning rate"
    keys = {"lr_warmup_iters": "warmup_num_steps", "warmup_ratio": "warmup_num_steps"}
    if scheduler != "WarmupCosineLR":  # which scales the optimizer's own rate
        keys["lr"] = "warmup_max_lr"
    for name, key in keys.items():
        if _entry(config, f"scheduler.params.{key}") not in ("auto", getattr(settings, name) or 0):
            unused[name] = f'the scheduler {scheduler} has no "{key}": "auto"'
    return unused


def _read_json(path: Path) -> dict[str, Any]:
    """The user's config, normalised. Raises if it is invalid, or the trainer cannot run it."""
    if not isinstance(config := read_config(path, "JSON"), dict):
        raise InputError(f"{path} must hold a JSON object.")
    _merge_alias(config, "bfloat16", "bf16", path)  # DeepSpeed's older spelling
    for key, entry in config.items():
        refuse_huge_integers(entry, f"In {path}: {key!r:.80}")
    _check_sections(config, path)
    config = _without_nulls(config)
    params = lookup(config, "optimizer.params") or {}
    _merge_alias(params, "adamw_mode", "adam_w_mode", path)  # DeepSpeedCPUAdam's spelling
    _check_supported(config, path)
    _check_counts(config, path)
    _normalize_switches(config, path)
    if (betas := lookup(params, "betas")) is not None:
        is_pair = isinstance(betas, list) and len(betas) == 2
        if not is_pair or not all(isinstance(beta, int | float) for beta in betas):
            raise InputError(f'betas in {path} must be two numbers or "auto", not {betas!r:.80}.')
        betas[:] = map(float, betas)  # Hjson makes 0.0 an int, which torch's Adam refuses.
    return config


def _merge_alias(section: dict[str, Any], other: str, usual: str, path: Path) -> None:
    if other not in section:
        return
    value = section.pop(other)
    if section.setdefault(usual, value) != value:
        raise InputError(f"{other} and {usual} in {path} mean the same, and differ.")


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    """An entry that is null counts as left out."""
    entries = ((key, value) for key, value in section.items() if value is not None)
    return {key: _without_nulls(v) if isinstance(v, dict) else v for key, v in entries}


def _check_sections(config: dict[str, Any], path: Path) -> None:
    for section in ("bf16", "fp16", "optimizer", "scheduler", "zero_optimization"):
        if not isinstance(config.get(section, {}), dict):
            raise InputError(f'"{section}" in {path} must be an object.')
    for section in ("optimizer", "scheduler"):
        if not isinstance(_entry(config, f"{section}.params"), dict | None):
            raise InputError(f'"{section}.params" in {path} must be an object.')
        # DeepSpeed would silently ignore any other key.
        if strays := config.get(section, {}).keys() - {"type", "params", "legacy_fusion"}:
            raise InputError(f'{min(strays)!r:.80} in {path} belongs in "{section}.params".')
    if config.get("scheduler") and not lookup(config, "scheduler.type"):
        raise InputError(f'The scheduler in {path} needs a "type".')


def _check_supported(config: dict[str, Any], path: Path) -> None:
    for entry in (*SYNONYMS, "gradient_accumulation_steps", "tensor_parallel.autotp_size"):
        if not isinstance(value := lookup(config, entry), int | float | None):
            raise InputError(f'{entry} in {path} must be a number or "auto", not {value!r:.80}.')
    for kind in ("offload_optimizer", "offload_param"):
        if lookup(config, f"zero_optimization.{kind}.device") == "nvme":
            raise UnsupportedError(f'NVMe offload ({kind} in {path}) is not supported. Use "cpu".')
    if lookup(config, "optimizer.params.max_grad_norm") is not None:
        raise InputError(f'DeepSpeed refuses max_grad_norm in {path}. Use "gradient_clipping".')
    if (optimizer := optimizer_type(config)) not in _OPTIMIZERS:
        raise UnsupportedError(
            f"The trainer cannot checkpoint the optimizer {optimizer} in {path}. It takes "
            f"{', '.join(_OPTIMIZERS)}; the hook works with others in a loop of your own."
        )
    if (lookup(config, "sequence_parallel_size") or 1) != 1:
        raise UnsupportedError(f"The trainer does not run sequence_parallel_size in {path}.")
    if lookup(config, "tensor_parallel.vocab_parallel_lm_head"):
        raise UnsupportedError(f"The trainer does not run vocab_parallel_lm_head in {path}.")


def _check_counts(config: dict[str, Any], path: Path) -> None:
    for entry, (least, most) in _COUNTS.items():
        value = lookup(config, entry)
        if value is not None and not (isinstance(value, int) and least <= value <= most):
            raise InputError(
                f"{entry} in {path} must be a whole number from {least} up to {most:,}."
            )


def _normalize_switches(config: dict[str, Any], path: Path) -> None:
    """Hjson reads an unknown word such as Python's `False` as text, which would count as on."""
    for entry in _SWITCHES:
        if (switch := lookup(config, entry)) is not None:
            if (word := str(switch).lower()) not in ("true", "false", "1", "0"):
                raise InputError(f"{entry} in {path} must be true or false, not {switch!r:.80}.")
            section, _, key = entry.rpartition(".")
            lookup(config, section)[key] = word in ("true", "1")
