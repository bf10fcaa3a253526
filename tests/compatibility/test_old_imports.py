"""Every import in release 0.1's README, docs and examples, in an interpreter that starts fresh."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from tests import ROOT

pytestmark = pytest.mark.slow

WITHOUT_AN_ENGINE = """
from scale_bema import BEMACallback, BEMAConfig, ScaleBemaError, attach
from scale_bema.batches import Example, GlobalBatch
from scale_bema.callback import BEMACallback
from scale_bema.data import DataConfig, Order, load_data
from scale_bema.data.embedded import embedded_texts, embedded_tokenizer
from scale_bema.metrics import MetricLogger, mfu, read_attempts
from scale_bema.parallel.layout import Layout
from scale_bema.provenance import redact, take_snapshot
from scale_bema.train import main
"""
DEEPSPEED = """
from scale_bema.engines.deepspeed import cpu
from scale_bema.engines.deepspeed.cpu import prepare
"""
MEGATRON = "from scale_bema.engines.megatron.cpu import patch_if_no_gpu"
MEGATRON_CALLBACK = """
from scale_bema.engines.megatron.callback import MegatronBEMACallback
from scale_bema.integrations import megatron_lm
assert MegatronBEMACallback is megatron_lm.MegatronBEMACallback
"""
HAS_CALLBACKS = Version(version("megatron-core")) >= Version("0.20")

# The libraries are imported before warnings become errors, because they have warnings of their own.
CASES = {
    "no-engine": ("from transformers import Trainer", WITHOUT_AN_ENGINE),
    "deepspeed": ("import deepspeed", DEEPSPEED),
    "megatron": (
        ("import megatron.training.training", MEGATRON + MEGATRON_CALLBACK)
        if HAS_CALLBACKS
        else ("", MEGATRON)
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_imports_without_a_warning(case):
    libraries, imports = CASES[case]
    program = f"{libraries}\nimport warnings\nwarnings.simplefilter('error')\n{imports}"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
