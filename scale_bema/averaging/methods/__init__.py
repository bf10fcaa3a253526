"""The averaging methods. A new one is a file in this folder and an entry in `METHODS`."""

from scale_bema.averaging.methods.base import Method
from scale_bema.averaging.methods.bema import BEMA
from scale_bema.averaging.methods.dema import DEMA
from scale_bema.averaging.methods.ema import EMA
from scale_bema.averaging.methods.ouema import OUEMA
from scale_bema.averaging.methods.power import Power

METHODS: dict[str, type[Method]] = {kind.name: kind for kind in (BEMA, EMA, OUEMA, DEMA, Power)}

WEIGHTS = (*METHODS, "live")
"""What can be swapped in or exported, if the run keeps it."""
