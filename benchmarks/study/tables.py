"""The study's results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import mean, stdev

from benchmarks.study.results import GAMMAS, Cell


def losses(cells: Sequence[Cell], gamma: int) -> str:
    def row(cell: Cell) -> list[str]:
        changes = [cell.changes(name) for name in ("BEMA", f"power {gamma}", f"tuned {gamma}")]
        misses = ", ".join(cell.misses(gamma)) or "none"
        return [_title(cell), f"{mean(cell.live()):.3f}", *map(_spread, changes), misses]

    return _table(["Run", "Live loss", "BEMA", "Power", "Tuned", "Misses"], map(row, cells))


def decays(cells: Sequence[Cell], gamma: int) -> str:
    def row(cell: Cell) -> list[str]:
        entries = [_title(cell)]
        for rival in (cell.decay_changes(), cell.cooldown_changes()):
            share = cell.tuned_share(gamma, rival)
            entries += [_spread(rival), "" if share is None else _minus(f"{share:.0%}")]
        return entries

    head = ["Run", "Decay", "Tuned / decay", "Cooldown", "Tuned / cooldown"]
    return _table(head, (row(cell) for cell in cells if cell.decayed))


def gammas(cells: Sequence[Cell]) -> str:
    """Each entry is the untuned power average, then the tuned weights, then the missed targets."""

    def entry(cell: Cell, gamma: int) -> str:
        power, tuned = (mean(cell.changes(f"{name} {gamma}")) for name in ("power", "tuned"))
        misses = ", ".join(cell.misses(gamma))
        return _minus(f"{power:+.3f} / {tuned:+.3f}") + (f" ({misses})" if misses else "")

    rows = ([_title(cell), *(entry(cell, gamma) for gamma in GAMMAS)] for cell in cells)
    return _table(["Run", *(f"γ = {gamma}" for gamma in GAMMAS)], rows)


def accuracies(cells: Sequence[Cell], gamma: int) -> str:
    def row(cell: Cell) -> list[str]:
        names = ("BEMA", f"power {gamma}", f"tuned {gamma}", f"by accuracy {gamma}")
        changes = [*(cell.changes(n, "accuracy") for n in names), cell.decay_changes("accuracy")]
        points = (_spread([100 * value for value in values], digits=1) for values in changes)
        return [_title(cell), f"{mean(cell.live('accuracy')):.1%}", *points]

    head = ["Run", "Live", "BEMA", "Power", "Tuned by loss", "Tuned by accuracy", "Decay"]
    return _table(head, (row(cell) for cell in cells if "accuracy" in cell.runs[0]))


def _title(cell: Cell) -> str:
    return f"{cell.task}, {cell.schedule}"


def _spread(values: Sequence[float], digits: int = 3) -> str:
    if not values:
        return ""
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return _minus(f"{mean(values):+.{digits}f}{deviation}")


def _minus(text: str) -> str:
    return text.replace("-", "−")


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
