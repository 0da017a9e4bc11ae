"""Ranks that talk through a place in which dead attempts have left their messages."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker import Conflict
from stoker.checkpoints.meeting import Meeting, Team
from stoker.checkpoints.places import open_place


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


@pytest.mark.parametrize("slow", [0, 1])
def test_a_rank_that_is_slow_is_not_taken_for_dead(tmp_path, slow):
    def take_part(rank):
        (meeting := Meeting(open_place(tmp_path), Team(rank, 2, timeout_seconds=2), 7, 1, time.sleep)).open()
        return meeting.round(lambda: time.sleep(3 * (rank == slow)) or rank, lambda ranks: ranks[::-1], (int, int))

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(take_part, range(2))) == [1, 0]
