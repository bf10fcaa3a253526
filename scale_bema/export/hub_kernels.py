"""Keeping Transformers from downloading compiled kernels from the Hub, and running them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def restricted(allowed: Callable[[str], bool] = lambda repo: False) -> Iterator[None]:
    """Inside, Transformers finds only the kernels whose repository is `allowed`.

    `use_kernels=False` and `USE_HUB_KERNELS` stop only the replacement of layers. A kernel is also
    fetched for a FlashAttention that is not installed, for a config.json that names one, and by
    some models as they are built.
    """
    from transformers.integrations import hub_kernels

    names = vars(hub_kernels)
    if (fetch := names.get("get_kernel_hub")) is None:  # the `kernels` package is not installed
        yield
        return

    def fetch_if_allowed(repo: str, *args: Any, **kwargs: Any) -> Any:
        if not allowed(repo):  # after this error, a model that has a fallback takes it
            raise FileNotFoundError(f"scale_bema does not download the kernel {repo} unasked")
        return fetch(repo, *args, **kwargs)

    names["get_kernel_hub"] = fetch_if_allowed
    try:
        yield
    finally:
        names["get_kernel_hub"] = fetch
