"""What the hook costs your own job. Start it like the job, with any script in launch/:

    benchmarks/overhead.py --report_dir DIR <the trainer's flags, or Megatron's>

Flags with --train-iters or --train-samples are Megatron's, as for launch/pretrain_gpt.py. --bema is
assumed. The job trains in blocks of steps, with and without the hook in turns, and leaves the run's
own folder alone. `python -m benchmarks.scaling.report DIR` puts all launches together.
"""

import argparse
import json
import os
import secrets
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

# A launcher starts this file as a script, which puts only its own folder on the path.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scale_bema.errors import InputError, ScaleBemaError
from scale_bema.pretrain_gpt import entry
from scale_bema.provenance import redact
from scale_bema.provenance.manifest import global_rank

MEGATRON_LENGTH_FLAGS = ("--train-iters", "--train-samples")


def positive_int(text: str) -> int:
    if not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"must be from 1 to 10,000, not {text}")
    return int(text)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """The benchmark's options, and the job's flags."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--report_dir", type=Path, required=True, help="a folder that all ranks see")
    add(
        "--pairs",
        type=positive_int,
        default=4,
        help="pairs of blocks, one with the hook and one without (%(default)s)",
    )
    add("--block_steps", type=positive_int, default=8, help="timed steps in a block (%(default)s)")
    add(
        "--repeats",
        type=positive_int,
        default=3,
        help="how often to time a swap, a save and an export (%(default)s)",
    )
    add("--label", help="the job's name in the report (its engine and model)")
    return parser.parse_known_args()


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to --report_dir {folder}: {error.strerror}.") from error


def measure(options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    """Each kind of job imports only its own libraries."""
    if any(flag.partition("=")[0] in MEGATRON_LENGTH_FLAGS for flag in flags):
        entry.check_megatron()
        entry.set_cuda_connections(flags)  # before CUDA starts, which an import may cause
        from benchmarks.scaling import megatron_job

        return megatron_job.measure(options, flags)
    from benchmarks.scaling import trainer_job

    return trainer_job.measure(options, flags)


def write(result: dict[str, Any], folder: Path) -> None:
    from benchmarks.scaling import report

    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    path = folder / report.FILE_NAME.format(name)
    with path.open("x") as file:
        json.dump({"version": report.VERSION, **result}, file, indent=1)
    print(f"\n{report.tables([result])}\n\nEvery reading: {path}", flush=True)


def main() -> None:
    options, flags = parse_arguments()
    try:
        check_writable(options.report_dir)
        result = measure(options, flags)
    except ScaleBemaError as error:
        if global_rank() != 0:
            time.sleep(5)  # rank 0 usually has the same error, and the launcher then ends this one
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # a clean exit could wait for ranks that are inside a collective
    except Exception:
        traceback.print_exc()
        os._exit(1)
    if global_rank() == 0:
        write(result | {"flags": redact(flags)}, options.report_dir)


if __name__ == "__main__":
    main()
