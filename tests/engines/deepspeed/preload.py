"""Imported once by the parent of the ranks that run DeepSpeed."""

import logging
import os
import warnings

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # seconds of every engine's start otherwise
import peft  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import scale_bema.data.mapping  # a second of every first launch otherwise
import scale_bema.train.trainer  # noqa: F401
from scale_bema.engines.deepspeed import cpu

# Set where a run means to test another release than the environment's own.
assert deepspeed.__version__ == os.environ.get("SCALE_BEMA_TEST_DEEPSPEED", deepspeed.__version__)
cpu.prepare()
deepspeed.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "`torch.distributed", FutureWarning)
get_checkpoint_conversion_mapping("llama")
