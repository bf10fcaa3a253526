import re
import subprocess
import sys

import pytest
from torch import nn

from tests import ROOT
from tests.contract.suite import exported

EXAMPLE = ROOT / "examples" / "fsdp2_loop.py"


@pytest.mark.slow
def test_the_fsdp2_example_runs_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local_addr=127.0.0.1", "--nproc_per_node=2"]
    run = subprocess.run(
        [*launcher, *options, EXAMPLE, tmp_path], capture_output=True, text=True, timeout=180
    )
    assert run.returncode == 0, run.stderr
    losses = dict(re.findall(r"(\w+) loss: (\S+)", run.stdout))
    assert float(losses["bema"]) < float(losses["live"])
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    model.load_state_dict(exported(tmp_path / "bema"))
