"""Ranks with Megatron imported and patched. pytest's own process stays as it is."""

from functools import partial

from tests.ranks import run_ranks

launch = partial(run_ranks, preload="tests.engines.megatron.preload")
