"""Reading a user's DeepSpeed JSON, and what it says about the trainer's settings."""

from pathlib import Path
from typing import Any

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.train.config_file import read_config, refuse_huge_integers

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

_LARGEST = {
    "zero_optimization.stage": 3,
    "gradient_accumulation_steps": 2**16,
    "tensor_parallel.autotp_size": 2**20,
}


def lookup(config: Any, path: str) -> Any:
    """The entry at a dotted path, or None if it is absent or "auto"."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return None if config == "auto" else config


def read(path: Path) -> dict[str, Any]:
    """The config, checked for what the trainer cannot run."""
    if not isinstance(config := read_config(path, "JSON"), dict):
        raise InputError(f"{path} must hold a JSON object.")
    if "bfloat16" in config:  # DeepSpeed's older spelling
        config["bf16"] = config.pop("bfloat16")
    for key, entry in config.items():
        refuse_huge_integers(entry, f"In {path}: {key!r:.80}")
    _check_supported(config, path)
    _check_counts(config, path)
    _read_switches(config, path)
    if (betas := lookup(config, "optimizer.params.betas")) is not None:
        if not isinstance(betas, list) or not all(isinstance(b, int | float) for b in betas):
            raise InputError(f'betas in {path} must be numbers or "auto", not {betas!r:.80}.')
        betas[:] = map(float, betas)  # Hjson makes 0.0 an int, which torch's Adam refuses.
    return config


def stated_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The trainer's settings for which the JSON has a value of its own."""
    stated = {name: lookup(config, path) for path, name in SYNONYMS.items()}
    if isinstance(betas := lookup(config, "optimizer.params.betas"), list) and len(betas) == 2:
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


def optimization(config: dict[str, Any]) -> dict[str, Any]:
    """The JSON's optimizer and scheduler entries that no setting of the trainer covers."""
    found = {"optimizer.type": str(lookup(config, "optimizer.type") or "AdamW").lower()}
    found["scheduler.type"] = lookup(config, "scheduler.type")
    for section in ("optimizer.params", "scheduler.params"):
        parameters = lookup(config, section)
        for name in parameters if isinstance(parameters, dict) else ():
            found[f"{section}.{name}"] = lookup(parameters, name)
    # The betas are settings. A resume may change the run's length and the optimizer's kernel.
    ignored = ("betas", "torch_adam", "fused", "total_num_steps")
    return {
        path: value
        for path, value in found.items()
        if value is not None and path not in SYNONYMS and path.rpartition(".")[2] not in ignored
    }


def _check_counts(config: dict[str, Any], path: Path) -> None:
    for entry, largest in _LARGEST.items():
        value = lookup(config, entry) or 0
        if not isinstance(value, int) or not 0 <= value <= largest:
            raise InputError(f"{entry} in {path} must be a whole number up to {largest:,}.")


def _read_switches(config: dict[str, Any], path: Path) -> None:
    """Hjson reads an unknown word such as Python's `False` as text, which would count as on."""
    for precision in ("bf16", "fp16"):
        if isinstance(switch := lookup(config, f"{precision}.enabled"), str):
            if switch.lower() not in ("true", "false"):
                raise InputError(
                    f'{precision}.enabled in {path} must be true, false or "auto", '
                    f"not {switch!r:.80}."
                )
            config[precision]["enabled"] = switch.lower() == "true"


def _check_supported(config: dict[str, Any], path: Path) -> None:
    for section in ("bf16", "fp16", "optimizer", "scheduler", "zero_optimization"):
        if not isinstance(config.get(section, {}), dict):
            raise InputError(f'"{section}" in {path} must be an object.')
    for entry in (*SYNONYMS, "gradient_accumulation_steps", "tensor_parallel.autotp_size"):
        if not isinstance(value := lookup(config, entry), int | float | None):
            raise InputError(f'{entry} in {path} must be a number or "auto", not {value!r:.80}.')
    for kind in ("offload_optimizer", "offload_param"):
        if lookup(config, f"zero_optimization.{kind}.device") == "nvme":
            raise UnsupportedError(f'NVMe offload ({kind} in {path}) is not supported. Use "cpu".')
    optimizer = lookup(config, "optimizer.type")
    if optimizer is not None and str(optimizer).lower() not in map(str.lower, _OPTIMIZERS):
        raise UnsupportedError(
            f"The trainer cannot checkpoint the optimizer {optimizer} in {path}. It takes "
            f"{', '.join(_OPTIMIZERS)}; the hook works with others in a loop of your own."
        )
    if (lookup(config, "sequence_parallel_size") or 1) != 1:
        raise UnsupportedError(f"The trainer does not run sequence_parallel_size in {path}.")
    if lookup(config, "tensor_parallel.vocab_parallel_lm_head"):
        raise UnsupportedError(f"The trainer does not run vocab_parallel_lm_head in {path}.")
