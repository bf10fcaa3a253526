"""Every setting as a flag: its dotted name and type, `--help`, and suggestions for wrong names.

All of it follows from the dataclasses, so a new field needs no entry here.
"""

import argparse
import json
import re
from dataclasses import MISSING, Field, fields, is_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from docstring_parser import parse_from_object

from scale_bema.errors import InputError
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.settings import Settings

BACKENDS = {"deepspeed": DeepSpeedSettings, "megatron": MegatronSettings}
"""The settings of each `--engine`."""
SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Settings) if is_dataclass(f.type)}
"""The nested settings, such as `bema` and `data`."""
_PREFIXES: dict[Any, str] = {
    Settings: "",
    **{kind: f"{name}." for name, kind in SECTIONS.items()},
    **dict.fromkeys(BACKENDS.values(), ""),
}
TYPES: dict[str, Any] = {
    prefix + field.name: get_type_hints(kind)[field.name]
    for kind, prefix in _PREFIXES.items()
    for field in fields(kind)
    if not is_dataclass(field.type)
}
"""The type of every setting, under its dotted name."""
OTHER_FLAGS = ("config", "local_rank", "local-rank")
"""The flags that are not settings. Launchers add the last two."""

# In `--help`, each of these headings starts at its field of `Settings`.
_HEADINGS = {
    "engine": "Model",
    "steps": "Steps and batches",
    "lr": "Optimizer and schedule",
    "output_dir": "The run and its checkpoints",
}
_METAVARS = {int: "N", float: "X", str: "TEXT", bool: "true|false", dict: "{...}", list: "[...]"}

# Arguments of Transformers and TRL, old and new, with what to do in their place.
_FOREIGN_NAMES = {
    "model_name_or_path model_name model_id base_model": "Did you mean model?",
    "bf16": "Did you mean precision? Give it the value bf16.",
    "fp16": "Did you mean precision? Give it the value fp16.",
    "dtype torch_dtype mixed_precision": "Did you mean precision? It takes fp32, bf16 or fp16.",
    "max_steps": "Did you mean steps?",
    "num_train_epochs num_epochs": "Did you mean epochs?",
    "per_device_train_batch_size per_gpu_train_batch_size": "Did you mean micro_batch_size?",
    "train_micro_batch_size_per_gpu": "Did you mean micro_batch_size?",
    "per_device_eval_batch_size": "Did you mean micro_batch_size? Evaluation uses it too.",
    "train_batch_size": "Did you mean global_batch_size?",
    "padding_free packing_strategy eval_packing": "Did you mean packing?",
    "learning_rate": "Did you mean lr?",
    "lr_scheduler_type lr_scheduler": "Did you mean lr_decay_style?",
    "warmup_steps": "Did you mean lr_warmup_iters?",
    "lr_scheduler_kwargs": "Did you mean min_lr? Each setting of the schedule stands by itself.",
    "adam_epsilon": "Did you mean adam_eps?",
    "max_grad_norm gradient_clipping": "Did you mean clip_grad?",
    "gradient_checkpointing": "Did you mean activation_checkpointing?",
    "data_seed": "Did you mean seed?",
    "ddp_timeout": "Did you mean distributed_timeout_minutes? It counts minutes, not seconds.",
    "eval_steps eval_strategy evaluation_strategy": "Did you mean eval_every? It counts steps.",
    "save_steps save_strategy": "Did you mean save_every? It counts steps.",
    "save_total_limit": "Did you mean keep_checkpoints?",
    "resume_from_checkpoint": "Did you mean resume_from? A run in output_dir resumes without it.",
    "deepspeed": "Did you mean deepspeed_config?",
    "fsdp fsdp_config": "Did you mean zero_stage? Stage 3 shards what FSDP does.",
    "use_peft use_lora": "Did you mean lora?",
    "dataset dataset_name train_file": "Did you mean data.train?",
    "dataset_config dataset_train_split": "Did you mean data.train? Write NAME,subset=S,split=S.",
    "interleave_probs probabilities": "Did you mean data.weights?",
    "eval_dataset validation_file": "Did you mean data.eval?",
    "dataset_test_split": "Did you mean data.eval? Write NAME,subset=S,split=S.",
    "dataset_text_field": "Did you mean data.text_key?",
    "max_seq_length": "Did you mean data.max_length?",
    "logging_steps logging_strategy": "Did you mean metrics.console_every? It counts steps.",
    "report_to": "Did you mean metrics.wandb_project? It turns W&B on. TensorBoard is on already.",
    "run_name": "Did you mean metrics.wandb_name?",
    "do_train do_eval": "Leave it out. Every run trains and evaluates.",
    "optim": "Leave it out. The optimizer is AdamW.",
    "completion_only_loss assistant_only_loss": "Leave it out. Only responses ever have a loss.",
    "lora_dropout": "Leave it out. Adapters train without dropout.",
    "load_in_4bit load_in_8bit": "Leave it out. Quantised models are not supported.",
    "trust_remote_code": "Leave it out. Only models whose code is in Transformers are supported.",
    "use_liger_kernel": "Leave it out. The loss is already computed without whole logits.",
    "push_to_hub": "Leave it out. Nothing is uploaded: the models are written to output_dir.",
}
FOREIGN_NAMES = {name: hint for names, hint in _FOREIGN_NAMES.items() for name in names.split()}
_MEGATRON_HINT = (
    "Megatron's own flags, such as --num-layers and --data-path, go to launch/pretrain_gpt.py, "
    "which takes all of them: see configs/megatron/tiny.sh."
)


def format_help() -> str:
    """Each setting with its field's docstring, under a heading for each topic, section and engine.

    jsonargparse's own help would show types in the terms of `typing`, and flags that the trainer
    refuses, such as `--data CONFIG` and `--data.weights+`.
    """
    parser = argparse.ArgumentParser(
        prog="train.py",
        usage="%(prog)s [--config FILE] [--SETTING VALUE ...]",
        description="Supervised fine-tuning with BEMA. Every setting is a flag, and a key in a "
        "YAML file, where --data.train is written `data: {train: ...}`. Hyphens count as "
        "underscores, and a flag that takes true or false means true by itself.",
        epilog="For example: %(prog)s --model HuggingFaceTB/SmolLM2-135M --data.train train.jsonl "
        "--bema",
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file of settings. Flags override files, and a later file an earlier one.",
    )
    for kind, prefix in _PREFIXES.items():
        docstring = parse_from_object(kind)
        descriptions = {param.arg_name: param.description for param in docstring.params}
        group = parser.add_argument_group((docstring.short_description or "").removesuffix("."))
        for field in fields(kind):
            if (name := prefix + field.name) in SECTIONS:
                continue
            if name in _HEADINGS:
                group = parser.add_argument_group(_HEADINGS[name])
            text = f"{descriptions[field.name]}{_default(field)}".replace("%", "%%")
            flag = f"--{name.removesuffix('.enabled')}"
            group.add_argument(flag, metavar=_metavar(TYPES[name]), help=text)
    return parser.format_help()


def _default(field: Field) -> str:
    # The field's docstring explains a default of None.
    if field.default in (MISSING, None, ""):
        return ""
    return " Default: " + json.dumps(field.default).strip('"') + "."


def _metavar(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "|".join(map(str, args))
    if origin in (Union, UnionType):
        return "|".join(_metavar(arg) for arg in args if arg is not NoneType)
    return _METAVARS[origin or hint]


def is_switch(name: str) -> bool:
    return bool in (TYPES.get(name), *get_args(TYPES.get(name)))


def is_optional(name: str) -> bool:
    return NoneType in get_args(TYPES[name])


def may_be_megatron_flag(word: str) -> bool:
    """Megatron has about a thousand flags, which change with each release, so go by spelling."""
    if not (flag := re.fullmatch(r"--([a-zA-Z\d-]+)(=.*)?", word)):
        return False
    return flag[1].replace("-", "_") not in {*TYPES, *SECTIONS, *OTHER_FLAGS, *FOREIGN_NAMES}


def setting_name(name: str, source: str, *, among_megatron_flags: bool = False) -> str:
    """The key in `TYPES`. Hyphens count as underscores, and `bema` means `bema.enabled`."""
    spelled = name.replace("-", "_")
    for candidate in (f"{spelled}.enabled", spelled):
        if candidate in TYPES:
            return candidate
    # Many of Megatron's flags are somewhat like one of ours, and mean something else.
    cutoff = 0.85 if among_megatron_flags and "-" in name else 0.75
    hint = _suggestion(spelled[:100].lower(), cutoff)
    if among_megatron_flags:
        hint += f" {_MEGATRON_HINT}"
    raise InputError(f"In {source}: there is no setting {name!r:.80}. {hint}")


def _suggestion(name: str, cutoff: float) -> str:
    """A hint for an unknown name. `cutoff` is how similar a typo must be to a real setting."""
    if members := [setting for setting in TYPES if setting.startswith(f"{name}.")]:
        return f"Did you mean {members[0]}? It is a group of {len(members)} settings."
    flat, without_section = name.replace(".", "_"), name.rpartition(".")[2]
    settings = [setting.removesuffix(".enabled") for setting in TYPES]
    ours = {setting.replace(".", "_"): f"Did you mean {setting}?" for setting in settings}

    # First, a close match with a whole name, ours or another trainer's. It must be close, since
    # Transformers has many names that are alike and mean different things.
    hints = ours | FOREIGN_NAMES
    for spelling in (flat, without_section):
        if close := get_close_matches(spelling, hints, cutoff=0.85):
            return hints[close[0]]

    # Next, part of a setting's name, such as max_length, batch_size or warmup.
    words = set(flat.split("_"))
    wider = [setting for setting in settings if words <= set(re.split("[._]", setting))]
    if 1 <= len(wider) <= 3:
        return f"Did you mean {' or '.join(wider)}?"

    # Last, a larger typo in a setting's name, with or without its section.
    ours = {s.rpartition(".")[2]: f"Did you mean {s}?" for s in reversed(settings)} | ours
    close = get_close_matches(flat, ours, cutoff=cutoff)
    close += get_close_matches(without_section, ours, cutoff=cutoff)
    return ours[close[0]] if close else "--help lists them."
