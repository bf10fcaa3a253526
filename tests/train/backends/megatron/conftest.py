import pytest


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from tests.train.backends.megatron import runs

    return runs.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.train.backends.megatron import runs

    return runs.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(llama, data):
    from tests.train.backends.megatron import runs

    return runs.plain_torch(llama, data)
