import pytest

from tests.integrations.megatron_lm.runs import write_corpora
from tests.with_transformer_engine.test_pretrain import launch


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return launch(1, write_corpora, tmp_path_factory.mktemp("corpora"))[0]
