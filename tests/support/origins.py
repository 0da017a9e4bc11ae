"""A caching bucket over a directory, and a record of what is asked of that origin."""

import os
from collections import Counter

from stoker.client.origins.folder import FolderOrigin
from tests.support.datasets import write_files


class Far:
    def __init__(self, path, monkeypatch):
        self.path, self.calls, self.ranges = path, Counter(), []
        self.before = {}  # by the name of a call, what to do first
        path.mkdir()
        for name in ("list", "stat", "read_into"):
            monkeypatch.setattr(FolderOrigin, name, self._watched(name, getattr(FolderOrigin, name)))

    def _watched(self, name, call):
        def watched(origin, *arguments):
            self.calls[name] += 1
            self.before.get(name, lambda *_: None)(*arguments)
            if name == "read_into":
                self.ranges += [(extent.key, extent.offset, extent.length) for extent, _ in arguments[0]]
            return call(origin, *arguments)

        return watched

    def write(self, files):
        """Each as a new file, so that its validator changes however coarse the clock is."""
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(write_files(self.path.parent, {"arriving": content}) / "arriving", self.path / name)
        return files

    def leave(self):
        self.path.rename(self.path.with_name("away"))

    def come_back(self):
        self.path.with_name("away").rename(self.path)

    def taken(self):
        """How many bytes have been read since the last time."""
        ranges, self.ranges = self.ranges, []
        return sum(length for _, _, length in ranges)


def cached(store, name="c"):
    return next(info.cached for info in store.buckets() if info.name == name)
