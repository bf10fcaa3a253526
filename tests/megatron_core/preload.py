"""Imported once by the process that the test ranks are forked from."""

from scale_bema.engines.megatron import cpu, learner  # noqa: F401
from tests.megatron_core import jobs  # noqa: F401

cpu.patch_if_no_gpu()
