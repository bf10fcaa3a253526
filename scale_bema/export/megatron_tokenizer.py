"""A Megatron run's tokenizer, as a Hugging Face folder needs it. No Megatron is imported.

A converted SentencePiece model of the unigram kind may break ties differently from the original.
"""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.export.source_files import local_folder, tokenizer_files

SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
MODEL_FILE = "tokenizer.model"
"""A SentencePiece model's name, in an export and in `tokenizer/` of Megatron's checkpoints."""
_ROLES = ("bos", "eos", "unk", "pad")
_PROBES = ("The quick brown fox, in 2024.", " two  spaces\n\ta = f(x) ", "Naïve ﬁ ½ 你好 мир 🙂")


def vocabulary(tokenizer: Any) -> dict[str, int]:
    """The vocabulary size and token ids of Megatron's tokenizer, for a Hugging Face config."""
    # Megatron pads the vocabulary to a size that depends on the layout, and an export must not.
    settings = {"vocab_size": tokenizer.vocab_size}
    for setting, name in [("bos_token_id", "bos_id"), ("eos_token_id", "eod")]:
        if (token := getattr(tokenizer, name, None)) is not None and token >= 0:
            settings[setting] = token
    return settings


def find(args: Namespace, iteration_folder: Path | None) -> Path | None:
    """A run's SentencePiece file or Transformers folder: the checkpoint's copy, or the original."""
    copy = iteration_folder / "tokenizer" if iteration_folder else None
    if args.tokenizer_type in SENTENCEPIECE:
        files = [copy and copy / MODEL_FILE, Path(args.tokenizer_model)]
        return next((file for file in files if file and file.is_file()), None)
    if args.tokenizer_type == "HuggingFaceTokenizer":
        return copy if copy and tokenizer_files(copy) else local_folder(args.tokenizer_model)
    return None


class SentencePieceFiles:
    """Stands in for a Transformers tokenizer in an export, which only calls `save_pretrained`."""

    def __init__(self, model_file: Path, args: Namespace, config: Any) -> None:
        """Raises unless `AutoTokenizer` would load the files and give the same ids as the run."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow, and seldom needed

        keeps_spaces = not getattr(args, "tokenizer_sentencepiece_ignore_extra_whitespaces", True)
        if keeps_spaces or getattr(args, "tokenizer_sentencepiece_legacy", False):
            raise InputError("Transformers has no match for the --tokenizer-sentencepiece flags.")
        try:
            from sentencepiece import SentencePieceProcessor

            self._model = model_file.read_bytes()
            original = SentencePieceProcessor(model_proto=self._model)
        except (ImportError, OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {model_file} with sentencepiece: {error}") from error
        roles = {f"{role}_token": getattr(original, f"{role}_id")() for role in _ROLES}
        tokens = {role: original.id_to_piece(index) for role, index in roles.items() if index >= 0}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, MODEL_FILE).write_bytes(self._model)
            self._converted = PreTrainedTokenizerFast.from_pretrained(folder, **tokens)
            self.save_pretrained(Path(folder))
            config.save_pretrained(folder)  # for some model types, it decides the tokenizer's class
            loaded = AutoTokenizer.from_pretrained(folder)
        for text in _PROBES:
            if loaded.encode(text) != original.encode(text):
                raise InputError(
                    f"For a {config.model_type} model, Transformers would load {model_file} as a "
                    f"{type(loaded).__name__} that gives other ids for {text!r}."
                )

    def save_pretrained(self, folder: Path) -> None:
        self._converted.save_pretrained(folder)
        (folder / MODEL_FILE).write_bytes(self._model)  # which converters such as llama.cpp's read
