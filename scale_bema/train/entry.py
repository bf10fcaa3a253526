"""The trainer as a program: flags in, exit status out."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from scale_bema.errors import ScaleBemaError
from scale_bema.provenance.launch import global_rank
from scale_bema.train.preemption import StopSignals


def main(argv: Sequence[str] | None = None) -> None:
    with StopSignals() as signals:  # before the slow imports, during which one may already come
        try:
            from scale_bema.train.config import parse_config

            config = parse_config(sys.argv[1:] if argv is None else argv)

            import torch.distributed as dist

            from scale_bema.train.run import train

            train(config, signals)
            dist.destroy_process_group()
        except ScaleBemaError as error:
            if global_rank() != 0:
                # Usually every rank has the same error. Rank 0 prints it and the launcher ends
                # the rest; a rank that is still here afterwards was alone with it.
                time.sleep(5)
            print(f"error: {error}", file=sys.stderr)
            _exit(2)
        except Exception as error:
            # torch has no error class for the host's memory.
            if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                advice = "Lower micro_batch_size, global_batch_size or data.max_length"
                print(f"error: The host is out of memory. {advice}. {error}", file=sys.stderr)
                _exit(2)
            traceback.print_exc()
            _exit(1)


def _exit(status: int) -> NoReturn:
    """Leave without clean-up, which could wait for ranks that are stuck in a collective."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
