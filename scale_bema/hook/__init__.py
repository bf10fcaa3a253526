"""The hook that users hold: `attach`, and the `BEMA` object that it returns."""

from scale_bema.hook.bema import BEMA, attach

__all__ = ["BEMA", "attach"]
