"""`scale-bema metrics`: finds the action and runs it."""

import argparse
import importlib

# Each name is a module of this package with `main(argv: list[str]) -> int`.
ACTIONS = {
    "attempts": "show a run's launches, and which snapshot made which steps",
    "check": "test expressions on a dump, to gate a nightly run",
    "dump": "merge TensorBoard event files into one JSON file",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scale-bema metrics")
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in ACTIONS.items():
        actions.add_parser(name, help=summary)
    action = parser.parse_args(argv[:1]).action
    return importlib.import_module(f"scale_bema.cli.metrics.{action}").main(argv[1:])
