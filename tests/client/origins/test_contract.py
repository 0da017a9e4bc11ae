"""What every kind of origin promises."""

import multiprocessing
import pickle

import pytest

from stoker import Conflict
from stoker.client.origins import open_origin
from stoker.format.extents import OriginExtent
from tests.support.clouds import CLOUDS
from tests.support.stores import MiB, embedded, name_store, noise

KEYS = ["a b", "a%41#?+&", "a-", "a.d/x", "a/b", "a/c/d", "a0", "b/empty", "b/é", "b/é\U0001f600", "b/\uff5e", "~"]


@pytest.fixture(params=["folder", "store", *CLOUDS])
def origin(request, tmp_path, monkeypatch):
    if request.param == "folder":
        (root := tmp_path / "root").mkdir()
    elif request.param == "store":
        with embedded(tmp_path / "far") as far:
            far.create_bucket("data")
        name_store("far", tmp_path / "far")
        root = "stoker+far://data"
    else:
        root = request.getfixturevalue(request.param).use(monkeypatch)
    for key in "in é%20/kept", "in é%202/other", "z":
        put(open_origin(root), key, b"beside")
    origin = open_origin(f"{root}/in é%20/")
    origin.delete(["kept"])
    if request.param == "folder":
        (root / "in é%20").mkdir(exist_ok=True)
    return origin


def put(origin, key, data):
    return origin.write(key, [memoryview(data)])


def read(origin, entry, start=0, stop=None):
    target = bytearray((entry.size if stop is None else stop) - start)
    origin.read_into([(OriginExtent(len(target), entry.key, start, entry.validator), memoryview(target))])
    return target


def test_listing_stat_and_write_agree_on_any_key(origin):
    assert list(origin.list()) == []
    written = [put(origin, key, b"" if "empty" in key else key.encode())[:3] for key in reversed(KEYS)][::-1]
    assert [entry[:3] for entry in origin.list()] == written
    assert [entry[:3] for entry in origin.stat(KEYS)] == written
    assert origin.stat(["a", "a/", "a//b", "../z", "a/b/c", "missing"]) == [None] * 6
    for prefix in "a", "a/", "a/c", "a/b", "a%", "a ", "b/é", "b/\uff5e", "c", "a//", "../", "/":
        for after in "", "a#", "a%41#?+&", "a/", "a/b", "a//", "b/é":
            expected = [key for key in KEYS if key.startswith(prefix) and key > after]
            assert [entry.key for entry in origin.list(prefix, after)] == expected, (prefix, after)
    assert all(read(origin, entry) == entry.key.encode() for entry in origin.list() if entry.size)
    origin.delete([*KEYS[1:], "missing", "a//b"])
    assert [entry.key for entry in origin.list()] == KEYS[:1]


def test_ranges_of_a_large_object_are_read_together(origin):
    data = memoryview(noise(18 * MiB))
    entry = origin.write("large", (data[at : at + 5 * MiB] for at in range(0, len(data), 5 * MiB)))
    assert origin.stat(["large"])[0][:3] == entry[:3] and entry.size == len(data)
    spans = [(1, len(data) - 1), *((at, 1000) for at in range(7, len(data), MiB))]
    ranges = [(OriginExtent(size, "large", at, entry.validator), memoryview(bytearray(size))) for at, size in spans]
    origin.read_into(ranges)
    assert all(bytes(target) == bytes(data[extent.offset :][: extent.length]) for extent, target in ranges)


@pytest.mark.parametrize("replacement", [b"other", b"x", b"", None])
def test_an_object_that_has_changed_is_a_conflict(origin, replacement):
    entry = put(origin, "key", b"first")
    origin.delete(["key"]) if replacement is None else put(origin, "key", replacement)
    with pytest.raises(Conflict, match="key was changed or deleted"):
        read(origin, entry, 2)


def test_a_write_that_fails_leaves_what_was_there(origin):
    def chunks():
        yield memoryview(bytes(9 * MiB))
        assert [each[:3] for each in origin.list()] == [entry[:3]]
        raise KeyError

    entry = put(origin, "key", b"first")
    with pytest.raises(KeyError):
        origin.write("key", chunks())
    assert [each[:3] for each in origin.list()] == [entry[:3]] and read(origin, entry) == b"first"


def test_an_origin_works_after_a_pickle_and_a_fork(origin):
    entry = put(origin, "key", b"data")
    assert read(origin, entry) == read(pickle.loads(pickle.dumps(origin)), entry) == b"data"
    assert open_origin(origin.url).url == origin.url
    child = multiprocessing.get_context("fork").Process(target=lambda: put(origin, "copy", read(origin, entry)))
    child.start()
    child.join()
    assert read(origin, origin.stat(["copy"])[0]) == b"data"
