"""From the user's files to tokenised examples with loss masks.

A row passes through these modules, in this order:

    readers/       a file, glob or dataset -> rows
    rows           which keys hold the prompt, the response, the messages or the text
    formatting     a row -> text, with the spans that get a loss (`chat/` for conversations)
    tokenization   text -> token ids and a loss mask, within the length limit
    sources        all rows of all sources -> an index of examples, and notes for the user
    held_out       the index -> a training set and a held-out set

`Loader` runs these steps, `cache` keeps their result on disk, and `order` shuffles it.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from scale_bema.data.config import DataConfig

if TYPE_CHECKING:
    from scale_bema.data.loader import Data
    from scale_bema.data.order import Order

__all__ = ["Data", "DataConfig", "Order", "load_data"]

# Only `DataConfig` is imported at once, so that reading a config does not wait for torch.
_LAZY = {"Data": ".loader", "Order": ".order"}


def load_data(config: DataConfig, tokenizer: Any, *, max_positions: int | None = None) -> "Data":
    """Read, check and tokenise everything. Each rank calls this and gets the same result.

    `max_positions` is the longest sequence that the model takes, if it has such a limit. The token
    cache is used only if `config.cache_dir` is set.
    """
    from scale_bema.data.cache import CacheUnusable, load_cached
    from scale_bema.data.loader import Loader

    loader = Loader(config, tokenizer, max_positions)
    if config.cache_dir and config.uses_cache:
        try:
            return load_cached(loader).weighted(config)
        except CacheUnusable as error:
            warnings.warn(str(error), stacklevel=2)
    return loader.load_in_memory().weighted(config)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
