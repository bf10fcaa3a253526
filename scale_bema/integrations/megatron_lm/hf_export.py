"""What a Hugging Face export needs from a `pretrain` run, beyond the model."""

import sys
from typing import Any

from megatron.training import global_vars


def attach_options() -> dict[str, Any]:
    """The options of `attach` for a derived config, with the vocabulary of the run's tokenizer."""
    own = global_vars.get_tokenizer()
    # Megatron pads the vocabulary to a size that depends on the layout, and an export must not.
    overrides = {"vocab_size": own.vocab_size}
    for setting, name in [("bos_token_id", "bos_id"), ("eos_token_id", "eod")]:
        if (token := getattr(own, name, None)) is not None and token >= 0:
            overrides[setting] = token
    return {"hf_config": "auto", "hf_overrides": overrides}


def tokenizer() -> Any:
    """The Transformers tokenizer inside the run's, or None if it is of another library."""
    # Where there is one, Megatron has imported it. A Megatron container need not have it at all.
    if (transformers := sys.modules.get("transformers")) is None:
        return None
    # `get_tokenizer` asserts that there is one, and a script need not have built any.
    library = getattr(global_vars._GLOBAL_TOKENIZER, "_tokenizer", None)
    inner = (getattr(library, name, None) for name in ("_hf_tokenizer", "tokenizer", "_tokenizer"))
    return next((t for t in inner if isinstance(t, transformers.PreTrainedTokenizerBase)), None)
