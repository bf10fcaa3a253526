"""The Hugging Face config of a `pretrain_gpt` run, from the `args` in its checkpoint."""

import warnings
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer import TransformerConfig

from scale_bema.engines.megatron import hf_guard, hf_model
from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_config import expert_layers, nearest_config
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export import megatron_tokenizer


class _UnvalidatedConfig(TransformerConfig):
    def __post_init__(self) -> None:
        """Megatron's own would demand the run's kernels and GPUs of this machine."""
        self.num_query_groups: int = self.num_query_groups or self.num_attention_heads
        self.moe_ffn_hidden_size: int = self.moe_ffn_hidden_size or self.ffn_hidden_size


def config_from_args(args: Namespace, iteration_folder: Path | None = None) -> Any:
    """What `hf_config="auto"` derived in the run. It needs no GPU and no process group.

    Without a tokenizer in `iteration_folder` or where the run had it, the config has the padded
    vocabulary and no token ids. Raises `InputError` if no class fits.
    """
    try:
        # The rotary modules put their tables on the current GPU, and YaRN caches a long one.
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
            mock.patch.object(YarnRotaryEmbedding, "_set_cos_sin_cache"),
            warnings.catch_warnings(action="ignore"),  # of missing kernels and process groups
        ):
            model = _model_without_layers(args)
            config = nearest_config(model, _vocabulary(args, iteration_folder))
            hf_model.check_same_function(config, model)
    except (AttributeError, ImportError, UnsupportedError) as error:
        raise InputError(
            f"This Python's megatron-core cannot map the run's flags: {error}"
        ) from error
    _check_tensors(Architecture.of(config), model.config)
    return config


def _model_without_layers(args: Namespace) -> SimpleNamespace:
    """The attributes of the run's GPTModel that a derived config depends on."""
    from megatron.training.argument_utils import core_transformer_config_from_args

    for flag in ("spec", "yaml_cfg", "multi_latent_attention", "heterogeneous_layers_config_path"):
        if value := getattr(args, flag):
            raise InputError(f"The run had {flag}={value!r}, so its layers are not known ones.")
    # These files only set the rounding, and need not be on this machine.
    recipes = dict.fromkeys(("te_precision_config_file", "kitchen_config_file"))
    config = core_transformer_config_from_args(
        Namespace(**vars(args) | recipes), _UnvalidatedConfig
    )
    hf_guard.check_settings(config)
    return SimpleNamespace(
        config=config,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rotary_scaling=args.use_rope_scaling,
        rotary_pos_emb=_rotary_of_args(args, config),
    )


def _rotary_of_args(args: Namespace, config: Any) -> Any:
    common = {"rotary_percent": args.rotary_percent, "rotary_base": args.rotary_base}
    if args.position_embedding_type == "yarn":
        names = [name for name in vars(config) if name.startswith("yarn_")]
        yarn = {name.removeprefix("yarn_"): getattr(config, name) for name in names}
        factor = yarn.pop("rotary_scaling_factor")
        return YarnRotaryEmbedding(config.kv_channels, scaling_factor=factor, **yarn, **common)
    return RotaryEmbedding(
        config.kv_channels,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        **common,
    )


def _vocabulary(args: Namespace, iteration_folder: Path | None) -> dict[str, int]:
    """Empty unless the tokenizer is on this machine. Nothing is downloaded."""
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

    found = None
    if args.tokenizer_type != "NullTokenizer":
        found = megatron_tokenizer.find(args, iteration_folder)
        if found is None:
            return {}
    local = {"tokenizer_model": found and str(found), "trust_remote_code": False}
    try:
        return megatron_tokenizer.vocabulary(build_tokenizer(Namespace(**vars(args) | local)))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot load the run's tokenizer from {found}: {error}") from error


def _check_tensors(wanted: Architecture, config: Any) -> None:
    """What a run learns from its model's tensors."""
    has_qkv_bias = config.add_bias_linear or config.add_qkv_bias
    if (wanted.qkv_bias, wanted.mlp_bias) != (has_qkv_bias, config.add_bias_linear):
        raise InputError(f"The run had biases that a {wanted.model_type} model lacks.")
    if wanted.experts and wanted.experts.layers != expert_layers(config):
        raise InputError(f"The run had dense layers, which a {wanted.model_type} model lacks.")
