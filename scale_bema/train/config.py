"""A run's config: its settings and its engine's, read from YAML files and flags."""

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from scale_bema.errors import InputError
from scale_bema.train import config_file, rivals
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.help import format_help
from scale_bema.train.settings import ResolvedSettings, Settings
from scale_bema.train.suggestions import is_foreign_spelling, suggestion

BACKENDS = {"deepspeed": DeepSpeedSettings, "megatron": MegatronSettings}
_MAX_SIZE = 2**20
_MEGATRON_HINT = (
    " Megatron's own flags, such as --num-layers and --data-path, go to launch/pretrain_gpt.py, "
    "which takes all of them: see configs/megatron/tiny.sh."
)


@dataclass(kw_only=True)
class RunConfig(Settings):
    """What the user asked for."""

    backend: BackendSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        # Not among the ranges of `Settings`: the default for a million ranks may be larger.
        if (batch := self.global_batch_size or 0) > _MAX_SIZE:
            raise InputError(f"global_batch_size must be at most {_MAX_SIZE:,}, not {batch}.")


@dataclass(kw_only=True)
class ResolvedConfig(ResolvedSettings):
    """What a job runs with. `resolve` makes it from a `RunConfig`."""

    backend: BackendSettings

    def as_settings(self) -> dict[str, Any]:
        """All settings in a form that `--config` accepts. Other engines' have their defaults."""
        values = {name: value for name, value in asdict(self).items() if name in _GROUPS | _TYPES}
        for kind in BACKENDS.values():
            values |= asdict(kind())
        return values | self.backend.resolved()

    def describe_engine(self) -> str:
        layout = self.layout
        return (
            f"{self.backend} on {layout.world_size:,} rank(s) (data {layout.data} × tensor "
            f"{layout.tensor} × pipeline {layout.pipeline} × context {layout.context}"
            f"{', sequence parallel' if layout.sequence_parallel else ''})"
        )


def parse_config(argv: Sequence[str]) -> RunConfig:
    """Flags override files, and a later `--config` overrides an earlier one."""
    files, flags = _split_argv(argv)
    if flags in (["-h"], ["--help"]):
        print(format_help(BACKENDS.values()), end="")
        raise SystemExit(0)
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    for kind in (Settings, *BACKENDS.values()):
        parser.add_class_arguments(kind)
    values = parser.get_defaults()
    flagged = dict(flag[2:].split("=", 1) for flag in flags)
    named = set(flagged)
    try:
        for path in files:
            source = str(path)
            named.update(entries := _dotted_settings(path))
            values = parser.parse_object(entries, namespace=values)
            _reset_rivals(entries, values)
        source = "the command line"
        values = parser.parse_args(flags, namespace=values)
        _keep_comments(flagged, values)
        _reset_rivals(flagged, values)
    except InputError:
        raise
    except (ArgumentError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"In {source}: {_reason(error)}") from None
    for name in named:
        config_file.refuse_huge_integers(values[name], name)
    given = values.as_dict()
    given |= {name: kind(**given[name]) for name, kind in _GROUPS.items()}
    return RunConfig(**_fields_of(Settings, given), backend=_backend_settings(given))


def _keep_comments(typed: dict[str, str], values: Any) -> None:
    """jsonargparse reads `#1` as a YAML comment, and so as None wherever that is allowed."""
    for name, text in typed.items():
        if values[name] is None and text.lstrip().startswith("#"):
            if str not in get_args(_TYPES[name]):
                raise ValueError(f"{name} cannot be {text!r:.80}.")
            values[name] = text


def _reset_rivals(given: Iterable[str], values: Any) -> None:
    for name in rivals.overridden({name: values[name] for name in given}):
        values[name] = getattr(Settings, name)


def _backend_settings(given: dict[str, Any]) -> BackendSettings:
    """The chosen engine's settings. Those of another would have no effect, and are refused."""
    for engine, kind in BACKENDS.items():
        for name, value in _fields_of(kind, given).items():
            if engine != given["engine"] and value != getattr(kind, name):
                raise InputError(
                    f"{name} is a setting of --engine {engine}, and this run's engine is "
                    f"{given['engine']}."
                )
            if isinstance(value, int) and value > _MAX_SIZE:
                raise InputError(f"{name} must be at most {_MAX_SIZE:,}, not {value}.")
    kind = BACKENDS[given["engine"]]
    return kind(**_fields_of(kind, given))


def _fields_of(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind)}


