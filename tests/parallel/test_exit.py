import subprocess
import sys

import pytest

# The callback keeps a thread of gloo's in Python after the collective, as freeing its tensors does.
JOB = """
import os, sys, threading, time
import torch, torch.distributed as dist
from scale_bema.parallel import ranks

def linger(_):
    ended.set()
    time.sleep(0.1)

rank, ended = int(os.fork() == 0), threading.Event()
store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
ranks.all_reduce_sum([1])
if rank == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
    store.set("waiting", "yes")
    ended.wait()
else:
    store.wait(["waiting"])
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
def test_gloo_finishes_before_python_shuts_down(tmp_path):
    command = [sys.executable, "-c", JOB, tmp_path / "store"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
