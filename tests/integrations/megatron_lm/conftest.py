import pytest

from tests.engines.megatron.launch import launch
from tests.integrations.megatron_lm.runs import write_corpora


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return launch(1, write_corpora, tmp_path_factory.mktemp("corpora"))[0]
