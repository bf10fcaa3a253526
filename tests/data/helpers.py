import json
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from scale_bema.data import DataConfig, load_data
from scale_bema.data.embedded import EOS, embedded_tokenizer

BYTES = embedded_tokenizer()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def load(source, tokenizer=BYTES, max_positions=None, **settings):
    """All of `source` as the training set."""
    config = DataConfig(train=str(source), eval=str(source), **settings)
    return load_data(config, tokenizer, max_positions=max_positions)


def marked(example, tokenizer=BYTES):
    """An example's text, with «» around what the loss falls on and $ for EOS."""
    weights = [0] * example.prompt_len + list(example.loss_mask)
    text = ""
    for trained, run in groupby(zip(example.tokens, weights, strict=True), lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in run])
        text += f"«{piece}»" if trained else piece
    return text.replace(EOS, "$")


def read(source, tokenizer=BYTES, **settings):
    return [marked(example, tokenizer) for example in load(source, tokenizer, **settings).train]


def tokenizer_with(template=None, added=(), wraps=None):
    """The byte tokenizer with BOS, a chat template, or a pattern that it wraps each text in."""
    from tokenizers.processors import TemplateProcessing

    tokenizer = embedded_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    if wraps:
        special = [("<s>", tokenizer.bos_token_id), (EOS, tokenizer.eos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=wraps, special_tokens=special
        )
    return tokenizer


def published(name):
    """A model's own template, from the copies that TRL ships."""
    spec = find_spec("trl")
    path = spec and Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"
    if not (path and path.exists()):
        pytest.skip(f"needs TRL's copy of the {name} template")
    return path.read_text(encoding="utf-8")


def trained_parts(text):
    return [part.split("»")[0] for part in text.split("«")[1:]]


def write_pairs(path, count):
    """Some rows are empty, some long, and some repeat earlier ones."""
    rows = [{"prompt": f"Say {n % 1000}", "response": "word " * (n % 5)} for n in range(1, count)]
    return write_jsonl(path, [{"prompt": "Say 0", "response": "zero"}, *rows])


def contents(data):
    """All that a run takes from its data, in a form that can be compared."""
    examples = {
        role: [(e.tokens.tolist(), e.prompt_len, e.loss_mask.tolist()) for e in getattr(data, role)]
        for role in ("train", "eval")
    }
    return vars(data) | examples | {"places": data.places(), "make_order": None}
