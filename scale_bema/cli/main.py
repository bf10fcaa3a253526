"""Runs a subcommand. Only its own module is imported, so the light ones start without torch."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from scale_bema.errors import ScaleBemaError

# Each name is a module of this package with `main(argv: list[str]) -> int`.
COMMANDS = {
    "average": "average the checkpoints of a run that is over",
    "data": "show what the trainer would learn from the data, and what it would drop",
    "doctor": "say which engines, devices and kernels work here",
    "export": "write the average that any checkpoint holds, also with another window",
    "metrics": "merge TensorBoard logs, check them, list a run's attempts",
    "plan": "work out the average's memory on each rank, and a checkpoint's size",
    "report": "plot runs' losses and print their verdicts",
    "shapes": "print each parallel group's batch shapes",
    "snapshot": "freeze a copy of the code and print its path",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="scale-bema", epilog="`scale-bema COMMAND --help` lists a command's options."
    )
    with suppress(PackageNotFoundError):  # as in a checkout that is not installed
        parser.add_argument("--version", action="version", version=version("scale-bema"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        return importlib.import_module(f"scale_bema.cli.{command}").main(argv[1:])
    except ScaleBemaError as error:
        print(f"scale-bema {command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


if __name__ == "__main__":
    sys.exit(main())
