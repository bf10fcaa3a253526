"""The skips that a run of the tests allows. `conftest.py` turns any other skip into a failure.

A test may skip only if another leg of CI runs it, or if the machine lacks what it needs. With
`--fail-on-skip`, which those other legs pass, even these skips fail.
"""

import sys
from pathlib import Path
from typing import NamedTuple


class Skip(NamedTuple):
    tests: str
    """How the ids of the tests start."""
    reason: str
    """A regular expression for the start of the reason that they give."""
    instead: str
    """Where they do run."""
    allowed: bool = True
    """Whether the skip is allowed on this machine."""


_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FLAGS = set(_CPU_INFO.read_text().split()) if _CPU_INFO.exists() else set()
_LINUX = sys.platform == "linux"
# Python 3.11 gets Megatron-Core 0.16, and later ones get 0.21.
_NEW_MEGATRON = sys.version_info >= (3, 12)

_NEEDS_NEW_MEGATRON = r"needs (Megatron|megatron-core) 0\.2[01]"

EXPECTED_SKIPS = [
    # Another leg runs these.
    Skip("tests/gpu/", "needs a GPU", "make test-pretend"),
    Skip("tests/engines/deepspeed/test_nvme.py", "DeepSpeed compiles its I/O", "make test-nvme"),
    Skip("tests/engines/torch/test_swaps.py", "needs a newer torch", "make test-newest"),
    Skip("tests/with_transformer_engine/", "needs the environment of", "make test-megatron"),
    Skip("tests/integrations/megatron_lm/", "needs nvidia-resiliency-ext", "make test-megatron"),
    *(
        Skip(tests, _NEEDS_NEW_MEGATRON, "make test-megatron", allowed=not _NEW_MEGATRON)
        for tests in (
            "tests/benchmarks/test_all.py::test_constant_rate",
            "tests/benchmarks/test_all.py::test_overhead_with_megatrons_flags",
            "tests/integrations/megatron_lm/",
            "tests/posthoc/test_megatron.py",
            "tests/train/backends/megatron/",
        )
    ),
    *(
        Skip(tests, reason, "make test, on Python 3.11", allowed=_NEW_MEGATRON)
        for tests, reason in (
            ("tests/engines/megatron/", r"0\.21 refuses it"),
            ("tests/integrations/megatron_lm/", r"needs megatron-core before 0\.20"),
            ("tests/train/backends/megatron/", "(DeepSpeed|deepspeed) is not installed"),
        )
    ),
    # The machine lacks what these need. On a CPU that could run the C kernels, a skip of their
    # tests means that they did not compile.
    Skip(
        "tests/averaging/",
        "needs x86-64",
        "on an x86-64 CPU with AVX2 and FMA",
        allowed=not _CPU_FLAGS.issuperset({"avx2", "fma"}),
    ),
    Skip("tests/averaging/", "no triton", "on Linux", allowed=not _LINUX),
    Skip("tests/data/", "reads /proc", "on Linux", allowed=not _LINUX),
    # These two reasons come from probes of the machine, in benchmarks/scaling/local_hosts.py.
    Skip("tests/benchmarks/", "local hosts need", "as root, with iproute2 and network namespaces"),
    Skip("tests/benchmarks/", "a launch with slurm needs", "where Slurm and MUNGE are installed"),
]
