"""Starting DeepSpeed ranks, without importing DeepSpeed in pytest's own process."""

from functools import partial

from tests.ranks import run_ranks

on_ranks = partial(run_ranks, preload="tests.engines.deepspeed.preload")


def job(kind, *args, **kwargs):
    from tests.engines.deepspeed import jobs

    return getattr(jobs, kind)(*args, **kwargs)


def build(kind, *args, **kwargs):
    """A function that makes one of `jobs` on a rank."""
    return partial(job, kind, *args, **kwargs)
