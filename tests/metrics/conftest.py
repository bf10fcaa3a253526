import pytest

from tests.provenance.repo import isolate


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch)
