"""The averaging methods. A new one is a file in this folder and an entry in `AVERAGES`."""

from scale_bema.averaging.methods.base import Method
from scale_bema.averaging.methods.bema import BEMA
from scale_bema.averaging.methods.dema import DEMA
from scale_bema.averaging.methods.ema import EMA
from scale_bema.averaging.methods.ouema import OUEMA
from scale_bema.averaging.methods.power import Power

AVERAGES: dict[str, type[Method]] = {kind.name: kind for kind in (BEMA, EMA, OUEMA, DEMA, Power)}

METHODS: dict[str, tuple[type[Method], ...]] = {
    "auto": (Power, BEMA),
    **{name: (kind,) for name, kind in AVERAGES.items()},
}
"""The averages that each `method` keeps. Until `tune` has fitted a mix, a read gives the first."""

WEIGHTS = (*AVERAGES, "standard", "live")
"""What can be swapped in or exported, if the run keeps it."""
