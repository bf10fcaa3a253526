"""Ranks with Transformer Engine's own Python, which Megatron looks for as it is imported.

Its constructors, state dicts and `FusedAdam` are real. `kernels` does the arithmetic.
"""

import enum
import os
import sys
import warnings
from functools import partial
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch

from tests.with_transformer_engine import WHEEL, fp8, kernels

DTYPES = """kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0
    kFloat4E2M1 kFloat8UE5M3"""
ATTENTION_BACKENDS = "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"
FORWARD_SCALES = """GEMM1_INPUT GEMM1_WEIGHT GEMM1_OUTPUT GEMM2_INPUT GEMM2_WEIGHT GEMM2_OUTPUT
    GEMM3_OUTPUT"""
BACKWARD_SCALES = "GRAD_OUTPUT1 GRAD_INPUT1 GRAD_OUTPUT2 GRAD_INPUT2 GRAD_OUTPUT3 GRAD_INPUT3"


class Missing(type):
    """A name in the compiled extension. It may be mentioned at import, but not called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))  # a member of an enum
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"No stand-in for transformer_engine_torch.{cls.__name__}.")


class Extension(ModuleType):
    # Transformer Engine checks the members of these two as it is imported.
    DType = enum.IntEnum("DType", DTYPES)
    NVTE_Fused_Attn_Backend = enum.IntEnum("NVTE_Fused_Attn_Backend", ATTENTION_BACKENDS)
    # These two index a layer's scales.
    FP8FwdTensors = enum.IntEnum("FP8FwdTensors", FORWARD_SCALES, start=0)
    FP8BwdTensors = enum.IntEnum("FP8BwdTensors", BACKWARD_SCALES, start=0)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        kernel = getattr(kernels, name, None) or getattr(fp8, name, None)
        setattr(self, name, kernel or Missing(name, (), {}))
        return getattr(self, name)


def import_transformer_engine():
    sys.path.append(str(WHEEL))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"  # so that it opens no CUDA library
    sys.modules["transformer_engine_torch"] = Extension("transformer_engine_torch")
    # The one module that needs ONNX, which only its own export calls.
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = MagicMock()
    with warnings.catch_warnings(action="ignore"):  # that it finds no compiled extension
        common = import_module("transformer_engine.common")
    common.load_framework_extension = lambda framework: None
    return import_module("transformer_engine.pytorch")


def replace_forward_passes(te):
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # the router then multiplies with torch
    te.RMSNorm.forward = kernels.rms_norm
    te.Linear.forward = kernels.linear
    te.LayerNormLinear.forward = kernels.layer_norm_linear
    te.GroupedLinear.forward = kernels.grouped_linear
    te.DotProductAttention.forward = kernels.causal_attention


def build_without_a_gpu():
    from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

    build = TransformerEngineBaseModule.__init__

    def build_as_with_a_gpu(*args, **kwargs):
        with patch("torch.cuda.is_available", return_value=True):
            build(*args, **kwargs)

    TransformerEngineBaseModule.__init__ = build_as_with_a_gpu
    torch.cuda.get_device_capability = lambda device=None: (9, 0)  # asked for grouped experts


def undo_fallbacks():
    """Our patches for a CPU assume that there is no Transformer Engine."""
    from megatron.core import utils
    from megatron.core.optimizer import optimizer_config

    from scale_bema.pretrain_gpt import cpu

    optimizer_config.is_te_min_version = utils.is_te_min_version  # or it stores no remainders
    cpu.patch_pretrain = partial(cpu.patch_pretrain, transformer_engine=True)


replace_forward_passes(import_transformer_engine())
build_without_a_gpu()
import_module("tests.engines.megatron.preload")
undo_fallbacks()
fp8.allow_without_a_gpu()
