"""Imported once by the parent of the ranks that run DeepSpeed."""

import logging
import warnings

import deepspeed
import peft  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

import scale_bema.train.run  # noqa: F401
from scale_bema.engines.deepspeed import cpu

cpu.prepare()
deepspeed.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "`torch.distributed", FutureWarning)
