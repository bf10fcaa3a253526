"""A rank that joins its job and writes what it found: whoami.py FOLDER [ARGUMENTS...]"""

import json
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from scale_bema.parallel import launch, ranks

kind = launch.launcher(os.environ)
launch.start(timedelta(seconds=60))
found = {
    "launcher": kind,
    "host": socket.gethostname(),
    "local_rank": int(os.environ["LOCAL_RANK"]),
    "sum": ranks.all_reduce_sum([ranks.rank() + 1])[0],
    "arguments": sys.argv[2:],
    "environment": dict(os.environ),
    "folder": str(Path.cwd()),
}
Path(sys.argv[1], f"{ranks.rank()}.json").write_text(json.dumps(found))
dist.destroy_process_group()
