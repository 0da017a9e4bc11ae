"""Ranks that talk through a place in which dead attempts have left their messages."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stoker import Conflict, Unavailable
from stoker.checkpoints import meeting
from stoker.checkpoints.meeting import Meeting, Team
from stoker.checkpoints.places import open_place
from tests.support.stores import eventually


@pytest.mark.parametrize("dead_generation", [1, 2])
def test_a_rank_does_not_go_back_to_a_dead_call_while_the_live_one_is_decided(tmp_path, dead_generation):
    place, looks = open_place(tmp_path), threading.Semaphore(0)

    def pause(seconds):
        looks.release()
        time.sleep(seconds)

    def slowly(messages):
        while looks.acquire(blocking=False):
            pass
        assert looks.acquire(timeout=60) and looks.acquire(timeout=60)
        return [sum(messages)] * 2

    Meeting(place, Team(0, 2), 7, dead_generation, time.sleep).open()
    with ThreadPoolExecutor() as threads:
        follower = Meeting(place, Team(1, 2, timeout_seconds=60), 7, 0, pause)
        answer = threads.submit(follower.round, lambda: 2, slowly, (int, int))
        looks.acquire()
        assert [entry.key.rpartition(".")[2] for entry in place.list("saving/")] == ["call", "from-1"]
        (leader := Meeting(place, Team(0, 2), 7, 2, time.sleep)).open()
        assert leader.round(lambda: 1, slowly, (int, int)) == answer.result() == 3


def test_a_rank_that_outlives_its_job_does_not_join_the_next(tmp_path):
    Meeting(place := open_place(tmp_path), Team(0, 2), 7, 2, time.sleep).open()
    with pytest.raises(Conflict, match="taken over"):
        Meeting(place, Team(1, 2), 7, 1, time.sleep).round(int, list, (int, int))
    assert len(place.list("saving/")) == 1


@pytest.mark.parametrize("stuck", [False, True])
def test_a_rank_that_is_slow_is_waited_for_and_one_that_is_stuck_is_not(tmp_path, monkeypatch, stuck):
    """Rank 0's clock goes on by most of its patience after each sign of life."""
    place, work, finish = open_place(tmp_path), itertools.count(), threading.Event()
    clock, signs = SimpleNamespace(monotonic=lambda: len(signs) * 0.75, time_ns=time.time_ns), []

    def pause(seconds):
        if not stuck and len(signs) < 3:
            eventually(lambda: [e for e in place.list("saving/") if e.key.endswith("busy") and e not in signs])
            signs.extend(entry for entry in place.list("saving/") if entry.key.endswith("busy"))
        elif stuck:
            signs.append(time.sleep(0.3))
        else:
            finish.set()

    monkeypatch.setattr(meeting, "time", clock)
    leader, follower = (
        Meeting(place, Team(0, 2, "job", 1), 7, 1, pause),
        Meeting(place, Team(1, 2, "job", 1), 7, 1, give_up),
    )
    leader.open()
    with ThreadPoolExecutor() as threads:
        threads.submit(follower.round, finish.wait, list, (bool, bool), progress=int if stuck else work.__next__)
        try:
            with pytest.raises(Unavailable, match=r"ranks \[1\] have not") if stuck else nullcontext():
                assert leader.round(bool, reversed, (bool, bool)) and clock.monotonic() > 2
        finally:
            finish.set()


def give_up(seconds):
    raise Unavailable("only rank 0 is watched")
