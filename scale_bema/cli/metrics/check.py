"""Test expressions on a dump. Exits with 0 if all pass, 1 if one fails, and 2 for a mistake."""

import argparse
from pathlib import Path

from rich.text import Text

from scale_bema.cli.flags import Parser
from scale_bema.cli.metrics.tables import print_table
from scale_bema.metrics.checks import MAX_LENGTH, CheckResult, read_data, run_check

_EXIT_CODES = {"PASS": 0, "FAIL": 1, "ERROR": 2}
_STYLES = {"PASS": "green", "FAIL": "bold red", "ERROR": "bold yellow"}
_EXAMPLES = """\
examples:
  'data["train/loss"]["20"] < 0.9'
  '"20" in data["eval/loss"]'
  'max(data["train/grad_norm"]) < 100'
  'mean(data["train/loss"], -10, 0, ignore_top_p=0.1) < 0.5'    the last ten steps
  'median(data["train/loss"], 1, 11) > 1'                       steps 1 to 10
  'ratio_above(data["train/grad_norm"], 5) < 0.02'
"""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="scale-bema metrics check",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    files = "a dump, a run's metrics.jsonl, or a Trainer's trainer_state.json"
    parser.add_argument("file", metavar="FILE", type=Path, help=files)
    parser.add_argument("checks", metavar="EXPR", nargs="+", help="a condition on `data`")
    args = parser.parse_args(argv)

    data = read_data(args.file)
    results = [run_check(expression, data) for expression in args.checks]
    print_table(("Status", "Check", "Value", "Reason"), map(_row, results))
    print(f"{sum(result.status == 'PASS' for result in results)} of {len(results)} passed.")
    return max(_EXIT_CODES[result.status] for result in results)


def _row(result: CheckResult) -> tuple[Text, str, str, str]:
    # Nine digits tell any two fp32 values apart, so a near miss does not look like a tie.
    values = ", ".join(f"{value:.9g}" for value in result.values)
    status = Text(result.status, style=_STYLES[result.status])
    return status, result.expression[:MAX_LENGTH], values, result.reason
