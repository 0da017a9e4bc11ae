"""Reading batches before they are wanted, within a budget of bytes.

Only time depends on it: whatever the reading process has not delivered is read here. That is how the first
batches come while it starts, and how an error is raised by the batch that it belongs to.
"""

import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import msgspec

from stoker.datasets.batches import Pending
from stoker.datasets.reader_process import ReaderProcess, Request
from stoker.datasets.storage.base import Piece, Storage
from stoker.errors import InvalidInput

_Read = tuple[Pending, list[list[bytes]]]

_THREAD = "stoker-read-ahead"
_WORTH_SECONDS = 0.02  # of reading here, before a process is worth starting
_SILENT_SECONDS = 60
_JOB_BYTES, _JOB_PIECES = 8 * 2**20, 4096
_MAX_JOBS = 128  # few enough that neither side can fill the socket
_MAX_BATCHES = 128
_NEW_BATCHES = 4  # in one turn, so that getting ahead does not itself stall the loop


@dataclass(eq=False)
class _Job:
    storage: int
    pieces: list[Piece]
    size: int = 0
    offset: int | None = None  # in the shared memory, once it has been sent


class ReadAhead:
    # To clean up, since modules have lost their names by then. The process ends with its parent.
    _is_too_late = staticmethod(sys.is_finalizing)

    def __init__(self, storages: Sequence[Storage], wanted: Iterator[Pending], budget_bytes: int) -> None:
        self._storages, self._wanted, self._budget_bytes = storages, wanted, budget_bytes
        self._batches: deque[tuple[Pending, list[list[_Job]]]] = deque()
        self._unsent: deque[_Job] = deque()
        self._sent: deque[_Job] = deque()  # they fill the memory as a ring, up to `_end`
        self._end = 0
        self._process: ReaderProcess | None = None
        self._ready = self._closing = False
        self._far = bool(budget_bytes) and any(storage.is_far for storage in storages)
        self._read_seconds = _WORTH_SECONDS if self._far else 0.0

    def batches(self) -> Generator[_Read]:
        """While the process delivers, a thread takes the next batch out of the shared memory during the step.

        That makes few system calls, so a busy loop cannot starve it as it would a thread that reads. From
        far away, reading is mostly waiting, so the thread also does that while the process starts.
        """
        batches, pid = self._batches_in_turn(), os.getpid()
        thread, coming = ThreadPoolExecutor(1, _THREAD), None
        try:
            while batch := coming.result() if coming else next(batches, None):
                coming = None
                if self._ready or self._far:
                    with suppress(RuntimeError):  # the interpreter is exiting
                        coming = thread.submit(next, batches, None)
                yield batch
                if os.getpid() != pid:
                    raise InvalidInput("a loop over a loader cannot go on in a forked child; start another there")
        finally:
            if not coming or self._is_too_late():
                batches.close()
            elif os.getpid() == pid:
                self._closing = True
                if process := self._process:
                    process.hang_up()  # or the thread might wait for it
                coming.add_done_callback(lambda _: batches.close())
                # The garbage collector may end this generator in any thread, that one included.
                thread.shutdown(wait=not threading.current_thread().name.startswith(_THREAD))

    def _batches_in_turn(self) -> Generator[_Read]:
        try:
            while self._batches or self._plan():
                pending, parts = self._batches.popleft()
                if not any(parts):  # its bytes came with an earlier batch
                    self._get_ahead()
                yield pending, [[data for job in jobs for data in self._take(job)] for jobs in parts]
        finally:
            if self._process and not self._is_too_late():
                self._process.close()

    def _plan(self) -> bool:
        if not (pending := next(self._wanted, None)):
            return False
        parts = [self._split(storage, pieces) for storage, pieces in pending.reads]
        self._batches.append((pending, parts))
        self._unsent.extend(job for jobs in parts for job in jobs)
        return True

    def _split(self, storage: int, pieces: list[Piece]) -> list[_Job]:
        jobs: list[_Job] = []
        most = min(_JOB_BYTES, self._budget_bytes // 4) if self._ready else 2**62
        for piece in pieces:
            size = piece[2] - piece[1]
            if not jobs or jobs[-1].size + size > most or len(jobs[-1].pieces) == _JOB_PIECES:
                jobs.append(_Job(storage, []))
            jobs[-1].pieces.append(piece)
            jobs[-1].size += size
        return jobs

    def _take(self, job: _Job) -> list[bytes]:
        if self._unsent and self._unsent[0] is job:
            self._unsent.popleft()
        contents = None
        with self._or_give_up():
            contents = self._collect(job)
        if self._closing:
            return []
        self._get_ahead()
        if contents is None:
            started = time.perf_counter()
            contents = self._storages[job.storage].read(job.pieces)
            self._read_seconds += time.perf_counter() - started
        return contents

    def _collect(self, job: _Job) -> list[bytes] | None:
        if not self._process or (at := job.offset) is None:
            return None
        if not (reply := self._process.receive(_SILENT_SECONDS)):
            raise TimeoutError("it does not answer")
        self._sent.popleft()
        counters, memory = self._storages[job.storage].counters(), self._process.memory
        for name, count in reply.counts.items():
            counters.add(name, count)
        if not reply.filled:
            return None
        return [bytes(memory[at : (at := at + stop - start)]) for _, start, stop, _ in job.pieces]

    def _get_ahead(self) -> None:
        with self._or_give_up():
            self._send_more()

    def _send_more(self) -> None:
        if not self._process:
            if self._budget_bytes and self._read_seconds >= _WORTH_SECONDS:
                self._process = ReaderProcess(self._storages, self._budget_bytes)
            return
        self._ready = self._ready or bool(self._process.receive(0))
        new_batches = 0
        while self._ready and len(self._sent) < _MAX_JOBS:
            if self._unsent:
                if not self._send(self._process, self._unsent[0]):
                    return
                self._unsent.popleft()
            elif new_batches == _NEW_BATCHES or len(self._batches) >= _MAX_BATCHES or not self._plan():
                return
            else:
                new_batches += 1

    def _send(self, process: ReaderProcess, job: _Job) -> bool:
        """Returns False if it must wait for room. One that can never fit is passed over."""
        listed = msgspec.msgpack.encode(job.pieces)
        if (size := job.size + len(listed)) > self._budget_bytes:
            return True
        if (offset := self._room_for(size)) is None:
            return False
        job.offset, self._end = offset, offset + size
        process.memory[offset + job.size : self._end] = listed
        process.send(Request(job.storage, offset, job.size, len(listed)))
        self._sent.append(job)
        return True

    def _room_for(self, size: int) -> int | None:
        if not self._sent:
            return 0
        oldest = self._sent[0].offset or 0
        if self._end + size <= (self._budget_bytes if self._end > oldest else oldest):
            return self._end
        return 0 if size <= oldest < self._end else None

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._process:
                self._process.close()
            self._process, self._ready, self._budget_bytes = None, False, 0
            if not self._closing:
                warnings.warn(f"the process that reads ahead has failed ({error}); going on without", stacklevel=1)
