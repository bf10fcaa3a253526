"""Imported once by the parent of the ranks that run DeepSpeed."""

import logging

import deepspeed
import peft  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from scale_bema.engines.deepspeed import cpu

cpu.prepare()
deepspeed.logger.setLevel(logging.ERROR)
