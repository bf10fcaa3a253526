"""`tuning.json`: which weights a run's tuning tried, and which won."""

from collections.abc import Mapping
from typing import Any

FILE_NAME = "tuning.json"
VERSION = 1


def describe(trial: Mapping[str, Any]) -> str:
    """A trial's weights in words."""
    if trial["weights"] == "live":
        return "the live weights"
    words = trial["weights"].upper()
    if trial["weights"] == "bema":
        words = f"BEMA at α = {trial['alpha']:.3g}" if trial["searched"] else "standard BEMA"
    return words if trial["average"] is None else f"{words} of the average {trial['average']}"
