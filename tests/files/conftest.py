import fsspec
import pytest


@pytest.fixture
def fs(local):
    """As the entry point gives it, on the store that STOKER_STORE names."""
    local.create_bucket("b")
    return fsspec.filesystem("stoker")
