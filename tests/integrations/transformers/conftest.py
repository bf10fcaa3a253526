import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A Trainer collects garbage at each start, and need not walk all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()
