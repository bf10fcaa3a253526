"""Imported once by the process that the test ranks are forked from."""

from importlib.metadata import version

from transformers import AutoTokenizer, LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401

import scale_bema.train.config
import scale_bema.train.trainer
from scale_bema.engines.megatron import cpu
from scale_bema.train.backends.megatron import backend  # noqa: F401
from tests.engines.megatron import jobs  # noqa: F401

cpu.patch_if_no_gpu()
if version("megatron-core") >= "0.21":
    import scale_bema.pretrain_gpt.training  # noqa: F401
