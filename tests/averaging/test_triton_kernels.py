"""The Triton kernels without a GPU."""

import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from scale_bema.averaging.kernels import why_not_fused
from tests import ROOT

# `make setup` keeps triton apart, so that the engines are tested as a CPU user installs them.
APART = str(Path(sys.prefix, "triton"))


@pytest.mark.slow
@pytest.mark.skipif(not PathFinder.find_spec("triton", [*sys.path, APART]), reason="no triton")
@pytest.mark.parametrize(("case", "interpreted"), [("cpu", "1"), ("compile", "0")])
def test_the_kernels(case, interpreted, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.averaging.kernel_cases", case],
        cwd=ROOT,
        env=env | {"PYTHONPATH": APART},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "passed\n", done.stderr


def test_a_cpu_takes_the_torch_path():
    assert "need a CUDA device" in why_not_fused("cpu")
