"""What a Hugging Face export needs from a `pretrain` run, beyond the model."""

import sys
from pathlib import Path
from typing import Any

from megatron.training import global_vars

from scale_bema.errors import InputError
from scale_bema.export.megatron_tokenizer import SENTENCEPIECE, SentencePieceFiles, vocabulary
from scale_bema.hook.console import say


def attach_options() -> dict[str, Any]:
    """The options of `attach` for a derived config, with the vocabulary of the run's tokenizer."""
    return {"hf_config": "auto", "hf_overrides": vocabulary(global_vars.get_tokenizer())}


def tokenizer(exported_model: Any = None) -> Any:
    """The run's tokenizer in a form that an export can save, or None if there is no such form."""
    args = global_vars.get_args()
    if exported_model and args.tokenizer_type in SENTENCEPIECE:
        try:
            return SentencePieceFiles(Path(args.tokenizer_model), args, exported_model.config)
        except InputError as cause:
            say(f"Warning: exports will have no tokenizer. {cause}")
    # Where there is one, Megatron has imported it. A Megatron container need not have it at all.
    if (transformers := sys.modules.get("transformers")) is None:
        return None
    # `get_tokenizer` asserts that there is one, and a script need not have built any.
    library = getattr(global_vars._GLOBAL_TOKENIZER, "_tokenizer", None)
    inner = (getattr(library, name, None) for name in ("_hf_tokenizer", "tokenizer", "_tokenizer"))
    return next((t for t in inner if isinstance(t, transformers.PreTrainedTokenizerBase)), None)