def _dotted_types(cls: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(cls).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _dotted_types(kind, f"{name}.")
        else:
            yield prefix + name, kind


_TYPES = dict(pair for kind in (Settings, *BACKENDS.values()) for pair in _dotted_types(kind))
_GROUPS: dict[str, Any] = {n: k for n, k in get_type_hints(Settings).items() if is_dataclass(k)}


def _setting_name(name: str, source: str, *, among_megatrons: bool = False) -> str:
    """The canonical spelling. Hyphens count as underscores, and `bema` means `bema.enabled`."""
    spelled = name.replace("-", "_")
    spelled = f"{spelled}.enabled" if f"{spelled}.enabled" in _TYPES else spelled
    if spelled not in _TYPES:
        cutoff = 0.85 if among_megatrons and "-" in name else 0.75
        hint = f" {suggestion(spelled, _TYPES, cutoff) or '--help lists them.'}"
        hint += _MEGATRON_HINT if among_megatrons else ""
        raise InputError(f"In {source}: there is no setting {name!r:.80}.{hint}")
    return spelled


def _may_be_megatrons(word: str) -> bool:
    """Megatron's flags number a thousand and change with each release, so go by their spelling."""
    if not (flag := re.fullmatch(r"--([a-zA-Z\d-]+)(=.*)?", word)):
        return False
    name = flag[1].replace("-", "_")
    return name not in {*_TYPES, *_GROUPS, "config", "local_rank"} and not is_foreign_spelling(name)


def _split_argv(argv: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The config files, and the other flags as `--name=value`."""
    files, flags, rest = [], [], list(argv)
    sources: dict[str, list[str]] = {"data.train": [], "data.eval": []}
    among_megatrons = any(map(_may_be_megatrons, argv))
    while rest:
        word = rest.pop(0)
        if word in ("-h", "--help"):
            return [], [word]
        if not word.startswith("--"):
            raise InputError(f"Expected a flag such as --steps, but found {word!r}.")
        name, equals, value = word[2:].partition("=")
        if name not in ("config", "local_rank", "local-rank"):  # launchers add the last two
            name = _setting_name(name, "the command line", among_megatrons=among_megatrons)
        if not equals:
            if rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            elif bool in (_TYPES.get(name), *get_args(_TYPES.get(name))):
                value = "true"
            else:
                raise InputError(f"{word} needs a value.")
        while name == "lora.target_modules" and rest and not rest[0].startswith("-"):
            value += f",{rest.pop(0)}"
        if name == "config":
            files.append(Path(value))
        elif name in _TYPES:
            _check_text(name, value)
            flags.append(f"--{name}={value}")
            sources.get(name, []).append(value)
    # A repeated training source adds to the others. Any other flag replaces its earlier value.
    if len(sources["data.train"]) > 1:
        flags.append(f"--data.train={json.dumps(sources['data.train'], ensure_ascii=False)}")
    if len(set(sources["data.eval"])) > 1:
        warnings.warn(
            "Only the last --data.eval is used. For several, give a list in a config file.",
            stacklevel=2,
        )
    return files, flags


def _check_text(name: str, value: object) -> None:
    """jsonargparse tries all text as YAML, so it has a config's limits."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str):
            if "\0" in text:
                raise InputError(f"The value of {name} has a NUL character.")
            with contextlib.suppress(yaml.YAMLError):
                config_file.check_yaml_size(text, f"The value of {name}")


def _reason(error: Exception) -> str:
    """jsonargparse's message, unless it would list a setting's choices in the terms of `typing`."""
    message = config_file.one_line(error)
    key = re.match(r'Parser key "(.*?)"', message)
    kind = _TYPES.get(key[1]) if key else None
    for option in (kind, *get_args(kind)):
        if key and get_origin(option) is Literal:
            *others, last = map(str, get_args(option))
            return f"{key[1]} must be {', '.join(others)} or {last}."
    return message


def _is_version_1(path: Path) -> bool:
    header = b"# The resolved settings of a scale_bema run. Format version 1."
    return path.is_file() and path.read_bytes().startswith(header)


def _dotted_settings(path: Path) -> dict[str, Any]:
    """A config file's settings, under their dotted names."""
    if not isinstance(content := config_file.read_config(path, "YAML") or {}, dict):
        raise InputError(f"{path} must map the names of settings to their values.")
    flat = {}
    for name, value in content.items():
        entries = value.items() if name in _GROUPS and isinstance(value, dict) else [(None, value)]
        for inner, entry in entries:
            key = _setting_name(f"{name}.{inner}" if inner else str(name), str(path))
            levels = 2 if key == "bema.extra" else int(isinstance(entry, list))
            if config_file.is_deeper(entry, levels):
                raise InputError(f"In {path}: the value of {key} is nested too deeply.")
            config_file.refuse_huge_integers(entry, f"In {path}: {key}")
            _check_text(key, entry)
            flat[key] = entry
    # In a run's config.yaml of version 1, these two stood for what is now "auto".
    if flat.get("bema.method") == "bema" and flat.get("bema.tune") and _is_version_1(path):
        flat["bema.method"] = "auto"
    return flat
