"""On loopback, a TCP proxy that can lose or cut replies, and a path that can fall silent."""

import math
import socket
import threading
from contextlib import suppress

from stoker.transport.wire import HEADER_BYTES, decode_header, split_address


def read_message(connection):
    head = connection.recv(HEADER_BYTES, socket.MSG_WAITALL)
    if not head:
        return b""
    header = decode_header(head)
    rest = header.token_bytes + header.body_bytes + header.payload_bytes
    return head + connection.recv(rest, socket.MSG_WAITALL)


class Listener:
    """While it is entered, gives each client on loopback to `_relay` in a thread of its own."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()


class Proxy(Listener):
    """`tamper(request, reply)` returns what to pass on. After anything but the reply, the connection is closed."""

    def __init__(self, target, tamper):
        super().__init__()
        self._target = split_address(target.removeprefix("tcp://"))
        self._tamper = tamper

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            while request := read_message(client):
                server.sendall(request)
                reply = read_message(server)
                client.sendall(passed := self._tamper(request, reply))
                if passed != reply:
                    return


class Link(Listener):
    """A path that can fall silent. It then holds what it is given, and delivers that once it has healed."""

    def __init__(self, target):
        super().__init__()
        self.carried, self.held, self.peers = 0, 0, set()
        self._target = split_address(target)
        self._allowed = math.inf
        self._changed = threading.Condition()

    def fall_silent(self, after_bytes=0):
        self._allowed = self.carried + after_bytes

    def heal(self):
        with self._changed:
            self._allowed = math.inf
            self._changed.notify_all()

    def __exit__(self, *exception):
        self.heal()
        super().__exit__()

    def _relay(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            self.peers.add(client.getpeername())
            (back := threading.Thread(target=self._pass, args=(server, client), daemon=True)).start()
            self._pass(client, server)
            back.join()

    def _pass(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(16384):
                with self._changed:
                    self.held += self.carried >= self._allowed
                    self._changed.wait_for(lambda: self.carried < self._allowed)
                    self.carried += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
