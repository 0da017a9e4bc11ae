"""One contract for every kind of place."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from stoker import Conflict, Corrupt, NotFound
from stoker.checkpoints.places import open_place
from stoker.checkpoints.places.base import Change
from tests.support.stores import MiB, noise


@pytest.fixture
def place(any_root):
    return open_place(f"{any_root}/run")


def keys(place, prefix=""):
    return [entry.key for entry in place.list(prefix)]


def read(place, key, start, size):
    place.read_into([(key, start, memoryview(target := bytearray(size)))])
    return target


def test_a_listing_has_what_is_under_its_prefix_and_nothing_of_a_neighbour(place, any_root):
    assert keys(place) == []
    open_place(f"{any_root}/run2").apply(Change({"step-1/x": b""}))
    place.apply(Change({"step-1/b": b"12", "step-1/a/c": b"", "step-10/a": b"123"}))
    assert [entry[:2] for entry in place.list()] == [("step-1/a/c", 0), ("step-1/b", 2), ("step-10/a", 3)]
    assert keys(place, "step-1/") == ["step-1/a/c", "step-1/b"] and keys(place, "step-2/") == []
    assert keys(open_place(f"{any_root}/run/")) == keys(place)
    assert all(entry.modified > 1e9 for entry in place.list())


def test_keys_are_literal(any_root):
    place, names = open_place(f"{any_root}/a run %2F#é?"), ["%41", "A", "a b", "a#b?c", "a&b=<c>", "a+b", "é[日本]*~"]
    place.apply(Change({name: name.encode() for name in names}))
    assert keys(place) == names
    assert list(place.get_many(names[::-1] * 2)) == [name.encode() for name in names[::-1] * 2]
    place.apply(Change(deletes=names[1:]))
    assert keys(place) == names[:1]


def test_what_is_missing_is_not_found_but_may_be_deleted(place):
    place.apply(Change({"a": b"1", "z": b"2"}))
    with pytest.raises(NotFound, match="gone"):
        place.get_many(["a", "gone"])
    with pytest.raises(NotFound, match="gone"):
        read(place, "gone", 0, 1)
    place.apply(Change({"new": b""}, deletes=["a", "gone", "z"]))
    assert keys(place) == ["new"]


@pytest.mark.parametrize(("size", "start", "length"), [(10, 5, 6), (10, 10, 1), (10, 2**40, 1), (0, 0, 1)])
def test_a_read_past_the_end_is_corrupt(place, size, start, length):
    place.write("short", [memoryview(bytes(size))])
    with pytest.raises(Corrupt, match="cut short"):
        read(place, "short", start, length)


def test_a_large_object_is_streamed_and_read_in_ranges(place):
    data = memoryview(noise(MiB + 1) * 70)
    place.write("large", iter([data[:5], data[5:5], data[5 : 66 * MiB], data[66 * MiB :]]))
    spans = [(3, 20 * MiB), (0, 1), (7, 0), (60 * MiB, len(data) - 60 * MiB)]
    targets = [bytearray(size) for _, size in spans]
    place.read_into([("large", start, memoryview(to)) for (start, _), to in zip(spans, targets, strict=True)])
    assert targets == [bytes(data[start : start + size]) for start, size in spans]
    assert place.list()[0].size == len(data)
    place.apply(Change(deletes=["large"]))


@pytest.mark.parametrize("size", [4, 9 * MiB])
def test_a_write_whose_source_fails_leaves_the_old_object(place, size):
    def chunks():
        yield memoryview(bytes(size))
        raise ValueError("the source failed")

    place.write("key", [memoryview(b"old")])
    with pytest.raises(ValueError, match="the source failed"):
        place.write("key", chunks())
    assert keys(place) == ["key"] and list(place.get_many(["key"])) == [b"old"]


def test_the_source_of_a_write_may_read_from_the_same_place(place):
    place.write("base", [memoryview(base := noise(5 * MiB))])
    place.write("delta", (memoryview(read(place, "base", 0, len(base))) for _ in range(3)))
    assert list(place.get_many(["delta"])) == [base * 3]


def test_one_claim_wins(place):
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(place.claim, ["attempts/1"] * 8)) == 1
    place.apply(Change({"taken": b"data"}))
    assert not place.claim("taken") and list(place.get_many(["taken", "attempts/1"])) == [b"data", b""]


def test_a_copy_within_one_kind_of_place_outlives_its_source(place, any_root):
    place.apply(Change({"step-1/a %41": b"data"}))
    fork = open_place(f"{any_root}/fork é")
    assert fork.copy_from(place, {"step-2/b": "step-1/a %41"})
    place.apply(Change(deletes=["step-1/a %41"]))
    assert list(fork.get_many(["step-2/b"])) == [b"data"]


def test_a_pinned_place_never_gives_two_versions(place):
    place.apply(Change({"key": b"old old"}))
    with place.pinned() as pinned:
        assert read(pinned, "key", 0, 3) == b"old"
        place.apply(Change({"key": b"new new"}))
        with suppress(Conflict):
            assert read(pinned, "key", 4, 3) == b"old" and place.is_bucket
    assert read(place, "key", 4, 3) == b"new"


def answer(place, depth):
    assert not place.claim("question")
    place.apply(Change({f"answer-{depth}": place.get_many(["question"])[0]}))
    if depth:
        ask(place, "fork", depth - 1)


def ask(place, method, depth):
    child = multiprocessing.get_context(method).Process(target=answer, args=(place, depth))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_a_used_place_works_in_a_pickle_a_child_and_a_grandchild(place):
    place.apply(Change({"question": b"42"}))
    ask(place, "fork", 1)
    for each in place, pickle.loads(pickle.dumps(place)):
        assert list(each.get_many(["answer-0", "answer-1"])) == [b"42", b"42"]
