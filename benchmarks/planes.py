"""The test bed: a client's and a server's network namespace, joined by rate-limited veth planes that can fail.

with planes([1000, 1000, 500, 250]) as net, net.serve(folder) as store:
    net.black_hole(0)
    net.client.call(function, store.location)
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.namespaces import Namespace, namespace, received_bytes
from benchmarks.servers import Server, serving_stoker

QUEUE_MS = 50  # each direction of a plane is one FIFO, which drops what would wait for longer
BURST_BYTES = 256 * 1024  # tbf would cut up a 64 KiB GSO packet that did not fit


class Planes:
    """Rates are in Mbit/s each way, and count headers: TCP's payload can be 95.6% of them."""

    def __init__(self, client: Namespace, server: Namespace, rates: Sequence[float]) -> None:
        self.client, self.server, self.rates = client, server, list(rates)
        self.devices = [f"plane{plane}" for plane in range(len(rates))]
        self.client_hosts = [f"10.77.{plane}.1" for plane in range(len(rates))]
        self.server_hosts = [f"10.77.{plane}.2" for plane in range(len(rates))]
        self._ends = client, server
        self._nft("add table ip faults; add chain ip faults input { type filter hook input priority 0; }")
        for plane, device in enumerate(self.devices):
            client.run(*f"ip link add name {device} type veth peer name {device} netns {server.pid}".split())
            for end, hosts in ((client, self.client_hosts), (server, self.server_hosts)):
                end.run(
                    "ip", "-batch", "-", input=f"address add {hosts[plane]}/24 dev {device}\nlink set {device} up\n"
                )
            self.set_rate(plane, rates[plane])
            self._nft(
                f"add counter ip faults {device}; add chain ip faults {device}; "
                f"add rule ip faults input iifname {device} jump {device}"
            )

    def set_rate(self, plane: int, megabits: float) -> None:
        self.rates[plane] = megabits
        shape = f"tbf rate {megabits}mbit burst {BURST_BYTES} latency {QUEUE_MS}ms"
        for end in self._ends:
            end.run("tc", "qdisc", "replace", "dev", self.devices[plane], "root", *shape.split())

    def bytes_a_second(self) -> float:
        """Of all planes together, one way."""
        return sum(self.rates) * 1e6 / 8

    def black_hole(self, plane: int) -> None:
        """Packets are dropped as they arrive, at both ends, so no sender is told."""
        self._drop(plane, "")

    def lose(self, plane: int, share: float) -> None:
        """Drop this share of packets at random, each way. A GSO packet, of up to 64 KiB, is lost whole."""
        self._drop(plane, f"numgen random mod 1000000 < {round(share * 1e6)}")

    def heal(self, plane: int) -> None:
        self._nft(f"flush chain ip faults {self.devices[plane]}")

    def carried(self) -> list[int]:
        """Bytes by plane so far, both ways together, with those that a fault then dropped. Cheap enough to poll."""
        return [sum(received_bytes(device, end.pid) for end in self._ends) for device in self.devices]

    def dropped(self) -> list[int]:
        """Packets by plane that `black_hole` and `lose` have dropped so far."""
        totals = dict.fromkeys(self.devices, 0)
        for end in self._ends:
            for item in json.loads(end.run("nft", "--json", "list", "counters"))["nftables"]:
                if counter := item.get("counter"):
                    totals[counter["name"]] += counter["packets"]
        return list(totals.values())

    def overflowed(self) -> int:
        """Packets that full queues have dropped so far."""
        queues = (queue for end in self._ends for queue in json.loads(end.run("tc", "-json", "-s", "qdisc")))
        return sum(queue["drops"] for queue in queues)

    def serve(self, folder: Path, *options: str, planes: int | None = None) -> AbstractContextManager[Server]:
        """Six nodes and no bucket, on the first so many planes or on all. Connect to its folder from `client`."""
        hosts = [f"--host={host}" for host in self.server_hosts[:planes]]
        return serving_stoker(folder, *hosts, *options, through=self.server.command())

    def _drop(self, plane: int, condition: str) -> None:
        name = self.devices[plane]
        self._nft(f"flush chain ip faults {name}; add rule ip faults {name} {condition} counter name {name} drop")

    def _nft(self, script: str) -> None:
        for end in self._ends:
            end.run("nft", script)


@contextmanager
def planes(rates: Sequence[float] = (1000, 1000, 1000, 1000)) -> Iterator[Planes]:
    with namespace() as client, namespace() as server:
        yield Planes(client, server, rates)
