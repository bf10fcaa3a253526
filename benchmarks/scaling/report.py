"""Put the launches of overhead.py that share a --report_dir into tables and a plot."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.hook.report import Table

VERSION = 1
FILE_NAME = "overhead-{}.json"
SIDES = ("without", "with")
CALLS = ("swap", "save", "export")

Result = dict[str, Any]
"""What one launch wrote."""


def rates(result: Result, side: str) -> list[float]:
    """Tokens a second, in each block of one side."""
    return [pair[side]["tokens"] / pair[side]["seconds"] for pair in result["pairs"]]


def slowdowns(result: Result) -> list[float]:
    """For each pair of blocks, the percentage of time that the hook adds to a token."""
    pairs = zip(rates(result, "without"), rates(result, "with"), strict=True)
    return [100 * (plain / hooked - 1) for plain, hooked in pairs]


def milliseconds(result: Result, call: str) -> list[float]:
    if call == "update":
        return [1e3 * seconds for seconds in result["update_seconds"]]
    return [1e3 * reading["seconds"] for reading in result["calls"][call]]


def spread(values: Iterable[float], form: str) -> str:
    values = sorted(values)
    return f"{median(values):{form}} ({values[0]:{form}} to {values[-1]:{form}})"


def _training(result: Result) -> dict[str, str]:
    row = {f"Tokens/s {side}": spread(rates(result, side), ",.0f") for side in SIDES}
    row["Slower, %"] = spread(slowdowns(result), "+.1f")
    for side in SIDES:
        peaks = (pair[side]["peak_bytes"] / 2**20 for pair in result["pairs"])
        row[f"Peak MiB {side}"] = spread(peaks, ",.0f")
    return row | {"State, MiB": f"{result['state_bytes'] / 2**20:,.1f}"}


def _times(result: Result) -> dict[str, str]:
    row = {call.title(): spread(milliseconds(result, call), ",.1f") for call in ("update", *CALLS)}
    if on_device := result["update_device_seconds"]:
        row["Update, on the GPU"] = f"{1e3 * on_device:,.2f}"
    return row


def _traffic(result: Result) -> dict[str, str]:
    sent = {
        f"A step {side}": [
            pair[side]["sent_bytes"] / pair[side]["steps"] for pair in result["pairs"]
        ]
        for side in SIDES
    }
    for call in (*CALLS, "nothing"):
        sent[call.title()] = [reading["sent_bytes"] for reading in result["calls"][call]]
    return {name: f"{median(values):,.0f}" for name, values in sent.items()}


def tables(results: list[Result]) -> str:
    """Markdown, with a row for each launch."""
    columns = {
        "Training without and with the hook, as median (range). Memory is the fullest rank's.": (
            _training
        ),
        "Milliseconds on the slowest rank, as median (range).": _times,
        "Bytes sent by all hosts, as medians.": _traffic,
    }
    parts = []
    for title, figures in columns.items():
        rows = [
            {"Job": each["label"], "Ranks": each["ranks"], "Hosts": each["hosts"], **figures(each)}
            for each in results
        ]
        parts.append(Table(title, [], rows).markdown())
    return "\n\n".join([*parts, *sorted({result["hardware"] for result in results})])


def plot(results: list[Result], path: Path) -> None:
    """A curve over world sizes for each label. Launches of one size count together."""
    from matplotlib.figure import Figure

    panels = {
        "tokens a second, with the hook": lambda result: rates(result, "with"),
        "% slower than without": slowdowns,
        **{
            f"{call}, ms": lambda result, call=call: milliseconds(result, call)
            for call in ("update", *CALLS)
        },
    }
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    ticks = sorted({result["ranks"] for result in results})
    for axes, (title, values_of) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        curves: dict[str, dict[int, list[float]]] = {}
        for result in results:
            curve = curves.setdefault(result["label"], {})
            curve.setdefault(result["ranks"], []).extend(values_of(result))
        for label, curve in curves.items():
            medians = [median(values) for values in curve.values()]
            below = [median(values) - min(values) for values in curve.values()]
            above = [max(values) - median(values) for values in curve.values()]
            axes.errorbar([*curve], medians, [below, above], fmt="o-", capsize=3, label=label)
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="ranks", xticks=ticks, xticklabels=ticks)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def read(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
        if result["version"] != VERSION:
            raise ValueError(f"its format is version {result['version']}, not {VERSION}")
        tables([result])  # so that a damaged file is named here
    except (OSError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise SystemExit(f"Cannot read {path} as a result of overhead.py: {error!r}") from None
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling.report", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    results = [read(path) for path in sorted(folder.glob(FILE_NAME.format("*")))]
    if not results:
        parser.error(f"{folder} holds no result of overhead.py")
    results.sort(key=lambda result: (result["label"], result["ranks"]))
    text = tables(results)
    (folder / "overhead.md").write_text(text + "\n")
    plot(results, folder / "overhead.png")
    print(f"{text}\n\nWrote overhead.md and overhead.png in {folder}.")


if __name__ == "__main__":
    main()
