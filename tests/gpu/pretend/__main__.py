import argparse
import os
import sys
from pathlib import Path

from tests import ROOT
from tests.gpu import pretend

parser = argparse.ArgumentParser("python -m tests.gpu.pretend", description=pretend.__doc__)
parser.add_argument("--gpus", type=int, default=1, choices=range(1, 9))
parser.add_argument("command", nargs=argparse.PARSER)
args = parser.parse_args()

# Beside a CPU build of torch, `make setup` keeps triton in a folder of its own.
paths = [Path(__file__).with_name("site"), ROOT, os.getenv("PYTHONPATH"), f"{sys.prefix}/triton"]
os.environ.update(
    PRETEND_GPUS=str(args.gpus),
    PYTHONPATH=os.pathsep.join(str(path) for path in paths if path),
    SCALE_BEMA_TEST_GPU="1",
    DS_ACCELERATOR="cuda",
    TRITON_INTERPRET="1",
    # The compilers would see through the tags.
    TORCHDYNAMO_DISABLE="1",
    PYTORCH_JIT="0",
)
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.execvp(args.command[0], args.command)
