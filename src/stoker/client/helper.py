"""Helper processes, for work beside a training loop.

In a thread, such work would wait for the loop's turn at the interpreter after each system call. A helper runs none
of the user's code and ends with its parent. The two share a socket and one piece of memory that has no name, so a
kill leaves nothing behind.
"""

import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PARENT_SECONDS = 0.1
_NOTICES = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1  # a scheduler's, which are for the parent


class Helper:
    """A process that runs `serve(setup, line, memory_fd)`. With `after_seconds` it first takes no CPU for so long."""

    def __init__(
        self,
        serve: Callable[[Any, socket.socket, int], None],
        setup: object,
        memory_fd: int,
        kind: int,
        after_seconds: float = 0,
    ) -> None:
        self._parent = os.getpid()
        self.line, theirs = socket.socketpair(type=kind)
        with theirs, open(os.memfd_create("stoker-setup"), "rb+") as file:
            pickle.dump(setup, file)
            file.seek(0)
            descriptors = file.fileno(), theirs.fileno(), memory_fd
            arguments = serve.__module__, serve.__name__, self._parent, after_seconds, *descriptors
            program = f"import sys; sys.path += {list(map(str, sys.path))!r}; import {__name__} as m; m.main{arguments}"
            unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, _NOTICES)  # inherited, so it is deaf from birth
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", program],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    process_group=0,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        self.pid = self._process.pid

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> int | None:
        """Returns its exit status, except in a forked child, whose helper it is not."""
        self.line.close()
        if os.getpid() != self._parent:
            return None
        self._process.kill()
        return self._process.wait()


def is_readable(line: socket.socket, within_seconds: float | None) -> bool:
    (poll := select.poll()).register(line, select.POLLIN)
    return bool(poll.poll(within_seconds and within_seconds * 1000))


def main(
    module: str, function: str, parent: int, after_seconds: float, setup_fd: int, line_fd: int, memory_fd: int
) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    time.sleep(after_seconds)
    with open(setup_fd, "rb") as file:
        setup = pickle.load(file)
    with suppress(ConnectionError):
        getattr(importlib.import_module(module), function)(setup, socket.socket(fileno=line_fd), memory_fd)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:  # its other children may hold the socket open
        time.sleep(_PARENT_SECONDS)
    os._exit(1)
