"""One connection, of plain TCP or of the kernel's MPTCP, that sends as many bytes as it is asked for."""

import socket
import threading
import time
from contextlib import suppress

from benchmarks.clients import Work
from benchmarks.planes import Planes

TCP, MPTCP = socket.IPPROTO_TCP, socket.IPPROTO_MPTCP
_PORTS = {TCP: 7001, MPTCP: 7002}
_PIECE = memoryview(bytes(2**20))


def allow_mptcp(net: Planes) -> None:
    """The server announces its other addresses, and the client opens a subflow to each."""
    for end in (net.client, net.server):
        end.run("ip", "mptcp", "limits", "set", "subflows", "8", "add_addr_accepted", "8")
    for host, device in zip(net.server_hosts[1:], net.devices[1:], strict=True):
        net.server.run("ip", "mptcp", "endpoint", "add", host, "dev", device, "signal")


def _send(connection: socket.socket) -> None:
    with connection, suppress(OSError):
        while size := int.from_bytes(connection.recv(8, socket.MSG_WAITALL)):
            while size:
                size -= connection.send(_PIECE[:size])


def sending(protocol: int) -> Work:
    """A step takes one connection."""
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol)
    listener.bind(("", _PORTS[protocol]))
    listener.listen()

    def accept() -> int:
        threading.Thread(target=_send, args=(listener.accept()[0],), daemon=True).start()
        return 0

    return Work(accept)


def receiving(host: str, protocol: int, size: int) -> Work:
    """Its slowest slice is the longest time in which no byte arrived."""
    connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol)
    connection.settimeout(60)
    connection.connect((host, _PORTS[protocol]))
    buffer, stats = memoryview(bytearray(b"\1") * size), {"slowest_slice_us": 0}

    def receive(target: memoryview = buffer) -> int:
        connection.sendall(len(target).to_bytes(8))
        done, last = 0, time.monotonic()
        while done < len(target):
            if not (count := connection.recv_into(target[done : done + 2**18])):
                raise ConnectionResetError
            done, before, last = done + count, last, time.monotonic()
            stats["slowest_slice_us"] = max(stats["slowest_slice_us"], round((last - before) * 1e6))
        return done

    receive(buffer[: size // 8])  # in which the subflows open
    return Work(receive, lambda: stats)
