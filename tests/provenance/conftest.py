import pytest

from tests.provenance.repo import isolate, make_repo


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch)


@pytest.fixture
def repo(tmp_path):
    files = {
        ".gitignore": "*.log\nignored/\n",
        "train.py": "import pkg\n",
        "pkg/__init__.py": "",
        "pkg/model.py": "width = 1\n",
        "configs/a.yaml": "lr: 1\n",
    }
    return make_repo(tmp_path / "repo", files)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "snapshots"
