"""The adapter for DeepSpeed.

`placement` says where a module's tensors lie in the whole model, and `partitions` how each of
DeepSpeed's optimizers divides them among the data-parallel ranks. `zero3` writes to stage 3's
partitions, and `cpu` lets DeepSpeed train without a GPU.
"""

import deepspeed
from packaging.version import Version


def release() -> tuple[int, ...]:
    """DeepSpeed's version, for comparisons such as `release() < (0, 19)`."""
    return Version(deepspeed.__version__).release
