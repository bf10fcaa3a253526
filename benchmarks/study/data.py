"""The study's examples: English prose, speeches, GSM8K's problems and sums."""

import ast
import json
import lzma
import random
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from scale_bema.batches import Example

VOCABULARY, WINDOW = 1024, 256
SUM_ALPHABET = "0123456789+= "
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)


def docstrings() -> list[str]:
    """One text for each module of Python's standard library: prose that needs no download."""
    library = Path(sysconfig.get_path("stdlib"))
    texts = []
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            found = (ast.get_docstring(node) for node in nodes if isinstance(node, _DOCUMENTED))
            texts.append("\n".join(filter(None, found)))
    return texts


def read_problems(path: Path) -> list[tuple[str, str]]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(row["question"], row["answer"]) for row in rows]


def read_speeches(path: Path, held_out: int = 24) -> tuple[list[str], list[str]]:
    """Speeches to train on, and whole ones to hold out. Their style drifts, so these are random."""
    with lzma.open(path, "rt", encoding="utf-8") as file:
        speeches = file.read().splitlines()
    random.Random(0).shuffle(speeches)
    return speeches[held_out:], speeches[:held_out]


def train_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerBase:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def windows(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, width: int) -> list[Example]:
    """The texts cut into examples that do not overlap, in a fixed random order."""
    tokens = tokenizer.encode("\n\n".join(texts))
    starts = range(0, len(tokens) - width + 1, width)
    examples = [Example(tokens[start : start + width], prompt_len=1) for start in starts]
    return random.Random(0).sample(examples, len(examples))


def answered(
    problems: Iterable[tuple[str, str]], tokenizer: PreTrainedTokenizerBase
) -> list[Example]:
    """Problems as examples whose loss falls on the answer. Long ones are left out."""
    examples = []
    for question, answer in problems:
        prompt, response = tokenizer.encode(f"{question}\n"), tokenizer.encode(answer)
        if len(prompt + response) <= WINDOW:
            examples.append(Example(prompt + response, len(prompt)))
    return examples


def sums(below: int, count: int) -> list[Example]:
    """Distinct sums of two numbers, one token for each character, such as ` 57+168=5220`.

    The answer has four digits, units first: the order in which a carry is worked out.
    """
    examples = []
    for pair in random.Random(0).sample(range(below**2), count):
        a, b = divmod(pair, below)
        prompt, answer = f"{a:3}+{b:3}=", f"{a + b:04}"[::-1]
        examples.append(Example([*map(SUM_ALPHABET.index, prompt + answer)], len(prompt)))
    return examples
