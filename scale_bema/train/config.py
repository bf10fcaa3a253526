"""Parsing the command line and its YAML files into a `RunConfig`.

jsonargparse converts the values to their fields' types. The code here settles what it leaves open:
bare switches, repeated flags, empty values, and which settings the user gave.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from scale_bema.errors import InputError
from scale_bema.train import config_file
from scale_bema.train.backends.base import BackendSettings
from scale_bema.train.config_file import EMPTY
from scale_bema.train.flags import (
    BACKENDS,
    OTHER_FLAGS,
    SECTIONS,
    TYPES,
    format_help,
    is_optional,
    is_switch,
    may_be_megatron_flag,
    setting_name,
)
from scale_bema.train.settings import MUTUALLY_EXCLUSIVE, Settings

_MAX_SIZE = 2**20
_NULL = ("null", "Null", "NULL", "~")
_TYPES_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}
_OFF_BY_DEFAULT = ("bema", "lora", "exact_match", "profile")


@dataclass(kw_only=True)
class RunConfig(Settings):
    """What the user asked for. `resolve` fills in what that leaves open."""

    backend: BackendSettings
    given: frozenset[str]
    """The dotted names of the settings that the user set, by a flag or in a file."""
    from_saved_config: frozenset[str]
    """The settings that came from a run's config.yaml, which lists even those without effect."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Not checked in `Settings`, since the resolved default for a million ranks may be larger.
        if (batch := self.global_batch_size or 0) > _MAX_SIZE:
            raise InputError(f"global_batch_size must be at most {_MAX_SIZE:,}, not {batch}.")


def parse_config(argv: Sequence[str]) -> RunConfig:
    """Flags override files, and a later `--config` overrides an earlier one."""
    files, flags = _split_argv(argv)
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    for kind in (Settings, *BACKENDS.values()):
        parser.add_class_arguments(kind)
    values = parser.get_defaults()

    # For each setting that was set, whether its latest value came from a run's config.yaml.
    named: dict[str, bool] = {}
    for path in files:
        with _errors_in(str(path)):
            entries = _read_settings(path)
            values = parser.parse_object(entries, namespace=values)
            _check_values(entries, values)
        # Only a run's config.yaml, or a copy of it, has the settings of both engines.
        is_saved = entries.keys() >= {"deepspeed_config", "zero_stage", "transformer_impl"}
        named |= dict.fromkeys(entries, is_saved)
        _unset_alternatives(entries, values, named)
    with _errors_in("the command line"):
        values = parser.parse_args([f"--{n}={text}" for n, text in flags.items()], namespace=values)
        _undo_false_nulls(flags, values)
        _check_values(flags, values)
    named |= dict.fromkeys(flags, False)
    _unset_alternatives(flags, values, named)

    given = frozenset(name for name in named if values[name] is not None)
    saved = frozenset(name for name in named if named[name])
    if "profile.first_step" not in named and given & {"profile.steps", "profile.ranks"}:
        raise InputError("Profiling has settings, but is off without profile.first_step.")
    nested = values.as_dict()
    nested |= {name: kind(**nested[name]) for name, kind in SECTIONS.items()}
    backend = _backend_settings(nested, given, saved)
    return RunConfig(
        **_fields_of(Settings, nested), backend=backend, given=given, from_saved_config=saved
    )


@contextmanager
def _errors_in(source: str) -> Iterator[None]:
    """Turn a parser's error into one line that names the file or the command line."""
    try:
        yield
    except InputError:
        raise
    except (ArgumentError, ValueError, OverflowError, RecursionError) as error:
        reason = config_file.one_line(error)
        # jsonargparse would describe a simple type in the terms of `typing`.
        if (key := re.match(r'Parser key "(.*?)"', reason)) and (words := _type_in_words(key[1])):
            reason = f"{key[1]} must be {words}."
        raise InputError(f"In {source}: {reason}") from None


