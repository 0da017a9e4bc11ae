import pytest

from tests.support.origins import Far


@pytest.fixture
def far(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_LEARNING", "off")
    return Far(tmp_path / "far", monkeypatch)


@pytest.fixture
def caching(local, far):
    return local.create_bucket("c", origin=far.path)
