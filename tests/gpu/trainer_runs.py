"""A program that makes many runs of the trainer for the price of one import.

Its argument is a JSON file that maps a log file to the flags of each launch that is to write it.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from scale_bema.provenance.manifest import global_rank
from tests.train.backends.megatron import runs

if __name__ == "__main__":
    for name, launches in json.loads(Path(sys.argv[1]).read_text()).items():
        with Path(f"{name}.{global_rank()}").open("w") as log, contextlib.redirect_stdout(log):
            try:
                runs.train(*launches)
            except Exception:
                traceback.print_exc(file=log)
                if dist.get_world_size() > 1:  # the others may be waiting for this rank
                    raise
    dist.destroy_process_group()
