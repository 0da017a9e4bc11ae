"""Kills, freezes, wipes and corrupts the processes of a 4+2 store while clients use it, and checks every answer.

A round picks at most two nodes to hurt, and may also hurt the catalog, the keeper and a writer. The next round starts
only once the store has healed, so the faults stay within what the code must survive. The seed repeats the choices
of faults and operations, though not their timing.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import stoker
from stoker.keeper.fsck import fsck
from stoker.keeper.site import Site
from tests.chaos import clients
from tests.support.stores import STOKER, Cluster, eventually

M = 2
KEEPER = ["--grace=0s", "--repair-after=2s", "--repair-rate=off", "--scrub-every=2m"]
KEEPER += ["--backup-every=20s", "--backup-keep=1"]
KINDS = [clients.Writer] * clients.WRITERS + [clients.Reader] * 2 + [clients.Victim]


class Clients:
    def __init__(self, path, seed):
        self._spawn = spawn = multiprocessing.get_context("spawn")
        self._path, self._seed = path, seed
        self.acknowledged = spawn.RawArray("q", clients.WRITERS * clients.SLOTS)
        self.steps, self._stopping = spawn.RawArray("q", len(KINDS)), spawn.RawValue("b")
        self._running = [self._start(number) for number in range(len(KINDS))]

    def _start(self, number):
        ours, theirs = self._spawn.Pipe()
        arguments = KINDS[number], self._path, number, self._seed, self.acknowledged, self.steps, self._stopping, theirs
        process = self._spawn.Process(target=clients.work, args=arguments, daemon=True)
        process.start()
        return process, ours

    def kill_victim(self):
        self.check()
        self._running[-1][0].kill()
        self._running[-1][0].join()
        self._seed += 1
        self._running[-1] = self._start(len(KINDS) - 1)

    def check(self):
        assert all(process.is_alive() for process, _ in self._running), "a client failed; see above"

    def catch_up(self):
        """Wait until every call that began before now has ended."""
        before = list(self.steps)
        eventually(lambda: self.check() or all(a > b for a, b in zip(self.steps, before, strict=True)), 120)

    def stop(self):
        self._stopping.value = 1
        return [pipe.recv() for _, pipe in self._running]


class Chaos:
    def __init__(self, cluster, users, seed):
        self.cluster, self.users, self.chance = cluster, users, random.Random(seed)
        self.store = cluster.connect()
        self.faults = Counter()
        self.frozen = set()
        self.corrupted = 0  # chunk files

    def round(self):
        chance = self.chance
        nodes = chance.sample(range(self.cluster.nodes), chance.choice([1, M, M]))
        choices = [(fault, f"node {n}") for n in nodes for fault in (self.kill, self.freeze, self.wipe, self.corrupt)]
        choices += [(fault, role) for role in ("catalog", "keeper") for fault in (self.kill, self.freeze)]
        choices += [(self.kill_writer, ""), (self.kill_pass, "repair"), (self.kill_pass, "gc")]
        chosen = chance.sample(choices, chance.randint(4, 8))
        for fault, target in chosen:
            name = f"{fault.__name__.removesuffix('_pass').replace('_', ' ')} {target}".strip()
            print(name, end="; ", flush=True)
            fault(target)
            self.faults[name.rstrip(" 0123456789")] += 1
            time.sleep(chance.uniform(0, 0.6))
        if self.frozen:
            time.sleep(chance.choice([0, 1, 1, 9]))  # long enough, at times, to be taken for down and repaired around
        while self.frozen:
            self.cluster.thaw(self.frozen.pop())
        self.heal(by_hand=any(fault == self.corrupt for fault, _ in chosen), patient=chance.random() < 0.5)
        print(f"healed ({self.faults.total()} faults)", flush=True)

    def kill(self, role):
        self.cluster.kill(role)
        self.frozen.discard(role)

    def freeze(self, role):
        eventually(lambda: self.cluster.freeze(role))
        self.frozen.add(role)

    def wipe(self, role):
        self.cluster.wipe(int(role.split()[1]))
        self.frozen.discard(role)

    def corrupt(self, role):
        files = sorted(self.cluster.path.glob(f"nodes/{role.split()[1]}/chunks/*/*"))
        chance = random.Random(self.chance.random())
        for file in chance.sample(files, (len(files) + 1) // 2):
            with suppress(FileNotFoundError), file.open("r+b") as stream:  # the keeper is deleting, too
                at = chance.randrange(os.fstat(stream.fileno()).st_size + 1)
                match chance.choice(["scribble", "scribble", "cut", "delete"]):
                    case "scribble":
                        os.pwrite(stream.fileno(), chance.randbytes(chance.choice([8, 4096])), at)
                    case "cut":
                        stream.truncate(at)
                    case "delete":
                        file.unlink()
                self.corrupted += 1

    def kill_writer(self, _):
        self.users.kill_victim()

    def kill_pass(self, command):
        """Start a pass beside the keeper's own, and kill it wherever it has got to."""
        process = self._command(command, *["--grace=0s"] * (command == "gc"))
        time.sleep(self.chance.uniform(0.4, 1.2))
        process.kill()
        process.wait()

    def _command(self, *arguments):
        environment = os.environ | {"STOKER_STORE": str(self.cluster.path)}
        return subprocess.Popen([*STOKER, *arguments], env=environment, stdout=subprocess.DEVNULL)

    def heal(self, by_hand, patient):
        """The keeper sees lost nodes by itself. Silent damage would wait for its scrub, so that takes a repair."""
        site = Site(self.store)
        eventually(lambda: self.users.check() or not (site.probe() or site.in_state("down")), 120)
        self.users.catch_up()
        if by_hand or not patient:
            for process in [self._command("repair") for _ in range(1 + patient)]:
                assert process.wait() == 0, "a repair failed"
        eventually(lambda: self.users.check() or not self.store.status().blocks.degraded, 120)
        report = fsck(site)
        if not (report.sound or report.lost):  # a move that began before a fault may have kept a chunk that it hurt
            assert self._command("repair").wait() == 0, "a repair failed"
            report = fsck(site)
        assert report.sound and not report.unknown_chunks, report


