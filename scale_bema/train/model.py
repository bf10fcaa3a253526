"""The model to train: a Hugging Face one by name, or the tiny default that needs no download."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from scale_bema.data.embedded import embedded_tokenizer
from scale_bema.errors import InputError
from scale_bema.export.config_files import token_ids
from scale_bema.file_names import MERGED_MODEL


def model_config(name: str | None) -> Any:
    if name is None:
        return _tiny_config()
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        raise InputError(
            f"{name} holds LoRA adapters, not a whole model. Give the model with them merged in, "
            f"such as a run's {MERGED_MODEL}/."
        )
    config = _load(transformers.AutoConfig, name, "model")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is a {config.model_type} model, which is not a causal LM.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised, which the trainer does not support.")
    return config


def model_tokenizer(name: str | None) -> Any:
    if name is None:
        return embedded_tokenizer()
    tokenizer = _load(transformers.AutoTokenizer, name, "tokenizer")
    if not tokenizer.encode("text", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files.")
    return tokenizer


def max_positions(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def add_stop_ids(model: Any, stop_ids: list[int]) -> list[int]:
    """Make generation stop where the training data ends a response. Returns the added ids.

    A base model stops only at the end of a document, and would write past the end of its turn.
    """
    generation = getattr(model, "generation_config", None)
    generation = generation or transformers.GenerationConfig.from_model_config(model.config)
    known = token_ids(generation.eos_token_id)
    if added := [token for token in stop_ids if token not in known]:
        generation.eos_token_id = known + added
        model.generation_config = generation
    return added


@contextmanager
def pretrained(name: str | None, seed: int) -> Iterator[str]:
    """Yields a name or folder that an engine can load. Each rank builds the tiny model itself."""
    if name is not None:
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="scale_bema-") as folder:
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(_tiny_config())
        # Not `save_pretrained`, which writes on rank 0 alone.
        model.config.to_json_file(Path(folder, "config.json"))
        weights = {name: parameter.data for name, parameter in model.named_parameters()}
        save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        yield folder


def _load(auto: Any, name: str, what: str) -> Any:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist.")
    try:
        return auto.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the {what} {name}: {error}") from error


def _tiny_config() -> Any:
    """Its sizes divide by 2 and 3, so that it runs in many layouts."""
    tokenizer = embedded_tokenizer()
    return transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=4,
        num_attention_heads=12,
        num_key_value_heads=6,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
