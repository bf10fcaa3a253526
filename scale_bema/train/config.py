"""Reading a run's settings from YAML files and flags."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from scale_bema.errors import InputError
from scale_bema.train.settings import RunConfig

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 16


def parse_config(argv: Sequence[str]) -> RunConfig:
    """Flags override files, and a later `--config` overrides an earlier one."""
    files, flags = _normalise(argv)
    parser = ArgumentParser(prog="train.py", exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings.")
    parser.add_class_arguments(RunConfig)
    values = parser.get_defaults()
    source = "the command line"
    try:
        for path in files:
            source = str(path)
            values = parser.parse_object(_read_yaml(path), namespace=values)
        source = "the command line"
        values = parser.parse_args(flags, namespace=values)
    except ArgumentError as error:
        raise InputError(f"In {source}: {error}") from None
    settings = values.as_dict()
    groups = {name: kind(**settings[name]) for name, kind in _GROUPS.items()}
    return RunConfig(**{f.name: settings[f.name] for f in fields(RunConfig)} | groups)


def _settings(cls: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(cls).items():
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _settings(kind, f"{name}.")
        else:
            yield prefix + name, kind


_TYPES = dict(_settings(RunConfig))
_GROUPS: dict[str, Any] = {n: k for n, k in get_type_hints(RunConfig).items() if is_dataclass(k)}


def _known(name: str, source: str) -> str:
    """A setting's own name. Megatron's hyphens count as underscores, and `bema` is its switch."""
    spelled = name.replace("-", "_")
    spelled = "bema.enabled" if spelled == "bema" else spelled
    if spelled not in _TYPES:
        near = [known for known in _TYPES if known.endswith(f".{spelled}")]
        near = near or difflib.get_close_matches(spelled, _TYPES, n=1)
        hint = f" Did you mean {near[0]}?" if near else " --help lists them."
        raise InputError(f"In {source}: there is no setting {name!r}.{hint}")
    return spelled


def _normalise(argv: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The config files, and the other flags as `--name=value`."""
    files, flags, rest = [], [], list(argv)
    while rest:
        word = rest.pop(0)
        if word in ("-h", "--help"):
            return [], [word]
        if not word.startswith("--"):
            raise InputError(f"Expected a flag such as --steps, but found {word!r}.")
        name, equals, value = word[2:].partition("=")
        if name not in ("config", "local_rank", "local-rank"):  # launchers add the last two
            name = _known(name, "the command line")
        if not equals:
            if rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            elif bool in (_TYPES.get(name), *get_args(_TYPES.get(name))):
                value = "true"
            else:
                raise InputError(f"{word} needs a value.")
        if name == "config":
            files.append(Path(value))
        elif name in _TYPES:
            flags.append(f"--{name}={value}")
    return files, flags


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB for a config.")
        content = yaml.load(path.read_bytes(), _Loader) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must map the names of settings to their values.")
    flat = {}
    for name, value in content.items():
        entries = value.items() if name in _GROUPS and isinstance(value, dict) else [(None, value)]
        for inner, entry in entries:
            key = _known(f"{name}.{inner}" if inner else str(name), str(path))
            if _is_deeper(entry, 2 if key == "bema.extra" else int(isinstance(entry, list))):
                raise InputError(f"In {path}: the value of {key} is nested too deeply.")
            flat[key] = entry
    return flat


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last, and deep nesting."""

    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is more than {MAX_YAML_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)
