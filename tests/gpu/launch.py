"""NCCL ranks, one for each card. An engine takes long to import, so a launch runs many cases."""

import gc
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankFailed, run_ranks

# Importing an engine may start CUDA, which a forked process then cannot use.
on_gpus = partial(run_ranks, preload="torch")


def _run_cases(cases, folder):
    failures = {}
    for name, case in cases.items():
        # The engines collect garbage often, and need not walk what the earlier cases imported.
        gc.collect()
        gc.freeze()
        try:
            case(folder / name)
        except (Exception, pytest.fail.Exception) as error:
            if dist.get_world_size() > 1:  # the others may be in a collective
                raise RuntimeError(f"The case {name} failed.") from error
            failures[name] = traceback.format_exc()
    return failures


def failures_of(cases, folder):
    """Call each `case(folder)` on one or two cards. Returns tracebacks by the case's name."""
    try:
        return on_gpus(min(2, torch.cuda.device_count()), _run_cases, cases, folder)[0]
    except RankFailed as failure:
        return dict.fromkeys(cases, str(failure))
