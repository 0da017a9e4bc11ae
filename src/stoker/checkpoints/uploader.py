"""The process that takes a save from staging memory to its place, and its parent's handle on it."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from stoker.checkpoints.meeting import blame
from stoker.checkpoints.places.base import Place
from stoker.checkpoints.run import Run
from stoker.checkpoints.saving import Job, Outcome, save
from stoker.checkpoints.staging import Staging
from stoker.client.helper import Helper, is_readable
from stoker.errors import Failure, OutcomeUnknown, StokerError

T = TypeVar("T")

_LENGTH_BYTES = 8
_LOOK_SECONDS = 1.0


class _Request(msgspec.Struct):
    size: int = 0  # of the staging memory
    job: Job | None = None
    stop: Failure | None = None  # another rank's, which ends the job that is running, if one is


class _Reply(msgspec.Struct):
    outcome: Outcome | None
    failure: Failure | None
    counts: dict[str, int]


class Uploader:
    """For one thread at a time. A process that has died is replaced at the next save."""

    def __init__(self, place: Place, staging: Staging) -> None:
        self._place, self._staging = place, staging
        self._helper: Helper | None = None

    def start(self) -> Helper:
        if self._helper and self._helper.has_ended():
            self.close()
        if not self._helper:
            self._helper = Helper(_serve, self._place, self._staging.fileno(), socket.SOCK_STREAM)
        return self._helper

    def prepare(self) -> None:
        """Have it map the staging memory before the first save."""
        _send(self.start().line, _Request(self._staging.size))

    def save(self, job: Job, others_failure: Callable[[], Failure | None]) -> Outcome:
        line, told = self.start().line, False
        try:
            _send(line, _Request(self._staging.size, job))
            while not is_readable(line, _LOOK_SECONDS):
                if not told and (failure := others_failure()):
                    _send(line, _Request(stop=failure))
                    told = True
            reply = _receive(line, _Reply)
        except OSError:
            status = self.close() or 0
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise OutcomeUnknown(f"its uploader {cause}, perhaps for want of memory; save again") from None
        with suppress(StokerError):
            if counters := self._place.counters():
                for name, count in reply.counts.items():
                    counters.add(name, count)
        if reply.failure:
            raise reply.failure.error()
        assert reply.outcome
        return reply.outcome

    def close(self) -> int | None:
        helper, self._helper = self._helper, None
        return helper.close() if helper else None


def _serve(place: Place, line: socket.socket, memory_fd: int) -> None:
    run, staging = Run(place), Staging(memory_fd)
    counted: dict[str, int] = {}

    def pause(seconds: float) -> None:
        if is_readable(line, seconds) and (failure := _receive(line, _Request).stop):
            raise failure.error()

    while True:
        request = _receive(line, _Request)
        staging.reserve(request.size)
        staging.touch()
        if not (job := request.job):
            continue
        reply = _Reply(None, None, {})
        try:
            reply.outcome = save(run, job, lambda start, stop: [staging.memory[start:stop]], pause)
            if counters := place.counters():
                totals = counters.totals()
                reply.counts, counted = {name: total - counted.get(name, 0) for name, total in totals.items()}, totals
        except Exception as error:
            reply.failure = None if reply.outcome else blame(job.team, error)
        _send(line, reply)


def _send(line: socket.socket, message: object) -> None:
    body = msgspec.msgpack.encode(message)
    line.sendall(len(body).to_bytes(_LENGTH_BYTES, "little") + body, socket.MSG_NOSIGNAL)


def _receive(line: socket.socket, kind: type[T]) -> T:
    return msgspec.msgpack.decode(_exactly(line, int.from_bytes(_exactly(line, _LENGTH_BYTES), "little")), type=kind)


def _exactly(line: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionError("the other side has ended")
        rest = rest[count:]
    return data
