"""Ranks with nvidia-resiliency-ext, which Megatron looks for as it is imported."""

import sys
from importlib import import_module

from tests.integrations.megatron_lm import NVRX

sys.path.append(str(NVRX))
import_module("scale_bema.pretrain_gpt.training")
