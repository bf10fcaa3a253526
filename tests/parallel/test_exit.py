import subprocess
import sys

import pytest

# The callback keeps a thread of gloo's in Python after the collective, as freeing its tensors does.
JOB = """
import os, sys, time
import torch, torch.distributed as dist
from scale_bema.parallel import ranks

def linger(_):
    time.sleep(0.01)
    print("done", flush=True)

rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
ranks.all_reduce_sum([1])
work = dist.all_reduce(torch.ones(1), async_op=True)
work.get_future().then(linger)
work.wait()
"""


@pytest.mark.slow
def test_gloo_finishes_before_python_shuts_down(tmp_path):
    command = [sys.executable, "-c", JOB, (tmp_path / "store").as_uri()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stdout.count("done")) == (0, 2), run.stderr
