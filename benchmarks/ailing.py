"""Stoker, and MinIO in distributed mode, each as six nodes of which one can be frozen or slowed."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

import stoker
from benchmarks import servers
from benchmarks.namespaces import Namespace, namespace

SLOW_SECONDS = 0.1
HEALTHY, SLOWED, FROZEN = "healthy", "slowed", "frozen"
_HOST, _PROXY_HOST = "10.78.0.1", "10.78.0.2"


@dataclass(frozen=True)
class Ailing:
    location: str
    node: psutil.Process
    slow_flag: Path
    recover: Callable[[], None]

    @contextmanager
    def fault(self, kind: str) -> Iterator[None]:
        with ExitStack() as undo:
            if kind == FROZEN:
                self.node.suspend()
                undo.callback(self.node.resume)
            elif kind == SLOWED:
                self.slow_flag.touch()
                undo.callback(self.slow_flag.unlink)
            yield


@contextmanager
def ailing_stoker(folder: Path) -> Iterator[Ailing]:
    flag = folder.with_suffix(".slow")
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("slow_node")), os.environ.get("PYTHONPATH")]))
    hook = {"PYTHONPATH": path, "SLOW_NODE_FLAG": str(flag), "SLOW_NODE_SECONDS": str(SLOW_SECONDS)}
    with servers.serving_stoker(folder, "--no-keeper", **hook) as server, stoker.connect(folder) as store:

        def recover() -> None:
            time.sleep(0.3)
            while any(node.state != "up" for node in store.status().nodes):
                time.sleep(0.1)

        (node,) = (child for child in server.process.children() if child.cmdline()[-2:] == ["node", "0"])
        yield Ailing(server.location, node, flag, recover)


def _dialler(nodes: list[psutil.Process], proxy_log: Path) -> int:
    """Two nodes share one connection for small calls, which either may have opened. Find one that goes by the proxy."""
    for _ in range(100):
        ports = {int(line.split()[0]) for line in proxy_log.read_text().splitlines() if "/minio/grid/" in line}
        for number, node in enumerate(nodes):
            if number and any(link.laddr.port in ports for link in node.net_connections()):
                return number
        time.sleep(0.1)
    sys.exit("no MinIO node calls the first through its proxy; run this again")


@contextmanager
def minio_namespace() -> Iterator[Namespace]:
    """Where `ailing_minio` can run. In a container, distributed MinIO wants addresses outside 127.0.0.0/8."""
    with namespace() as inside:
        for host in (_HOST, _PROXY_HOST):
            inside.run("ip", "address", "add", f"{host}/32", "dev", "lo")
        yield inside


@contextmanager
def ailing_minio(folder: Path) -> Iterator[Ailing]:
    """The others know the first node by the address of a proxy. The client talks to one of them."""
    folder.mkdir()
    flag, ports = folder / "slow", range(9101, 9107)
    drives = [f"http://{_PROXY_HOST if port == ports[0] else _HOST}:{port}{folder}/{port}" for port in ports]
    proxy = ["-m", "benchmarks.delay_proxy", _PROXY_HOST, _HOST, str(ports[0]), str(flag), str(SLOW_SECONDS)]
    with ExitStack() as stack:
        stack.enter_context(servers.running([sys.executable, *proxy], folder / "proxy"))
        nodes = [
            stack.enter_context(servers.minio_process(folder / str(port), f"{_HOST}:{port}", drives)) for port in ports
        ]
        servers.create_s3_bucket(f"http://{_HOST}:{ports[1]}")
        entry = ports[_dialler(nodes, folder / "proxy.log")]
        time.sleep(2)  # it has a quorum before it has found every drive
        yield Ailing(f"http://{_HOST}:{entry}", nodes[0], flag, lambda: time.sleep(1))
