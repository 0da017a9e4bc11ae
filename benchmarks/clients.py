"""A client in a process of its own, which repeats a step while the benchmark causes faults and watches the clock."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from benchmarks.namespaces import Namespace

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.work", "benchmarks.s3_target", "benchmarks.faults"])


@dataclass(frozen=True)
class Work:
    step: Callable[[], int]  # returns the bytes that it moved
    stats: Callable[[], Mapping[str, int]] = dict
    threads: int = 1
    pause_seconds: float = 0  # between steps


class Span(NamedTuple):
    """One step, on the monotonic clock, which all processes share."""

    start: float
    end: float
    bytes: int
    error: str = ""

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Interval:
    """The steps that were under way at any time between two moments."""

    start: float
    end: float
    spans: list[Span]

    @classmethod
    def of(cls, spans: Sequence[Span], start: float, end: float) -> Self:
        return cls(start, end, [span for span in spans if span.end > start and span.start < end])

    def inside(self, span: Span) -> float:
        return min(span.end, self.end) - max(span.start, self.start)

    def bytes(self) -> float:
        """A step that lies across an edge counts in proportion."""
        return sum(span.bytes * self.inside(span) / span.seconds for span in self.spans)

    def rate(self) -> float:
        return self.bytes() / (self.end - self.start)

    def failed(self) -> int:
        return sum(bool(span.error) for span in self.spans)

    def milliseconds(self, quantile: float) -> float:
        times = sorted(span.seconds for span in self.spans)
        return 1000 * times[math.ceil(quantile * len(times)) - 1] if times else math.nan

    def milliseconds_by_time(self, quantile: float) -> float:
        """Each step weighs as much as it lasted, so that a stall is not hidden by the steps that it prevented."""
        left = quantile * sum(map(self.inside, self.spans))
        for span in sorted(self.spans, key=lambda span: span.seconds):
            if (left := left - self.inside(span)) <= 0:
                return 1000 * span.seconds
        return math.nan


class _Runner:
    """The client's side."""

    def __init__(self, work: Work) -> None:
        self._work, self._stopping = work, threading.Event()
        self._loops: list[Future[list[Span]]] = []

    def once(self, at: float = 0) -> Span:
        time.sleep(max(0, at - time.monotonic()))
        start = time.monotonic()
        try:
            size, error = self._work.step(), ""
        except Exception as failure:
            size, error = 0, repr(failure)
        return Span(start, time.monotonic(), size, error)

    def start(self) -> None:
        self._stopping.clear()
        threads = ThreadPoolExecutor(self._work.threads)
        self._loops = [threads.submit(self._loop) for _ in range(self._work.threads)]

    def stop(self) -> list[Span]:
        self._stopping.set()
        return [span for loop in self._loops for span in loop.result()]

    def stats(self) -> dict[str, int]:
        return dict(self._work.stats())

    def _loop(self) -> list[Span]:
        spans = [self.once()]
        while not self._stopping.wait(self._work.pause_seconds):
            spans.append(self.once())
        return spans


_runner: _Runner


def _prepare(inside: Namespace | None, make: Callable[..., Work], *arguments: object) -> None:
    global _runner
    if inside:
        inside.enter()
    _runner = _Runner(make(*arguments))


def _ask(method: str, *arguments: object) -> Any:
    return getattr(_runner, method)(*arguments)


class Client:
    """Entering calls `make(*arguments)` in a new process. Leaving kills that, whatever it is doing."""

    def __init__(self, make: Callable[..., Work], *arguments: object, inside: Namespace | None = None) -> None:
        self._prepare = partial(_prepare, inside, make, *arguments)

    def __enter__(self) -> Self:
        self._process = ProcessPoolExecutor(1, _CONTEXT)
        self._pid = self._process.submit(os.getpid).result()
        try:
            self._process.submit(self._prepare).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._process.shutdown()

    def once(self, at: float = 0) -> Future[Span]:
        """One step, now or at that moment."""
        return self._process.submit(_ask, "once", at)

    def start(self) -> None:
        self._process.submit(_ask, "start").result()

    def stop(self) -> list[Span]:
        """Waits for the steps that are under way."""
        return list(self._process.submit(_ask, "stop").result())

    def stats(self) -> Counter[str]:
        return Counter(self._process.submit(_ask, "stats").result())
