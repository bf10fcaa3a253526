"""Reading and editing a model folder's JSON files, above all so that Transformers 4.57 reads them.

Version 4 ignores the keys that version 5 has renamed, and takes defaults without a warning.
Version 5 reads both spellings, but has no function that writes the old one. Version 4 cannot
read the config of CSM or LightGlue in either spelling.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

# By model type, version 4's keys for RoPE's θ, its partial factor, and θ in sliding-window layers.
_USUAL_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", None)
_ROPE_KEYS = {
    "gpt_neox": ("rotary_emb_base", "rotary_pct", None),
    "gpt_neox_japanese": ("rotary_emb_base", "rotary_pct", None),
    "gemma3_text": ("rope_theta", None, "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", None, "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", None, "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", None, "local_rope_theta"),
    "olmo3": ("rope_theta", None, None),
    "sam2_video": ("memory_attention_rope_theta", None, None),
    "edgetam_video": ("memory_attention_rope_theta", None, None),
}
# In version 4, these models refuse a `rope_scaling` that has more than `type` and its factors.
_STRICT_SCALING = ("phi3", "phi4_multimodal", "chameleon", "fuyu", "olmo", "olmo2")
_STRICT_ROPE_TYPES = ("linear", "dynamic", "longrope")
_LAYER_TYPE_KEYS = {
    "granitemoehybrid": "layer_types",
    "zamba": "layers_block_type",
    "zamba2": "layers_block_type",
}
_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
# Version 4's keys in XLM and VipLLaVA, which version 5 renames and no longer declares.
_UNDECLARED_KEYS = ("bos_index", "eos_index", "pad_index", "vision_feature_layers")
# DBRX refuses any other key in these sub-configs.
_DBRX_PREFIXES = {
    "attn_config": ("attn_", "clip_qkv", "kv_n_heads"),
    "ffn_config": ("ffn_", "moe_"),
}


def settings_in(path: Path) -> dict[str, Any]:
    """A JSON file's settings. Empty if it is absent or holds no object, so `edited` skips it."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


@contextmanager
def edited(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's settings, and write them back if the block changed them."""
    before = settings_in(path)
    yield (after := copy.deepcopy(before))
    if before and after != before:
        path.write_text(json.dumps(after, indent=2) + "\n")


def token_ids(setting: int | list[int] | None) -> list[int]:
    """A setting such as `eos_token_id` may be one id, several or none."""
    return [setting] if isinstance(setting, int) else list(setting or ())


def add_version4_settings(folder: Path) -> None:
    """Edit the configs that version 5 wrote to `folder`, so that both versions read them."""
    with edited(folder / "config.json") as config:
        config |= _for_version4(config)
        if "transformers_version" in config:
            _add_declared_keys(config)
    with edited(folder / "tokenizer_config.json") as settings:
        amended = version4_tokenizer_settings(settings)
        settings.clear()
        settings |= amended


def _for_version4(value: Any) -> Any:
    """Add version 4's keys to a config, and recursively to its sub-configs."""
    if isinstance(value, list):
        return [*map(_for_version4, value)]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how version 5 writes an infinity
        return float(value["__float__"])
    config = {key: _for_version4(inner) for key, inner in value.items()}
    model_type = str(config.get("model_type"))
    if isinstance(rope := config.get("rope_parameters"), dict):
        config |= _rope_settings(model_type, rope)
        if model_type == "dbrx":
            for name, prefixes in _DBRX_PREFIXES.items():
                config[name] = {k: v for k, v in config[name].items() if k.startswith(prefixes)}
            config["attn_config"]["rope_theta"] = rope["rope_theta"]
    if (key := _LAYER_TYPE_KEYS.get(model_type)) and config.get(key):
        config[key] = [_LAYER_TYPES.get(kind, kind) for kind in config[key]]
    # Version 5 marks every T5 as tied, which version 4 takes as a cue to scale the output too.
    if config.get("scale_decoder_outputs") is False or model_type in ("mt5", "umt5"):
        config["tie_word_embeddings"] = False
    # Version 4 reads the tie from `text_config`, where version 5 leaves a default or nothing.
    tied, text = config.get("tie_word_embeddings"), config.get("text_config")
    if tied is not None and isinstance(text, dict):
        text["tie_word_embeddings"] = tied and text.get("tie_word_embeddings", True)
    return config


def _rope_settings(model_type: str, rope: Settings) -> Settings:
    """Version 4's keys for version 5's `rope_parameters`."""
    sliding = rope.get("sliding_attention") or {}
    if model_type in _ROPE_KEYS:
        rope = rope.get("full_attention") or rope
    if "rope_theta" not in rope:  # RoPE by layer type, in a model that version 4 does not have
        return {}
    scaling = dict(rope)
    theta, share = scaling.pop("rope_theta"), scaling.pop("partial_rotary_factor", None)
    keys = _ROPE_KEYS.get(model_type, _USUAL_ROPE_KEYS)
    values = theta, share, sliding.get("rope_theta")
    settings = {k: value for k, value in zip(keys, values, strict=True) if k and value is not None}
    if scaling in ({"rope_type": "default"}, {"rope_type": "axial"}):
        return settings
    if model_type in _STRICT_SCALING and scaling.get("rope_type") in _STRICT_ROPE_TYPES:
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)  # Phi-3 has it at the top too
    return settings | {"rope_scaling": scaling}


def _add_declared_keys(config: Settings, config_class: Any = None) -> None:
    """Repeat each setting that `attribute_map` renamed under the name that its class declares.

    That is version 4's name: Qwen3-MoE declares `num_experts`, and saves `num_local_experts`.
    """
    if isinstance(model_type := config.get("model_type"), str):
        from transformers import CONFIG_MAPPING

        if model_type in CONFIG_MAPPING:  # the mapping is lazy, so its `get` finds nothing
            config_class = CONFIG_MAPPING[model_type]
    for name, saved_as in getattr(config_class, "attribute_map", {}).items():
        if saved_as in config and name in (*config_class.__dataclass_fields__, *_UNDECLARED_KEYS):
            config[name] = config[saved_as]
    for name, part_class in getattr(config_class, "sub_configs", {}).items():
        if isinstance(config.get(name), dict):
            _add_declared_keys(config[name], part_class)


def version4_tokenizer_settings(saved: Settings) -> Settings:
    """Respell the two settings of a tokenizer_config.json on which version 4 fails."""
    settings = dict(saved)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def restore_tokenizer_keys(source: Path, folder: Path) -> None:
    """Put back the keys of the source's tokenizer config that version 5 leaves to tokenizer.json.

    Slow tokenizers and llama.cpp do not look there, and version 4's Llama tokenizer overrules it.
    """
    old, config = (settings_in(each / "tokenizer_config.json") for each in (source, folder))
    keys = {"added_tokens_decoder", "add_bos_token", "add_eos_token"} & (old.keys() - config.keys())
    if not keys or not (saved := settings_in(folder / "tokenizer.json")):
        return
    processor = saved.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    template = next((step["single"] for step in steps if "single" in step), None)
    values: Settings = {
        "added_tokens_decoder": {str(t.pop("id")): t for t in saved["added_tokens"]}
    }
    if template:
        values["add_bos_token"] = "SpecialToken" in template[0]
        values["add_eos_token"] = "SpecialToken" in template[-1]
    with edited(folder / "tokenizer_config.json") as settings:
        settings |= {key: values.get(key, old[key]) for key in sorted(keys)}
