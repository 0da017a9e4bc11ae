import itertools

import pytest

from tests.support.caches import HostCache
from tests.support.stores import Cluster

_numbers = itertools.count()


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Apart from the cluster that other tests share, whose clients would find these caches."""
    with Cluster(tmp_path_factory.mktemp("cached") / "store", nodes=3, options=["--no-keeper"]) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def no_guesses(no_real_store, monkeypatch):
    """They would bring in bytes that these tests count."""
    monkeypatch.setenv("STOKER_LEARNING", "off")


@pytest.fixture
def direct(served, unhedged):
    """A bucket of its own for each test, read with no cache."""
    with served.connect(cache=False) as store:
        yield store.create_bucket(f"cached-{next(_numbers)}")


@pytest.fixture
def start(served, unhedged):
    """Starts caches that form a group of their own."""
    with served.connect(cache=False) as store:
        key, caches = store.create_key(), []

    def start(*options, name="", count=None):
        fresh = [
            HostCache(served, *options, name=f"{name}{n}" if name or count else None, key=key)
            for n in range(count or 1)
        ]
        caches.extend(cache.launch() for cache in fresh)
        for cache in fresh:
            cache.ready()
        return fresh if count else fresh[0]

    yield start
    for cache in caches:
        cache.__exit__()
