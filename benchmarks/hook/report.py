"""Results as a table, JSON and a plot, with the hardware and the command."""

import json
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("torch", "triton", "deepspeed", "megatron-core", "trl", "ema-pytorch")


@dataclass
class Target:
    name: str
    goal: str
    measured: str
    met: bool


@dataclass
class Table:
    title: str
    plotted: Sequence[str]
    """The columns that are ratios."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The seconds of every trial, by interleaved run."""
    targets: list[Target] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns)]
        lines += [[_cell(row.get(column, "")) for column in columns] for row in self.rows]
        return "\n".join([f"{self.title}\n", *(f"| {' | '.join(line)} |" for line in lines)])


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name].version for name in _PACKAGES if name in installed},
    }


def hardware(found: dict[str, Any]) -> str:
    cores = f"{found['threads']} of {found['cores']} cores"
    return f"{found['cpu']}, {cores}, {found['gpu'] or 'no GPU'}, torch {torch.__version__}"


def write(table: Table, command: str, stem: Path) -> None:
    content = {"version": 1, "command": command, "machine": machine(), **asdict(table)}
    stem.with_suffix(".json").write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    stem.with_suffix(".md").write_text(table.markdown())
    if find_spec("matplotlib"):
        _plot(table, hardware(content["machine"]), stem.with_suffix(".png"))


def _plot(table: Table, footer: str, path: Path) -> None:
    from matplotlib.figure import Figure

    slots = len(table.plotted) + 1
    figure = Figure(figsize=(9, 2 + 0.17 * slots * len(table.rows)), layout="constrained")
    axes = figure.subplots()
    for offset, column in enumerate(table.plotted):
        places = [slots * index + offset for index in range(len(table.rows))]
        bars = axes.barh(places, [row[column] for row in table.rows], 1, label=column)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    labels = [", ".join(v for v in row.values() if isinstance(v, str)) for row in table.rows]
    axes.set_yticks([slots * index + slots / 2 - 1 for index in range(len(labels))], labels)
    axes.invert_yaxis()
    axes.set_xlabel(footer, fontsize=8)
    axes.legend(fontsize=8)
    figure.suptitle(table.title, fontsize=10)
    figure.savefig(path, dpi=100)
