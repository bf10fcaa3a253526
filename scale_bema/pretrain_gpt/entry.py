"""The entry point: it checks what it can before the slow imports, and prints each error once."""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from importlib import metadata

from packaging.version import Version

from scale_bema.errors import ScaleBemaError, UnsupportedError
from scale_bema.parallel import lock
from scale_bema.provenance.manifest import global_rank


def main() -> None:
    inherited = set(multiprocessing.active_children())  # a fork copies its parent's list
    try:
        check_megatron()
        set_cuda_connections(sys.argv[1:])  # before CUDA starts, which an import may cause

        from scale_bema.pretrain_gpt import flags

        options = flags.callback_options(sys.argv[1:])

        from scale_bema.pretrain_gpt.training import run

        run(options)
    except ScaleBemaError as error:
        if global_rank() != 0:
            time.sleep(5)  # rank 0 usually has the same error, and the launcher then ends this one
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        for worker in set(multiprocessing.active_children()) - inherited:
            worker.kill()  # the workers of --async-save would outlive this process
        lock.release_all()
        os._exit(2)  # a clean exit could wait for ranks that are inside a collective
    except Exception as error:
        # Python would keep the traceback, and with it the data loaders. It would then wait for ever
        # on their workers, which ignore SIGTERM under --exit-signal-handler.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def set_cuda_connections(argv: Sequence[str]) -> None:
    """Set CUDA_DEVICE_MAX_CONNECTIONS=1 where Megatron demands it, unless the user has set it.

    That is under tensor and context parallelism, unless a feature needs several connections.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--tensor-model-parallel-size", "--context-parallel-size"):
        parser.add_argument(flag, type=int, default=1)
    parser.add_argument("--pipeline-model-parallel-comm-backend", dest="backend")
    need_several = (
        "--use-torch-fsdp2",
        "--use-megatron-fsdp",
        "--overlap-moe-expert-parallel-comm",
    )
    args, others = parser.parse_known_args(argv)
    overlaps = args.tensor_model_parallel_size > 1 or args.context_parallel_size > 1
    if overlaps and args.backend != "ucc" and not {*need_several} & {*others}:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def check_megatron() -> None:
    try:
        found = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or Version(found).release < (0, 21):
        raise UnsupportedError(
            f"pretrain_gpt needs megatron-core 0.21, and this Python has {found or 'none'}. Under "
            f"Python 3.12 or later, run: pip install 'megatron-core>=0.21,<0.22' triton"
        )
