import pytest

from tests.data.helpers import write_jsonl


@pytest.fixture
def file(tmp_path):
    return lambda *rows: str(write_jsonl(tmp_path / "a.jsonl", rows))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets
