"""The trainer's `--help`: its settings by topic, each described by its field's docstring."""

import argparse
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from docstring_parser import parse_from_object

from scale_bema.train.settings import Settings

# JOINED train.help:
# The trainer's `--help`: its settings by topic, each described by its field's docstring.

# For the fields of `Settings` itself. One that is not listed goes with the field before it.
_TOPICS = {
    "Model": "engine model precision attn_* activation_checkpointing",
    "Steps and batches": "steps epochs *_batch_size gradient_acc* packing max_tokens_*",
    "Optimizer, schedule and loss": "lr lr_* min_lr warmup_* weight_decay adam_* clip_grad *_coef",
    "Evaluation": "eval_* exact_match*",
    "The run and its checkpoints": "output_dir seed distributed_* *save* keep_* resume_* exit_*",
}
_DESCRIPTION = """Supervised fine-tuning with BEMA. Every setting is a flag, and a key in a YAML
file, where --data.train is written `data: {train: ...}`. Hyphens count as underscores, and a flag
that takes true or false means true by itself."""
_EPILOG = "For example: %(prog)s --model HuggingFaceTB/SmolLM2-135M --data.train train.jsonl --bema"
_PLACEHOLDERS = {
    int: "N",
    float: "X",
    str: "TEXT",
    bool: "true|false",
    dict: "{...}",
    list: "[...]",
}


class Option(NamedTuple):
    group: str
    name: str
    value: str
    """How its value is written."""
    description: str
    default: Any


def format_help(backends: Iterable[type]) -> str:
    parser = argparse.ArgumentParser(
        prog="train.py",
        usage="%(prog)s [--config FILE] [--SETTING VALUE ...]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file of settings. Flags override files, and a later file an earlier one.",
    )
    groups = {title: parser.add_argument_group(title) for title in _TOPICS}
    for option in options(backends):
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        text = option.description
        # What a field that is None stands for, only its docstring can say.
        if option.default not in (None, "", [], {}):
            text += " Default: " + json.dumps(option.default).strip('"') + "."
        groups[option.group].add_argument(
            f"--{option.name}", metavar=option.value, help=text.replace("%", "%%")
        )
    return parser.format_help()


def options(backends: Iterable[type]) -> Iterator[Option]:
    """Every setting. A nested dataclass is a group, and so is each engine."""
    yield from _options(Settings)
    for backend in backends:
        yield from _options(backend)


def _options(kind: type, prefix: str = "") -> Iterator[Option]:
    docstring, hints = parse_from_object(kind), get_type_hints(kind)
    descriptions = {param.arg_name: param.description or "" for param in docstring.params}
    group = (docstring.short_description or kind.__name__).removesuffix(".")
    for field in fields(kind):
        name, hint = field.name, hints[field.name]
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _options(hint, f"{name}.")
            continue
        if kind is Settings:
            group = _topic(name) or group
        default = field.default if field.default_factory is MISSING else field.default_factory()
        spelled = (prefix + name).removesuffix(".enabled")
        yield Option(group, spelled, _placeholder(hint), descriptions.get(name, ""), default)


def _topic(name: str) -> str | None:
    for topic, patterns in _TOPICS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return topic
    return None


