"""The `--bema` flags, spelled as Megatron spells its own."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_args

from docstring_parser import parse_from_object

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import METHODS, WEIGHTS
from scale_bema.averaging.placement import Offload
from scale_bema.errors import InputError
from scale_bema.provenance import SnapshotConfig

# The argparse type of each of `BEMAConfig`'s settings.
_TYPES = {
    field.name: field.type if field.type in (int, str) else float for field in fields(BEMAConfig)
}
_SWITCHES = {
    "tune": "At the end, fit the weights in bema/ on the last validation's batches.",
    "hf-export": "Export a Hugging Face folder if one of its classes has the model's shape.",
    "snapshot": "Copy the code into code/ at each launch.",
}


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Flags that are not given stay out of the namespace, which Megatron saves in checkpoints."""
    add = parser.add_argument_group("BEMA", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--keep-pretrained-iteration",
        action="store_true",
        help="Go on at the iteration and data position of --pretrained-checkpoint, and not at 0.",
    )
    add("--bema", action="store_true", help="Average the weights. The flags below need this one.")
    # One flag for each setting of `BEMAConfig`, with the help from its docstring.
    described = {p.arg_name: p.description for p in parse_from_object(BEMAConfig).params}
    special: dict[str, dict[str, Any]] = {
        "update_freq": {
            "type": steps_or_auto,
            "help": "Steps between two updates. The default, auto, suits the run's length.",
        },
        "method": {"choices": list(METHODS)},
    }
    for name, kind in _TYPES.items():
        text = f"{described[name]} Default: {getattr(BEMAConfig, name)}."
        usual: dict[str, Any] = {"type": kind, "help": text}
        add(f"--bema-{name.replace('_', '-')}", **usual | special.get(name, {}))
    add(
        "--bema-extra",
        action="append",
        nargs="+",
        metavar=("NAME", "SETTING=VALUE"),
        help="One more average, and how it differs from the main one. May be repeated.",
    )
    add("--bema-offload", choices=get_args(Offload), help="The state to keep in host memory.")
    add("--bema-evaluate", choices=WEIGHTS, help="What Megatron itself evaluates. Default: live.")
    add("--bema-export-to", metavar="FOLDER", help="Where to export. Default: bema/ under --save.")
    add(
        "--bema-tune-examples",
        type=int,
        help="The samples of the last validation that the fit takes, rounded down to whole "
        "batches. Default: a quarter, up to 256.",
    )
    for name, text in _SWITCHES.items():
        add(f"--bema-{name}", action=argparse.BooleanOptionalAction, help=f"{text} Default: on.")
    return parser


def steps_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def callback_options(argv: Sequence[str]) -> dict[str, Any] | None:
    """The arguments of `MegatronBEMACallback`, or None without `--bema`."""
    parser = add_flags(argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    namespace, _ = parser.parse_known_args(argv)
    given = {name.removeprefix("bema_"): value for name, value in vars(namespace).items()}
    given.pop("keep_pretrained_iteration", None)  # not for the callback, and needs no --bema
    if not given.pop("bema", False):
        # A flag such as --no-bema-tune only turns off what is off already.
        if unused := [name for name, value in given.items() if value is not False]:
            raise InputError(f"--bema-{unused[0].replace('_', '-')} needs --bema.")
        return None
    update_freq = given.pop("update_freq", "auto")
    settings = {name: given.pop(name) for name in _TYPES if name in given}
    if update_freq != "auto":
        settings["update_freq"] = update_freq
    extra: dict[str, dict[str, Any]] = {}
    for name, *pairs in given.pop("extra", []):
        if name in extra:
            raise InputError(f"--bema-extra names {name} twice.")
        extra[name] = dict(_extra_setting(name, pair) for pair in pairs)
    return {
        "config": AverageSet.from_json(settings | {"extra": extra}).main,
        "update_freq": update_freq,
        "extra": extra,
        "hf_config": "auto" if given.pop("hf_export", True) else None,
        "snapshot": SnapshotConfig(enabled=given.pop("snapshot", True)),
        **given,
    }


def _extra_setting(average: str, pair: str) -> tuple[str, Any]:
    name, _, value = pair.partition("=")
    name = name.replace("-", "_")
    try:
        return name, _TYPES[name](value)
    except (KeyError, ValueError):
        raise InputError(
            f"--bema-extra {average} takes settings such as update-freq=50, not {pair!r}. They "
            f"are {', '.join(_TYPES).replace('_', '-')}."
        ) from None
