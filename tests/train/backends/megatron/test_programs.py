"""The commands that the docs show, under the real launcher."""

import re
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests import ROOT
from tests.train.backends.megatron import runs

pytestmark = pytest.mark.slow


def python(*words):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def torchrun(ranks, *words):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1"
    return python(*launcher, "--nproc_per_node", ranks, *words)


def test_the_example_loop(tmp_path):
    output = torchrun(2, "examples/megatron_loop.py", tmp_path / "bema")
    losses = dict(re.findall(r"(\w+) loss after 30 steps: (.*)", output))
    assert max(float(losses["live"]), float(losses["bema"])) < float(losses["ema"]) < 4
    embedding = load_file(tmp_path / "bema/model.safetensors")["embedding.word_embeddings.weight"]
    assert embedding.shape == (64, 32)


def test_the_shipped_config_and_its_exports(tmp_path):
    config = "--config", "configs/megatron/tp2_pp2.yaml", "--data.max_eval_examples", 4
    torchrun(4, "launch/train.py", *config, "--bema", "--steps", 6, "--output_dir", tmp_path)
    losses = runs.logged(tmp_path, "train/loss")
    assert losses[-1] < losses[0] - 1
    checked = python("benchmarks/held_out_loss.py", tmp_path, "--tolerance", 1e-5)
    assert [line.split(":")[0] for line in checked.splitlines()[-2:]] == ["model/", "bema/"]
