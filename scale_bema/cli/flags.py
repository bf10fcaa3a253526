"""How every command reads its flags."""

import argparse
from typing import Any, NoReturn

from scale_bema.text import printable


class Parser(argparse.ArgumentParser):
    """As in the trainer, hyphens and underscores count alike, and a flag cannot be shortened."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.register("type", int, _int64)

    def error(self, message: str) -> NoReturn:
        """A flag's bad value gets one short line, like every other refusal, and not the usage."""
        if message.startswith("argument --"):
            self.exit(2, f"{self.prog}: error: {printable(message):.400}\n")
        super().error(message)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Respell each flag's name as it was declared. Values, and all after `--`, are left alone.
        declared = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        words = list(args)
        for place, word in enumerate(words):
            if word == "--":
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                words[place] = declared.get(flag.replace("_", "-"), flag) + equals + value
        return super().parse_known_args(words, namespace)


def _int64(text: str) -> int:
    if abs(number := int(text)) >= 2**63:
        raise argparse.ArgumentTypeError("whole numbers must be below 2^63")
    return number


def add_checkpoint_flags(parser: Parser) -> None:
    """Add the flags that `export` and `average` share."""
    add = parser.add_argument
    add("--allow_pickle", action="store_true", help="read pickled checkpoints, which can run code")
    add("--format", choices=["hf", "megatron"], help="safetensors, or a checkpoint for Megatron")
    add("--hf_config", metavar="MODEL", help="the model's config.json, its folder or a Hub name")
    add("--model_key", metavar="KEY", help="the model's key in a checkpoint that holds several")
    add("--max_file_bytes", metavar="N", type=int, help="size cap for one file (default: 5 GB)")
