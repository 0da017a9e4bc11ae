"""A TCP proxy that holds back what callers send, while a file exists. It prints each caller's port and first line.

python -m benchmarks.delay_proxy HOST TARGET_HOST PORT FLAG SECONDS

The size of the file FLAG is how many bytes have come back while it existed.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


def _relay(receive: Callable[[], bytes], target: socket.socket) -> None:
    with suppress(OSError):
        while data := receive():
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _serve(
    caller: socket.socket, target: tuple[str, int], delay: Callable[[], float], count: Callable[[bytes], bytes]
) -> None:
    line: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def when_due() -> bytes:
        due, data = line.get()
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)
        return data

    with suppress(OSError), caller, socket.create_connection(target) as server:
        for end in (caller, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        os.write(1, b"%d %r\n" % (caller.getpeername()[1], caller.recv(40, socket.MSG_PEEK)))
        threading.Thread(target=_relay, args=(lambda: count(server.recv(2**18)), caller)).start()
        sending = threading.Thread(target=_relay, args=(when_due, server))
        sending.start()
        with suppress(OSError):
            while data := caller.recv(2**18):
                line.put((time.monotonic() + delay(), data))
        line.put((0, b""))
        sending.join()


def main() -> None:
    host, target_host, port, flag, seconds = sys.argv[1:]

    def delay() -> float:
        return float(seconds) if os.access(flag, os.F_OK) else 0

    def count(data: bytes) -> bytes:
        with counting, suppress(FileNotFoundError):
            os.truncate(flag, os.path.getsize(flag) + len(data))
        return data

    counting = threading.Lock()
    with socket.create_server((host, int(port)), backlog=1024) as listener:
        while True:
            threading.Thread(target=_serve, args=(listener.accept()[0], (target_host, int(port)), delay, count)).start()


if __name__ == "__main__":
    main()