def _type_in_words(name: str) -> str | None:
    for option in (TYPES.get(name), *get_args(TYPES.get(name))):
        if get_origin(option) is Literal:
            *others, last = map(str, get_args(option))
            return f"{', '.join(others)} or {last}"
        if option in _TYPES_IN_WORDS:
            return _TYPES_IN_WORDS[option]
    return None


def _check_text(name: str, value: object) -> None:
    """jsonargparse tries to read any text as YAML, so text has the limits of a config file."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str):
            if "\0" in text:
                raise InputError(f"The value of {name} has a NUL character.")
            with suppress(yaml.YAMLError):
                config_file.check_yaml_size(text, f"The value of {name}")


def _check_values(names: Collection[str], values: Namespace) -> None:
    for name in names:
        config_file.refuse_huge_integers(values[name], name)
        if values[name] is None and not is_optional(name):
            raise ValueError(f"{name} cannot be null. Give it a value, or leave it out.")


def _unset_alternatives(names: Collection[str], values: Namespace, named: dict[str, bool]) -> None:
    """Reset the settings from earlier files that are mutually exclusive with one of `names`.

    `--epochs` thus overrides a file's `steps`. Raises if `names` has both of a pair.
    """
    here = {name: values[name] for name in names if values[name] is not None}
    # The batch size and the accumulation may both be given if they agree, which `resolve` checks.
    for relative, what in (("epochs", "length"), ("warmup_ratio", "warm-up")):
        direct = MUTUALLY_EXCLUSIVE[relative]
        if relative in here and direct in here and (here[relative] or here[direct]):
            raise InputError(
                f"{relative} is {here[relative]} and {direct} is {here[direct]}, but both set "
                f"the run's {what}. Give one of them."
            )
    for pair in MUTUALLY_EXCLUSIVE.items():
        for name, other in (pair, pair[::-1]):
            if name in here and other not in here:
                values[other] = getattr(Settings, other)
                named.pop(other, None)


def _backend_settings(
    values: dict[str, Any], given: Collection[str], saved: Collection[str]
) -> BackendSettings:
    """The chosen engine's settings. Raises if a setting of another engine was given."""
    for engine, kind in BACKENDS.items():
        for name, value in _fields_of(kind, values).items():
            # A run's config.yaml lists the other engine's defaults, and may have been edited.
            is_listed_default = name in saved and value == getattr(kind, name)
            if engine != values["engine"] and name in given and not is_listed_default:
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


def _split_argv(argv: Sequence[str]) -> tuple[list[Path], dict[str, str]]:
    """The `--config` files, and the other flags' raw values by setting. `--help` exits."""
    files, rest = [], list(argv)
    flags: dict[str, list[str]] = {}
    among_megatron_flags = any(map(may_be_megatron_flag, argv))
    while rest:
        word = rest.pop(0)
        if word in ("-h", "--help"):
            print(format_help(), end="")
            raise SystemExit(0)
        if not word.startswith("--"):
            raise InputError(f"Expected a flag such as --steps, but found {word!r}.")
        name, equals, value = word[2:].partition("=")
        if name not in OTHER_FLAGS:
            name = setting_name(name, "the command line", among_megatron_flags=among_megatron_flags)
        if not equals:
            if rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            elif is_switch(name):
                value = "true"
            else:
                raise InputError(f"{word} needs a value.")
        while name == "lora.target_modules" and rest and not rest[0].startswith("-"):
            value += f",{rest.pop(0)}"
        if name == "config":
            files.append(Path(value))
        elif name in TYPES:
            _check_text(name, value)
            flags.setdefault(name, []).append(value)
    return files, {name: _flag_text(name, texts) for name, texts in flags.items()}


def _flag_text(name: str, texts: list[str]) -> str:
    """Repeats of `--data.train` or `--data.eval` add up. For any other flag, the last wins."""
    last = texts[-1]
    if name in ("data.train", "data.eval") and len(texts) > 1 and last not in _NULL:
        return json.dumps([each for text in texts for each in _sources(text)], ensure_ascii=False)
    return {"0": "false", "1": "true"}.get(last, last) if is_switch(name) else last


