"""Imported once by the parent of the ranks that run Lightning."""

import lightning  # noqa: F401

from scale_bema.engines.deepspeed import cpu

cpu.prepare()
