"""Put the launches of update.py that share an --output_dir into one table and one plot."""

import argparse
import json
from pathlib import Path
from typing import Any

VERSION = 1

Result = dict[str, Any]
"""What one launch wrote."""
Readings = list[dict[str, Any]]
"""One for each rank."""

_CASES = {"bema": "BEMA", "gather": "gather"}
_TITLES = (
    *("Scaling", "Update", "Launcher", "Ranks", "Hosts", "Parameters"),
    *("Network bytes", "Loopback bytes", "Fastest ms", "Slowest ms", "Slowest rank", "Most CPU ms"),
)


def table(results: list[Result]) -> str:
    """Markdown. Bytes are those of one update, from all hosts; times are each rank's median."""
    rows = [_TITLES, ("---",) * len(_TITLES)]
    for (scaling, case, launcher), runs in _series(results).items():
        rows += [(scaling, _CASES[case], launcher, *_figures(run, case)) for run in runs]
    idle = max(
        sent(run["cases"]["idle"], "network_bytes") for result in results for run in result["runs"]
    )
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            f"Network bytes when idle, counted the same way: {idle:,.0f}.",
            f"Hardware: {'; '.join(sorted({result['hardware'] for result in results}))}.",
            f"Highest load average after a launch: {max(r['load'] for r in results):.1f}.",
        ]
    )


def sent(readings: Readings, counter: str) -> float:
    """The ranks of one host read the same counter."""
    return sum({reading["host"]: reading[counter] for reading in readings}.values())


def _series(results: list[Result]) -> dict[tuple[str, str, str], list[dict[str, Any]]]:
    """The runs of each scaling, kind of update and launcher, from the fewest ranks to the most."""
    series: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for result in sorted(results, key=lambda result: len(result["runs"][0]["cases"]["bema"])):
        for run in result["runs"]:
            for case in _CASES.keys() & run["cases"].keys():
                series.setdefault((run["scaling"], case, result["launcher"]), []).append(run)
    return dict(sorted(series.items()))


def _figures(run: dict[str, Any], case: str) -> tuple[str, ...]:
    readings = run["cases"][case]
    times = [reading["seconds"] for reading in readings]
    slowest = times.index(max(times))
    return (
        str(len(readings)),
        str(len({reading["host"] for reading in readings})),
        f"{run['parameters'] / 1e6:,.1f}M",
        f"{sent(readings, 'network_bytes'):,.0f}",
        f"{sent(readings, 'loopback_bytes'):,.0f}",
        f"{1e3 * min(times):.1f}",
        f"{1e3 * max(times):.1f}",
        f"{slowest} on {readings[slowest]['host']}",
        f"{1e3 * max(reading['cpu_seconds'] for reading in readings):.1f}",
    )


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    times, traffic = figure.subplots(1, 2)
    launchers, ticks = sorted({result["launcher"] for result in results}), set()
    for (scaling, case, launcher), runs in _series(results).items():
        found = [run["cases"][case] for run in runs]
        sizes = [len(readings) for readings in found]
        style = {
            "color": "C0" if case == "bema" else "C1",
            "linestyle": "-" if scaling == "strong" else "--",
            "marker": "os^Dv*"[launchers.index(launcher) % 6],
            "label": f"{_CASES[case]}, {scaling}, {launcher}",
        }
        times.plot(sizes, [1e3 * max(r["seconds"] for r in each) for each in found], **style)
        traffic.plot(sizes, [sent(each, "network_bytes") / 1e6 for each in found], **style)
        ticks.update(sizes)
    times.set(yscale="log", ylabel="ms of an update on the slowest rank")
    traffic.set(ylabel="MB sent between hosts by an update")
    for axes in (times, traffic):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="ranks", xticks=sorted(ticks), xticklabels=sorted(ticks))
    traffic.legend(fontsize="small")
    figure.savefig(path, dpi=120)


def summarise(folder: Path) -> None:
    results = []
    for path in sorted(folder.glob("*_ranks_*_hosts.json")):
        try:
            result = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot read {path}: {error}") from None
        if not isinstance(result, dict) or result.get("version") != VERSION:
            raise SystemExit(f"{path} is not a result of update.py in format version {VERSION}.")
        results.append(result)
    if not results:
        raise SystemExit(f"{folder} holds no result of update.py.")
    text = table(results)
    print(text)
    (folder / "scaling.md").write_text(text + "\n")
    plot(results, folder / "scaling.png")
    print(f"The table, the plot and every rank's times are in {folder}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    summarise(parser.parse_args().folder)
