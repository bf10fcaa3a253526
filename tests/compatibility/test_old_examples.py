"""Release 0.1's four examples, unchanged, under the launchers that they name.

Every file in examples/ has a test of its own. So a copy runs here only once it differs from that
file, and each released example runs once in the suite either way.
"""

import re
import subprocess
import sys

import pytest

from tests import ROOT, SAMPLES
from tests.contract.suite import exported
from tests.ranks import free_port

pytestmark = pytest.mark.slow

TORCHRUN = "-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 2"
DEEPSPEED = "-m deepspeed.launcher.runner --num_gpus 2 --master_port {port}"

# The launcher, the arguments, the tensors in the export, and a bound on the average's loss.
EXAMPLES = {
    "deepspeed_loop.py": (DEEPSPEED, "--output_dir out", 4, 0.1),
    "fsdp2_loop.py": (TORCHRUN, "out", 4, 0.5),
    "megatron_loop.py": (TORCHRUN, "out/bema", 29, 4),
    "trainer_callback.py": ("", "out", 12, 4),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_trains_and_exports(name, tmp_path):
    released, current = SAMPLES / "examples-0.1" / name, ROOT / "examples" / name
    if current.exists() and current.read_bytes() == released.read_bytes():
        pytest.skip(f"examples/{name} is the same file, and its own test runs it")
    launcher, arguments, tensors, loss_bound = EXAMPLES[name]
    python = [sys.executable, *launcher.format(port=free_port()).split()]
    command = [*python, released, *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    losses = re.findall(r"^bema loss(?: at step \d+| after \d+ steps)?: (\S+)$", done.stdout, re.M)
    assert float(losses[-1]) < loss_bound
    assert len(exported(tmp_path / "out/bema")) == tensors
