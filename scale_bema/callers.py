"""Which library is calling, where it has no other way of saying so."""

import sys
import traceback


def called_by(module: str, function: str) -> bool:
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__") == module
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
