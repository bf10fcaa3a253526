"""The trainer's `--help`: its settings by topic, each described by its field's docstring."""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from fnmatch import fnmatchcase
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from docstring_parser import parse_from_object

from scale_bema.train.settings import Settings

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
