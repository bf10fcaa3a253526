"""Which library is calling, where it has no other way of saying so."""

import sys
import traceback
from types import FrameType


def called_by(module: str, function: str) -> FrameType | None:
    """That function's frame, if it is among the callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame
    return None
