"""The losses of one setting over seeds, as a table and a plot."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

METHODS = {"ema": "EMA", "bema": "BEMA", "ouema": "OUEMA", "dema": "DEMA", "tuned": "tuned"}


@dataclass
class Seed:
    live: float
    losses: dict[str, list[float]]
    """For each of METHODS, the loss at each update_freq."""
    alphas: list[float | None]
    """What tuning chose at each update_freq. None is the live weights."""
    overall: float
    """The loss of the winner among all the run's averages."""


@dataclass
class Setting:
    title: str
    frequencies: Sequence[int]
    seeds: Sequence[Seed]

    def gains(self, method: str, index: int) -> list[float]:
        """Each seed's loss less its own live loss: seeds differ far more than methods do."""
        return [seed.losses[method][index] - seed.live for seed in self.seeds]

    def regrets(self, index: int) -> list[float]:
        """Tuned, less the one of live, EMA and BEMA that is best on average."""
        rivals = [[0.0] * len(self.seeds), self.gains("ema", index), self.gains("bema", index)]
        best = min(rivals, key=statistics.mean)
        return [a - b for a, b in zip(self.gains("tuned", index), best, strict=True)]

    def markdown(self) -> str:
        rows = [["update_freq", *METHODS.values(), "tuned − best of three", "median α"]]
        rows.append(["---"] * len(rows[0]))
        for index, frequency in enumerate(self.frequencies):
            cells = [*(self.gains(method, index) for method in METHODS), self.regrets(index)]
            alphas = [s.alphas[index] for s in self.seeds if s.alphas[index] is not None]
            alpha = f"{statistics.median(alphas):.2f}" if alphas else "live"
            rows.append([str(frequency), *map(_spread, cells), alpha])
        live = _spread([seed.live for seed in self.seeds]).lstrip("+")
        overall = _spread([seed.overall - seed.live for seed in self.seeds])
        head = (
            f"{self.title}. Live loss {live}. Loss less the live loss, as mean ± standard "
            f"deviation over {len(self.seeds)} seeds. Tuned over all averages: {overall}.\n"
        )
        return "\n".join([head, *(f"| {' | '.join(row)} |" for row in rows)])


def _deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):+.3f} ± {_deviation(values):.3f}"


def plot(settings: Sequence[Setting], path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(settings), 3.8), layout="constrained")
    panels = figure.subplots(1, len(settings), squeeze=False)[0]
    for axes, setting in zip(panels, settings, strict=True):
        axes.axhline(0, color="grey", linestyle=":", label="live")
        places = range(len(setting.frequencies))
        for method, label in METHODS.items():
            gains = [setting.gains(method, index) for index in places]
            style = {"color": "black", "linewidth": 2.2} if method == "tuned" else {"alpha": 0.85}
            means, spreads = [*map(statistics.mean, gains)], [*map(_deviation, gains)]
            axes.errorbar(places, means, spreads, marker="o", capsize=3, label=label, **style)
        # Up to the size of the best gain, so that one bad setting does not flatten the rest.
        low, high = axes.get_ylim()
        axes.set_ylim(low, min(high, abs(low)) if low < 0 else high)
        axes.set_xticks(places, map(str, setting.frequencies))
        axes.set(title=setting.title, xlabel="update_freq")
        axes.title.set_fontsize(10)
    panels[0].set_ylabel("loss − live loss (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=110)