def verify(path, acknowledged, results):
    """With no server left, from the disks alone. Returns how many objects were checked."""
    with stoker.connect(path) as store:
        checked = 0
        for name, prefix, model in filter(None, results):
            assert clients.contents(store.bucket(name), prefix) == model, f"{prefix} is not as it was acknowledged"
            checked += len(model)
        for at, serial in enumerate(acknowledged):
            writer, slot = divmod(at, clients.SLOTS)
            for half in "ab" if serial else "":
                bucket = store.bucket(list(clients.BUCKETS)[writer % 2])
                assert clients.serial_of(bucket.get(f"pairs/{writer}/{slot}/{half}")) == serial
                checked += 1
        report, blocks = fsck(Site(store)), store.status().blocks
        assert report.sound and not (blocks.degraded or blocks.lost), report
        return checked, blocks


def run(path, faults, seed, log):
    with Cluster(path, options=KEEPER, log=log) as cluster:
        for name, compression in clients.BUCKETS.items():
            cluster.connect().create_bucket(name, compression=compression)
        users = Clients(path, seed)
        chaos = Chaos(cluster, users, seed)
        eventually(lambda: users.check() or min(users.steps) > 10)
        while chaos.faults.total() < faults:
            chaos.round()
        results, stats = zip(*users.stop(), strict=True)
    checked, blocks = verify(path, users.acknowledged, results)
    totals = sum(map(Counter, stats), Counter())
    print(f"{chaos.faults.total()} faults: " + ", ".join(f"{name} {n}" for name, n in sorted(chaos.faults.items())))
    print(f"{chaos.corrupted:,} chunk files were damaged")
    print(
        f"{sum(users.steps):,} operations, none failed; {totals['rebuilds']:,} rebuilds, {totals['retries']:,} retries"
    )
    print(f"nothing lost: {checked:,} objects in {blocks.total:,} blocks, {blocks.degraded} degraded")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="make the store here, and leave it")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory(prefix="stoker-chaos-") as folder, Path(folder, "log").open("a+") as log:
        try:
            run(options.keep or Path(folder, "store"), options.faults, options.seed, log)
        except BaseException:
            log.seek(0)
            print("\nthe end of the store's log:\n", *log.readlines()[-40:], sep="", file=sys.stderr)
            print(f"to repeat: scripts/chaos --faults {options.faults} --seed {options.seed}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