def _sources(text: str) -> list[str]:
    """One flag may hold a list, such as `[a, b]`."""
    with suppress(yaml.YAMLError):
        if isinstance(sources := yaml.load(text, yaml.BaseLoader), list):
            return sources
    return [text]


def _undo_false_nulls(flags: dict[str, str], values: Namespace) -> None:
    """jsonargparse reads a flag as YAML, in which a blank and a comment such as `#1` are null."""
    for name, text in flags.items():
        if values[name] is not None:
            continue
        if text.strip() not in _NULL:
            if str not in get_args(TYPES[name]):
                raise ValueError(f"{name} cannot be {text!r:.80}.")
            values[name] = text
        elif name.endswith(".enabled"):  # `--bema null` turns it off, whatever else is set
            values[name] = False


def _read_settings(path: Path) -> dict[str, Any]:
    """A config file's settings, under their dotted names."""
    if not isinstance(content := config_file.read_config(path, "YAML"), dict):
        raise InputError(f"{path} must map the names of settings to their values.")
    entries = {}
    for key, value in _flattened(content, path):
        if (name := setting_name(key, str(path))) in entries:
            raise InputError(f"In {path}: {name} is given twice.")
        if value != EMPTY:
            levels = 2 if name == "bema.extra" else int(isinstance(value, list))
            if config_file.is_deeper(value, levels):
                raise InputError(f"In {path}: {name} is nested too deeply, or has an empty entry.")
            config_file.refuse_huge_integers(value, f"In {path}: {name}")
            _check_text(name, value)
        entries[name] = bool(value) if is_switch(name) and value in (0, 1) else value
    entries = _without_empty_values(entries, path)

    # In a run's config.yaml of format version 1, the settings of tuning had other meanings.
    header = b"# The resolved settings of a scale_bema run. Format version 1."
    if path.is_file() and path.read_bytes().startswith(header):
        if entries.get("bema.tune_examples"):
            entries["bema.tune"] = True
        if entries.get("bema.method") == "bema" and entries.get("bema.tune"):
            entries["bema.method"] = "auto"
    return entries


def _flattened(content: dict[Any, Any], path: Path) -> Iterator[tuple[str, Any]]:
    """The file's entries, with those of a section such as `bema:` under their dotted names."""
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if name not in SECTIONS:
            yield str(key), value
        elif value == EMPTY and name in _OFF_BY_DEFAULT:
            raise _empty_section(name, path)
        elif isinstance(value, dict):
            yield from ((f"{name}.{inner}", entry) for inner, entry in value.items())
        elif value is not None:  # as in `bema: true`
            yield name, value
        elif f"{name}.enabled" in TYPES:  # A section that is null is off.
            yield name, False
        elif name == "profile":
            yield "profile.first_step", None


def _without_empty_values(entries: dict[str, Any], path: Path) -> dict[str, Any]:
    """An empty value means the default. Raises if it is then unclear whether a feature is on."""
    empty = [name for name, value in entries.items() if value == EMPTY]
    filled_sections = {name.partition(".")[0] for name in entries if name not in empty}
    kept = {name: v for name, v in entries.items() if name not in empty or name == "bema.extra"}
    for name in empty:
        section = name.partition(".")[0]
        if section in _OFF_BY_DEFAULT and section not in filled_sections:
            raise _empty_section(section, path)
        if is_switch(name):
            raise InputError(f"In {path}: {name} is empty. Write true or false.")
        if name == "data.train":
            raise InputError(f"In {path}: data.train is empty. Name the data, or remove it.")
        if is_optional(name):
            kept[name] = None
    return kept


def _empty_section(name: str, path: Path) -> InputError:
    fix = "first_step a value" if name == "profile" else "it a setting, write true or false"
    return InputError(f"In {path}: the section {name} is empty. Give {fix}, or remove it.")
