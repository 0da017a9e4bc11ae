"""`stoker cache` as real processes, each standing for one host's."""

import os
import signal
import subprocess

import psutil

from tests.support.stores import STOKER, eventually


class HostCache:
    """With a `name`, only those who are told of it use it. Without, it is the one that all programs find."""

    def __init__(self, cluster, *options, name=None, key=None):
        self.cluster, self.options = cluster, options or ("--memory=64MiB",)
        self.name = name and f"@stoker-test-{os.getpid()}-{name}"
        key = key or cluster.key
        self.environment = {
            "STOKER_STORE": cluster.location,
            "STOKER_ACCESS_KEY": key.access_key,
            "STOKER_SECRET_KEY": key.secret_key,
            "STOKER_HOST_CACHE": self.name or "",
        }

    def __enter__(self):
        return self.launch().ready()

    def __exit__(self, *exception):
        self.stop(signal.SIGKILL)

    def launch(self):
        command = [*STOKER, "cache", *map(str, self.options)]
        self.process = subprocess.Popen(command, env=os.environ | self.environment, stdout=subprocess.PIPE, text=True)
        return self

    def ready(self):
        line = self.process.stdout.readline()
        assert line.startswith("caching")
        self.address = line.split()[-1]
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        self.process.wait()
        self.process.stdout.close()

    def freeze(self):
        (process := psutil.Process(self.process.pid)).suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def connect(self, **options):
        """A store as a program on this cache's host sees it."""
        before = os.environ.get("STOKER_HOST_CACHE", "")
        os.environ["STOKER_HOST_CACHE"] = self.name or ""
        try:
            return self.cluster.connect(**options)
        finally:
            os.environ["STOKER_HOST_CACHE"] = before

    def info(self):
        """As of its last beat."""
        with self.cluster.connect(cache=False) as store:
            return next(info for info in store.caches() if info.address == self.address)


def sources(store, read):
    """How many bytes a read took from the nodes, and how many from caches. It must return that they were right."""
    before = store.stats()
    assert read()
    return tuple(store.stats()[name] - before[name] for name in ("bytes_from_nodes", "bytes_from_cache"))