def _placeholder(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal:
        return "|".join(map(str, args))
    if origin in (Union, UnionType):
        return "|".join(_placeholder(arg) for arg in args if arg is not NoneType)
    return _PLACEHOLDERS.get(origin or hint, "VALUE")


# JOINED train.suggestions:
# What a name that is no setting probably meant: a typo, or another trainer's word for one.

# Our name, and the names in Transformers' and TRL's arguments, old and new.
_SPELLINGS = {
    "model": "model_name_or_path model_name model_id base_model",
    "precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs",
    "micro_batch_size": "per_device_train_batch_size per_device_eval_batch_size "
    "per_gpu_train_batch_size train_micro_batch_size_per_gpu",
    "global_batch_size": "train_batch_size",
    "packing": "padding_free packing_strategy eval_packing",
    "lr": "learning_rate",
    "lr_decay_style": "lr_scheduler_type lr_scheduler",
    "lr_warmup_iters": "warmup_steps",
    "min_lr": "lr_scheduler_kwargs",
    "adam_eps": "adam_epsilon",
    "clip_grad": "max_grad_norm gradient_clipping",
    "activation_checkpointing": "gradient_checkpointing",
    "seed": "data_seed",
    "distributed_timeout_minutes": "ddp_timeout",
    "eval_every": "eval_steps eval_strategy evaluation_strategy",
    "save_every": "save_steps save_strategy",
    "keep_checkpoints": "save_total_limit",
    "resume_from": "resume_from_checkpoint",
    "deepspeed_config": "deepspeed",
    "zero_stage": "fsdp fsdp_config",
    "lora": "use_peft use_lora",
    "data.train": "dataset dataset_name dataset_config dataset_train_split train_file",
    "data.weights": "interleave_probs probabilities",
    "data.eval": "eval_dataset dataset_test_split validation_file",
    "data.text_key": "dataset_text_field",
    "data.max_length": "max_seq_length",
    "metrics.console_every": "logging_steps logging_strategy",
    "metrics.wandb_project": "report_to",
    "metrics.wandb_name": "run_name",
}
_OURS = {theirs: ours for ours, names in _SPELLINGS.items() for theirs in names.split()}

# Where the value cannot be carried over as it is.
_NOTES = {
    "bf16": "Give it the value bf16.",
    "fp16": "Give it the value fp16.",
    "dtype torch_dtype mixed_precision": "It takes fp32, bf16 or fp16.",
    "per_device_eval_batch_size": "Evaluation uses it too.",
    "lr_scheduler_kwargs": "Each setting of the schedule stands by itself.",
    "ddp_timeout": "It counts minutes, not seconds.",
    "eval_strategy evaluation_strategy save_strategy logging_strategy": "It counts steps.",
    "resume_from_checkpoint": "A run that is already in output_dir resumes without it.",
    "fsdp fsdp_config": "Stage 3 shards what FSDP does.",
    "dataset_config dataset_train_split dataset_test_split": "Write NAME,subset=S,split=S.",
    "report_to": "It turns W&B on. TensorBoard is on by default.",
}
_WITHOUT_A_SETTING = {
    "do_train do_eval": "Every run trains and evaluates.",
    "optim": "The optimizer is AdamW.",
    "completion_only_loss assistant_only_loss": "The loss always falls on the responses alone.",
    "lora_dropout": "Adapters train without dropout.",
    "load_in_4bit load_in_8bit": "Quantised models are not supported.",
    "trust_remote_code": "Only models whose code is in Transformers are supported.",
    "use_liger_kernel": "The loss is already computed without whole logits.",
    "push_to_hub": "Nothing is uploaded: the models are written to output_dir.",
}


def is_foreign_spelling(name: str) -> bool:
    return name in _OURS or bool(_entries(_WITHOUT_A_SETTING, name))


def suggestion(name: str, known: Collection[str], cutoff: float) -> str | None:
    """A sentence or two for `name`, which has underscores. `cutoff` is how alike a typo must be."""
    if members := [setting for setting in known if setting.startswith(f"{name}.")]:
        return f"Did you mean {members[0]}? It is a group of {len(members)} settings."
    spellings = _spellings(known)
    flat = name[:100].lower().replace(".", "_")
    # Such as batch_size, which is the run's own and not that of a group.
    ending = [key for key in known if "." not in key and key.endswith(f"_{flat}")]
    if 1 <= len(ending) <= 3 and flat not in {*known, *_OURS}:
        return f"Did you mean {' or '.join(ending)}?"
    found = [key for key in (flat, name.rpartition(".")[2]) if key in spellings]
    if not found and (reasons := _entries(_WITHOUT_A_SETTING, flat)):
        return f"Leave it out. {reasons[0]}"
    # A high bar, since Transformers has many names that are alike and mean different things.
    found = found or get_close_matches(flat, spellings, n=1, cutoff=max(cutoff, 0.85))
    # Such as warmup, which is no likelier to be one of its two matches than the other.
    words = set(flat.split("_"))
    wider = [key for key in known if words <= set(key.replace(".", "_").split("_"))]
    if not found and 1 <= len(wider) <= 3:
        return f"Did you mean {' or '.join(wider)}?"
    found = found or get_close_matches(flat, spellings.keys() - _OURS, n=1, cutoff=cutoff)
    if not found:
        return None
    return " ".join([f"Did you mean {spellings[found[0]]}?", *_entries(_NOTES, found[0])])


def _entries(table: dict[str, str], name: str) -> list[str]:
    return [text for names, text in table.items() if name in names.split()]


def _spellings(known: Collection[str]) -> dict[str, str]:
    """The setting that each spelling stands for. Of two with the same spelling, the later wins."""
    names = [*known, *(name.removesuffix(".enabled") for name in known)]
    return (
        {name.rpartition(".")[2]: name for name in reversed(names)}
        | {theirs: ours for theirs, ours in _OURS.items() if ours in names}
        | {name.replace(".", "_"): name for name in names}
    )
