"""A run's config: its settings and its engine's, read from YAML files and flags."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from scale_bema.errors import InputError
from scale_bema.train import config_file, settings
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.config_file import EMPTY
from scale_bema.train.help import format_help, is_foreign_spelling, suggestion
from scale_bema.train.settings import ResolvedSettings, Settings

BACKENDS = {"deepspeed": DeepSpeedSettings, "megatron": MegatronSettings}
_MAX_SIZE = 2**20
_NULL = ("null", "Null", "NULL", "~")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}
_OFF_BY_DEFAULT = ("bema", "lora", "exact_match", "profile")
_MEGATRON_HINT = (
    " Megatron's own flags, such as --num-layers and --data-path, go to launch/pretrain_gpt.py, "
    "which takes all of them: see configs/megatron/tiny.sh."
)


@dataclass(kw_only=True)
class RunConfig(Settings):
    """What the user asked for."""

    backend: BackendSettings
    given: frozenset[str]
    """The dotted names of the settings that have their value from a flag or a file."""
    listed: frozenset[str]
    """Those of them from a run's own config.yaml, which also lists what that run did not use."""
    last_eval_flag: str | None
    """The value of the last `--data.eval`, if that flag was repeated."""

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
    if "help" in flags:
        print(format_help(BACKENDS.values()), end="")
        raise SystemExit(0)
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    for kind in (Settings, *BACKENDS.values()):
        parser.add_class_arguments(kind)
    values = parser.get_defaults()
    named: set[str] = set()
    listed: set[str] = set()
    try:
        for path in files:
            source, entries = str(path), _dotted_settings(path)
            values = parser.parse_object(entries, namespace=values)
            _check_source(entries, values)
            named |= entries.keys()
            listed = listed | entries.keys() if _is_listing(entries) else listed - entries.keys()
        source = "the command line"
        texts = {name: _flag_text(name, typed) for name, typed in flags.items()}
        values = parser.parse_args([f"--{n}={text}" for n, text in texts.items()], namespace=values)
        _correct_nulls(texts, values)
        _check_source(flags, values)
        named |= flags.keys()
        listed -= flags.keys()
    except InputError:
        raise
    except (ArgumentError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"In {source}: {_reason(error)}") from None

    given = {name for name in named if values[name] is not None}
    if "profile.first_step" not in named and given & {"profile.steps", "profile.ranks"}:
        raise InputError("Profiling has settings, but is off without profile.first_step.")
    nested = values.as_dict()
    nested |= {name: kind(**nested[name]) for name, kind in _GROUPS.items()}
    held_out = flags.get("data.eval", [])
    return RunConfig(
        **_fields_of(Settings, nested),
        backend=_backend_settings(nested, given, listed),
        given=frozenset(given),
        listed=frozenset(listed),
        last_eval_flag=held_out[-1] if held_out[1:] and values["data.eval"] else None,
    )


def _flag_text(name: str, typed: list[str]) -> str:
    """A repeated source of data adds to the others. Any other flag replaces its earlier value."""
    last = typed[-1]
    if name in ("data.train", "data.eval") and len(typed) > 1 and last not in _NULL:
        return json.dumps([each for text in typed for each in _sources(text)], ensure_ascii=False)
    return {"0": "false", "1": "true"}.get(last, last) if _is_switch(name) else last


def _sources(text: str) -> list[str]:
    """One flag may hold a list, such as `[a, b]`."""
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(sources := yaml.load(text, yaml.BaseLoader), list):
            return sources
    return [text]


def _correct_nulls(texts: dict[str, str], values: Any) -> None:
    """jsonargparse reads a flag as YAML, in which a blank and a comment such as `#1` are null."""
    for name, text in texts.items():
        if values[name] is not None:
            continue
        if text.strip() not in _NULL:
            if str not in get_args(_TYPES[name]):
                raise ValueError(f"{name} cannot be {text!r:.80}.")
            values[name] = text
        elif name.endswith(".enabled"):
            values[name] = False


def _check_source(names: Collection[str], values: Any) -> None:
    """Check what one file or the flags have just set, and unset the rivals that they replace."""
    for name in names:
        config_file.refuse_huge_integers(values[name], name)
        if values[name] is None and not _is_optional(name):
            raise ValueError(f"{name} cannot be null. Give it a value, or leave it out.")
    for name in settings.overridden({name: values[name] for name in names}):
        values[name] = getattr(Settings, name)


def _is_switch(name: str) -> bool:
    return bool in (_TYPES.get(name), *get_args(_TYPES.get(name)))


def _is_optional(name: str) -> bool:
    return NoneType in get_args(_TYPES[name])


def _backend_settings(values: dict[str, Any], given: set[str], listed: set[str]) -> BackendSettings:
    """The chosen engine's settings. Those of another would have no effect, and are refused."""
    for engine, kind in BACKENDS.items():
        for name, value in _fields_of(kind, values).items():
            # A run's config.yaml lists the other engine's defaults, and may have been edited.
            only_listed = name in listed and value == getattr(kind, name)
            if engine != values["engine"] and name in given and not only_listed:
                raise InputError(
                    f"{name} is a setting of --engine {engine}, and this run's engine is "
                    f"{values['engine']}."
                )
            if isinstance(value, int) and value > _MAX_SIZE:
                raise InputError(f"{name} must be at most {_MAX_SIZE:,}, not {value}.")
    kind = BACKENDS[values["engine"]]
    return kind(**_fields_of(kind, values))


