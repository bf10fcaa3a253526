"""Text and a tokenizer that need no download, for a run with no arguments."""

import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# With EOS, at most 128 tokens of the byte-level tokenizer.
PASSAGE_CHARACTERS = 127

# Typographic quotes and dashes become ASCII, in which each character is one token.
TO_ASCII = str.maketrans("‘’“”–—", "''\"\"--")

EMBEDDED = "Python's help topics"
EOS, PAD = "<|endoftext|>", "<|pad|>"


def embedded_texts() -> list[str]:
    """The prose of Python's built-in help topics, in short passages."""
    from pydoc_data.topics import topics

    paragraphs = (
        " ".join(paragraph.split())
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
    )
    # Topics quote each other at length, which would put held-out text in the training set.
    prose = " ".join(filter(_is_prose, dict.fromkeys(paragraphs)))
    prose = prose.translate(TO_ASCII).encode("ascii", "ignore").decode()
    return textwrap.wrap(prose, PASSAGE_CHARACTERS, break_on_hyphens=False)


def _is_prose(paragraph: str) -> bool:
    """False for tables, grammar rules and underlined headings."""
    return sum(map(str.isalpha, paragraph)) > 0.65 * len(paragraph)


def embedded_tokenizer() -> "PreTrainedTokenizerFast":
    """A tokenizer with one token for each of the 256 bytes, then EOS and padding."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, EOS, PAD])}
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=EOS,
        pad_token=PAD,
        model_input_names=["input_ids", "attention_mask"],
    )
