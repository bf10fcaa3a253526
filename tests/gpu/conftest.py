import pytest
import torch

from tests.gpu import PRETEND

collect_ignore = [] if PRETEND else ["pretend"]


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the pretend one")


def pytest_collection_modifyitems(config, items):
    """Deselect what needs more cards than the machine has, because a skip fails `make gpu`."""
    if not torch.cuda.is_available():
        return
    left_out = []
    for item in items:
        marker = item.get_closest_marker("gpus")
        if marker and marker.args[0] > torch.cuda.device_count():
            left_out.append(item)
            line = f"Left out, as it needs {marker.args[0]} GPUs: {item.nodeid}"
            config.pluginmanager.get_plugin("terminalreporter").write_line(line)
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)
