"""The study's results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import mean, stdev

from benchmarks.study.results import Cell


def losses(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        changes = [cell.changes(name) for name in ("standard", "power", "auto")]
        misses = ", ".join(cell.misses()) or "none"
        return [_title(cell), f"{mean(cell.live()):.3f}", *map(_spread, changes), misses]

    head = ["Run", "Live loss", "Standard BEMA", "Power average", "Auto", "Misses"]
    return _table(head, map(row, cells))


def decays(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        entries = [_title(cell)]
        for rival in (cell.cooldown_changes(), cell.decay_changes()):
            share = cell.share_of(rival)
            entries += [_spread(rival), "" if share is None else _minus(f"{share:.0%}")]
        return entries

    head = ["Run", "Cooldown", "Auto / cooldown", "Decay", "Auto / decay"]
    return _table(head, (row(cell) for cell in cells if cell.decayed))


def adapters(cells: Sequence[Cell]) -> str:
    names = "auto without γ = 3", "auto"
    own = (cell for cell in cells if names[0] in cell.runs[0]["loss"])
    rows = ([_title(cell), *(_spread(cell.changes(name)) for name in names)] for cell in own)
    return _table(["Run", "Without γ = 3", "With it"], rows)


def accuracies(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        names = "standard", "power", "auto", "by accuracy"
        changes = (cell.changes(name, "accuracy") for name in names)
        points = (_spread([100 * value for value in values], digits=1) for values in changes)
        return [_title(cell), f"{mean(cell.live('accuracy')):.1%}", *points]

    head = ["Run", "Live", "Standard BEMA", "Power average", "Auto by loss", "Auto by accuracy"]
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