def _fields_of(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind)}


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


def _split_argv(argv: Sequence[str]) -> tuple[list[Path], dict[str, list[str]]]:
    """The config files, and for each other flag the values that it was given."""
    files, rest = [], list(argv)
    flags: dict[str, list[str]] = {}
    among_megatrons = any(map(_may_be_megatrons, argv))
    while rest:
        word = rest.pop(0)
        if word in ("-h", "--help"):
            return [], {"help": []}
        if not word.startswith("--"):
            raise InputError(f"Expected a flag such as --steps, but found {word!r}.")
        name, equals, value = word[2:].partition("=")
        if name not in ("config", "local_rank", "local-rank"):  # launchers add the last two
            name = _setting_name(name, "the command line", among_megatrons=among_megatrons)
        if not equals:
            if rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            elif _is_switch(name):
                value = "true"
            else:
                raise InputError(f"{word} needs a value.")
        while name == "lora.target_modules" and rest and not rest[0].startswith("-"):
            value += f",{rest.pop(0)}"
        if name == "config":
            files.append(Path(value))
        elif name in _TYPES:
            _check_text(name, value)
            flags.setdefault(name, []).append(value)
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
    """jsonargparse's message, unless it would describe a simple type in the terms of `typing`."""
    message = config_file.one_line(error)
    key = re.match(r'Parser key "(.*?)"', message)
    kind = _TYPES.get(key[1]) if key else None
    for option in (kind, *get_args(kind)):
        if key and get_origin(option) is Literal:
            *others, last = map(str, get_args(option))
            return f"{key[1]} must be {', '.join(others)} or {last}."
        if key and option in _EXPECTED:
            return f"{key[1]} must be {_EXPECTED[option]}."
    return message


def _dotted_settings(path: Path) -> dict[str, Any]:
    """A config file's settings, under their dotted names."""
    if not isinstance(content := config_file.read_config(path, "YAML"), dict):
        raise InputError(f"{path} must map the names of settings to their values.")
    flat = {}
    for name, value in _entries(content, path):
        if (key := _setting_name(name, str(path))) in flat:
            raise InputError(f"In {path}: {key} is given twice.")
        if value != EMPTY:
            levels = 2 if key == "bema.extra" else int(isinstance(value, list))
            if config_file.is_deeper(value, levels):
                raise InputError(f"In {path}: {key} is nested too deeply, or has an empty entry.")
            config_file.refuse_huge_integers(value, f"In {path}: {key}")
            _check_text(key, value)
        flat[key] = bool(value) if _is_switch(key) and value in (0, 1) else value
    return _upgraded(_without_empty_values(flat, path), path)


def _entries(content: dict[Any, Any], path: Path) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if name not in _GROUPS:
            yield str(key), value
        elif value == EMPTY and name in _OFF_BY_DEFAULT:
            raise _empty_section(name, path)
        elif isinstance(value, dict):
            yield from ((f"{name}.{inner}", entry) for inner, entry in value.items())
        elif value is not None:
            yield name, value
        elif f"{name}.enabled" in _TYPES:
            yield name, False
        elif name == "profile":
            yield "profile.first_step", None


def _without_empty_values(flat: dict[str, Any], path: Path) -> dict[str, Any]:
    """An empty value is the default, unless it leaves open whether a feature is on."""
    filled = {name: value for name, value in flat.items() if value != EMPTY or name == "bema.extra"}
    sections = {name.partition(".")[0] for name, value in flat.items() if value != EMPTY}
    for name in (name for name, value in flat.items() if value == EMPTY):
        if (section := name.partition(".")[0]) in _OFF_BY_DEFAULT and section not in sections:
            raise _empty_section(section, path)
        if _is_switch(name):
            raise InputError(f"In {path}: {name} is empty. Write true or false.")
        if name == "data.train":
            raise InputError(f"In {path}: data.train is empty. Name the data, or remove it.")
        if _is_optional(name):
            filled[name] = None
    return filled


def _empty_section(name: str, path: Path) -> InputError:
    switch = "first_step a value" if name == "profile" else "it a setting, write true or false"
    return InputError(f"In {path}: the section {name} is empty. Give {switch}, or remove it.")


def _is_listing(entries: dict[str, Any]) -> bool:
    """Whether they are a run's config.yaml, or a copy: only that has both engines' settings."""
    return entries.keys() >= {"deepspeed_config", "zero_stage", "transformer_impl"}


def _upgraded(flat: dict[str, Any], path: Path) -> dict[str, Any]:
    """In a run's config.yaml of version 1, the settings of tuning had other meanings."""
    header = b"# The resolved settings of a scale_bema run. Format version 1."
    if path.is_file() and path.read_bytes().startswith(header):
        if flat.get("bema.tune_examples"):
            flat["bema.tune"] = True
        if flat.get("bema.method") == "bema" and flat.get("bema.tune"):
            flat["bema.method"] = "auto"
    return flat
