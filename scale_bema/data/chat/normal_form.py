"""One form for nested values, whichever file format they have been through.

Arrow, and so every file that `datasets` writes, gives all objects in one place of a column the
same keys in the same order, with nulls for those they lacked. It also turns 3 into 3.0 if another
row has a float there. What the values were cannot be told afterwards, so those of every format are
brought to a form that does not depend on it.
"""

from collections import defaultdict
from typing import Any


class NormalForm:
    """What one place in a source's rows holds. It must see all rows before it rewrites any."""

    def __init__(self) -> None:
        # The places within: an object's keys, and None for a list's items.
        self._places: dict[str | None, NormalForm] = defaultdict(NormalForm)
        self._order: dict[str, int] = {}
        self._has_float = self._has_fraction = False

    def see(self, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self._order.setdefault(key, len(self._order))
                self._places[key].see(item)
        elif isinstance(value, list):
            for item in value:
                self._places[None].see(item)
        elif isinstance(value, float):
            self._has_float = True
            self._has_fraction |= not value.is_integer()

    def rewrite(self, value: Any) -> Any:
        """Without nulls, with keys in the order of their first use, and one spelling a number."""
        if isinstance(value, dict):
            keys = sorted(value, key=self._order.__getitem__)
            return {k: self._places[k].rewrite(value[k]) for k in keys if value[k] is not None}
        if isinstance(value, list):
            return [self._places[None].rewrite(item) for item in value]
        # A float holds whole numbers exactly only up to 2^53.
        if self._has_float and type(value) in (int, float) and abs(value) < 2**53 and not value % 1:
            return int(value) if self._has_fraction else float(value)
        return value
