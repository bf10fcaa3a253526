"""The public way to read a run's data."""

import warnings
from typing import Any

from scale_bema.data.cache import CacheUnusable, load_cached
from scale_bema.data.config import DataConfig
from scale_bema.data.examples import Data, Loader


def load_data(config: DataConfig, tokenizer: Any, *, max_positions: int | None = None) -> Data:
    """Read, check and tokenise everything. Each rank calls this and gets the same result.

    `max_positions` is the longest sequence that the model takes, if it has such a limit. The token
    cache is used only if `config.cache_dir` is set.
    """
    loader = Loader(config, tokenizer, max_positions)
    if config.cache_dir and config.uses_cache:
        try:
            return load_cached(loader).weighted(config)
        except CacheUnusable as error:
            warnings.warn(str(error), stacklevel=2)
    return loader.load_in_memory().weighted(config)
