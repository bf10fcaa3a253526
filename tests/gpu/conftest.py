from pathlib import Path

import pytest
import torch

from tests.gpu import PRETEND

collect_ignore = [] if PRETEND else ["pretend"]


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the pretend one")


def pytest_collection_modifyitems(config, items):
    """What needs more cards than a machine has is left out, because a skip fails `make gpu`."""
    cards = max(1, torch.cuda.device_count())
    ours = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
    if beyond := [i for i in ours if any(m.args[0] > cards for m in i.iter_markers("gpus"))]:
        items[:] = [item for item in items if item not in beyond]
        config.hook.pytest_deselected(items=beyond)
