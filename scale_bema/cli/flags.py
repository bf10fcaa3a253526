"""How every command reads its flags."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """As in the trainer, hyphens and underscores count alike, and a flag cannot be shortened."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        declared = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        words = list(args)
        for place, word in enumerate(words):
            if word == "--":
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                words[place] = declared.get(flag.replace("_", "-"), flag) + equals + value
        return super().parse_known_args(words, namespace)
