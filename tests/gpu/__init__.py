"""The checks of `make gpu`. CI runs them on the pretend device."""

import contextlib
import gc
import os
import warnings

import torch

PRETEND = "PRETEND_GPUS" in os.environ


@contextlib.contextmanager
def waits():
    """Collects the times that the host waits for the device."""
    gc.collect()  # freeing an earlier hook's pinned state waits
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += [str(w.message) for w in caught if "called a synchronizing" in str(w.message)]
