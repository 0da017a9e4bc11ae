"""`stoker serve`: a directory's catalog, nodes and keeper, each a process that is restarted when it exits."""

import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Self

import msgspec

from stoker.client.directory import StoreDirectory
from stoker.client.endpoint import TCP
from stoker.client.retry import Deadline
from stoker.deploy.roles import CatalogRole, KeeperRole, NodeRole, Role
from stoker.errors import Conflict, Failure, InvalidInput, StokerError, Unavailable
from stoker.format.tokens import Right
from stoker.format.traffic import TrafficClass
from stoker.keeper.settings import Settings
from stoker.transport.server import listen
from stoker.transport.service import OpenFile
from stoker.transport.wire import join_address, split_address

_log = logging.getLogger(__name__)

_LOCK_SECONDS = 3  # long enough for the roles of a supervisor that was just killed to notice
_START_SECONDS = 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 10.0
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# Without these glibc hands each freed batch back to the kernel, and the next one faults it in again.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(256 * 2**20), "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20)}


class _Child:
    def __init__(self, name: str, role: Role, lock: OpenFile) -> None:
        self._name = name
        self._role = role
        self._lock = lock  # each child holds it too, so it is held until the last of them has gone
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._stopped = threading.Event()
        self._reported = threading.Event()
        self._first_report: str | StokerError = Unavailable(f"the {name} did not start; see its output above")
        self._thread = threading.Thread(target=self._supervise, name=name, daemon=True)
        self._thread.start()

    def first_report(self) -> str | StokerError:
        """The address that it came up on, or why it did not."""
        self._reported.wait(_START_SECONDS)
        return self._first_report

    def stop(self) -> None:
        with self._starting:
            self._stopped.set()
            if self._process:
                self._process.kill()  # a role has no way to stop but to crash, so that way is always tested
        self._thread.join()

    def _supervise(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            try:
                cause = self._run_once()
            except OSError as error:
                cause = str(error)
            self._reported.set()
            if time.monotonic() - started > _FIRST_PAUSE_SECONDS * 10:
                pause = _FIRST_PAUSE_SECONDS
            if self._stopped.wait(pause):
                return
            _log.warning("restarting the %s, which stopped: %s", self._name, cause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _run_once(self) -> str:
        with self._starting:
            if self._stopped.is_set():
                return ""
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stoker.deploy.roles", *self._name.split()],  # the name is for `ps`
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._lock.fd],
                env=_MALLOC | os.environ,
            )
        with process:
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode(self._role) + b"\n")
            process.stdin.flush()
            cause = None
            for line in process.stdout:
                report = msgspec.json.decode(line, type=str | Failure)
                if isinstance(report, Failure):
                    cause = report.message
                elif not isinstance(self._role, KeeperRole):
                    self._role.ports = [split_address(address)[1] for address in report.split(",")]
                if not self._reported.is_set():
                    self._first_report = report.error() if isinstance(report, Failure) else report
                    self._reported.set()
        status = process.returncode
        return cause or (f"signal {-status}" if status < 0 else f"exit status {status}")


class Supervisor:
    """Entering starts the store and writes `env` in its directory; leaving stops it."""

    def __init__(
        self,
        path: Path,
        nodes: int | None,
        hosts: list[str],
        port: int,
        weights: dict[TrafficClass, float],
        keeper: Settings | None,
    ) -> None:
        if len(hosts) > 1 and (_EVERYWHERE.keys() & hosts or len(set(hosts)) < len(hosts)):
            raise InvalidInput(f"{', '.join(hosts)} are not planes; give each address once, and none that means all")
        for host in hosts:  # the roles would listen on one that is mistyped
            listen(host, 0).close()
        self.directory = StoreDirectory(path)
        existing = self.directory.node_count()
        if nodes is not None and nodes < existing:
            raise InvalidInput(f"{path} has {existing} nodes, all holding data; serve it with at least that many")
        self.nodes = nodes or existing
        self.location = ""
        self._hosts, self._port, self._weights, self._keeper = hosts, port, weights, keeper
        self._children: list[_Child] = []
        self._lock: OpenFile | None = None

    def __enter__(self) -> Self:
        deadline = Deadline(_LOCK_SECONDS)
        while not (lock := self.directory.lock(exclusive=True)):
            if not deadline.pause():
                raise Conflict(
                    f"{self.directory.path} is in use, by another `stoker serve` or by a program that has it open; "
                    "stop that first"
                )
        self._lock = lock
        try:
            self._start(lock)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.directory.withdraw()
        while self._children:
            self._children.pop().stop()
        self._lock = None

    def _start(self, lock: OpenFile) -> None:
        directory = self.directory
        directory.withdraw()  # whatever a killed supervisor left
        catalog = directory.open_catalog()
        admin_key, node_key = catalog.builtin_key(Right.ADMIN), catalog.builtin_key(Right.NODE)
        catalog.close()

        hosts, planes = self._hosts, len(self._hosts)
        self._children.append(_Child("catalog", CatalogRole(str(directory.path), hosts, [self._port] * planes), lock))
        if isinstance(address := self._children[0].first_report(), StokerError):
            raise address
        loopback = _EVERYWHERE.get(hosts[0])
        self.location = TCP + (join_address(loopback, split_address(address)[1]) if loopback else address)

        for number in range(self.nodes):
            path = str(directory.node_path(number))
            identity = catalog.store, catalog.public_key, self.location, node_key
            role = NodeRole(path, hosts, [0] * planes, *identity, self._weights)
            self._children.append(_Child(f"node {number}", role, lock))
        errors = [report for child in self._children[1:] if isinstance(report := child.first_report(), StokerError)]
        for error in errors:  # a bad disk must not keep the store down, but a mistake should be put right
            if isinstance(error, InvalidInput) or len(errors) == self.nodes:
                raise error
        if self._keeper:
            keeper = KeeperRole(str(directory.path), self.location, admin_key, self._keeper)
            self._children.append(_Child("keeper", keeper, lock))
        directory.announce(self.location, admin_key)
