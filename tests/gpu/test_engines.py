"""The trainer on the machine's GPUs, under NCCL: a stop, a resume in another layout, and swaps."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests import ROOT
from tests.train.runs import curve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CONFIGS = ROOT / "configs/deepspeed"


def train(folder, *flags):
    ranks = min(2, torch.cuda.device_count())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    run = ["--bema.update_freq=2", "--steps=8", "--global_batch_size=4", f"--output_dir={folder}"]
    command = [*torchrun, f"--nproc_per_node={ranks}", "-m", "scale_bema.train", *run, *flags]
    subprocess.run([*command, "--data.max_eval_examples=8"], check=True, timeout=900)


@pytest.mark.parametrize(
    ("engine", "first", "second"),
    [
        ("deepspeed", "--zero_stage=3", "--zero_stage=2"),
        ("deepspeed", f"--deepspeed_config={CONFIGS}/zero3_offload.json", "--zero_stage=3"),
        ("megatron", "--bema.offload=theta0", "--bema.offload=all"),
    ],
)
def test_a_resumed_run_ends_like_an_uninterrupted_one(engine, first, second, tmp_path):
    if not find_spec(engine):
        pytest.skip(f"needs {engine}")
    common = [f"--engine={engine}", "--precision=bf16"]
    train(tmp_path / "whole", *common, first)
    train(tmp_path / "parts", *common, first, "--exit_after_steps=5", "--eval_every=2")
    train(tmp_path / "parts", *common, second)
    for tag in ("eval/live/loss", "eval/ema/loss", "eval/bema/loss"):
        whole, parts = (curve(tmp_path / name, tag)[8] for name in ("whole", "parts"))
        assert parts == pytest.approx(whole, abs=0.03), tag
