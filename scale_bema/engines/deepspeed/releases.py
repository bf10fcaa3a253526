"""The releases of DeepSpeed whose private names the adapter is known to read correctly."""

import deepspeed
from packaging.version import Version

from scale_bema.errors import UnsupportedError

TESTED = "scale_bema is tested with DeepSpeed 0.18 to 0.20"


def release() -> tuple[int, ...]:
    return Version(deepspeed.__version__).release


def check_tested() -> None:
    if not (0, 18) <= release() < (0, 21):
        raise UnsupportedError(
            f"{TESTED}, and this is {deepspeed.__version__}. The hook reads names that are private "
            f"to DeepSpeed, so the average could be wrong. Install 'deepspeed>=0.18,<0.21'."
        )
