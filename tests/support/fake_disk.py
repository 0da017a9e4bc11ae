"""A disk that can fail at any call, and that forgets what POSIX lets it forget when its power is cut.

The real folder plays the kernel's cache: reads see every change at once. Beside it is a model of what is durable.
A file's contents are durable once that file is synced, and a change of names once its directory is synced.
A directory whose own name is lost takes its contents with it.
"""

import itertools
import os
import random
import shutil
import sys
from contextlib import contextmanager

from stoker.node.disk import Disk

# What may become of contents that were not synced.
TEARS = {
    "dropped": lambda data, at: b"",
    "truncated": lambda data, at: data[:at],
    "zeros": lambda data, at: data[:at].ljust(len(data), b"\0"),
    "garbage": lambda data, at: random.Random(at).randbytes(at) + data[at:],
    "kept": lambda data, at: data,
}


class Crash(BaseException):
    """The process is gone."""


class _File:
    def __init__(self, data=b""):
        self.data, self.synced = data, True


class _Directory:
    def __init__(self, names=()):
        self.durable = dict(names)
        self.changes = []  # each {name: file, directory or None}; one change is atomic

    def names(self, keep=lambda change: True):
        names = dict(self.durable)
        for change in filter(keep, self.changes):
            names |= change
        return {name: entry for name, entry in names.items() if entry}


def _load(path):
    if path.is_dir():
        return _Directory((child.name, _load(child)) for child in sorted(path.iterdir()))
    return _File(path.read_bytes())


def _state(directory, keep, tear, prefix=""):
    """(path, contents) for all that survives, parents first. A directory's contents are None."""
    for name, entry in sorted(directory.names(keep).items()):
        if isinstance(entry, _Directory):
            yield prefix + name, None
            yield from _state(entry, keep, tear, f"{prefix}{name}/")
        else:
            yield prefix + name, entry.data if entry.synced else tear(entry.data)


def _callers():
    """Every (module, line) in the node's code that led to this call, innermost first."""
    frame, site = sys._getframe(), []
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith("stoker.node."):
            site.append((module, frame.f_lineno))
    return tuple(site)


class FakeDisk(Disk):
    def __init__(self, root, skipped_sync=None):
        """What `root` holds now is durable. The sync at the call site `skipped_sync` will do nothing."""
        self.root = root
        self.calls = []
        self.sync_sites = set()
        self.fired = False  # whether the failure that was last asked for has happened
        self.dead = False
        self._skipped_sync = skipped_sync
        self._top = _load(root)
        self._changes = []  # of all directories
        self._files = {}  # by descriptor
        self._failure = None

    def fail(self, call, error=None, *, midway=False):
        """Crash at the call that has this number, counting from 0 now; or raise the errno `error` there, once.

        Midway, a write has stored half of its data, and any other call has had its whole effect.
        """
        self.fired, self._failure = False, (len(self.calls) + call, error, midway)

    def revive(self):
        """Serve the next process. The cache has survived, and nothing in it has become durable."""
        self.dead = False

    def cut_power(self, seed):
        """Rewrite the folder to a state that the disk could be found in. Go on with a new FakeDisk."""
        self._show(self._random_state(seed))

    def every_power_cut(self, seeds=range(2)):
        """Rewrite the folder to one state after another, and yield what led to each.

        These are every choice of unsynced name changes with every kind of tear, and then some random states.
        """
        seen = set()
        for label, state in itertools.chain(
            self._worst_states(), ((f"seed {n}", self._random_state(n)) for n in seeds)
        ):
            if state not in seen:
                seen.add(state)
                self._show(state)
                yield label

    def _worst_states(self):
        for kept in itertools.product([False, True], repeat=len(self._changes)):
            for name, tear in TEARS.items():
                state = self._state(kept, lambda data, tear=tear: tear(data, len(data) // 2))
                yield f"unsynced data {name}, in {[path for path, _ in state]}", state

    def _random_state(self, seed):
        rng = random.Random(seed)
        kept = [rng.random() < 0.5 for _ in self._changes]
        return self._state(kept, lambda data: rng.choice([*TEARS.values()])(data, rng.randint(0, len(data))))

    def _state(self, kept, tear):
        kept = set(map(id, itertools.compress(self._changes, kept)))
        return tuple(_state(self._top, lambda change: id(change) in kept, tear))

    def _show(self, state):
        self.dead = True
        shutil.rmtree(self.root)
        self.root.mkdir()
        for path, data in state:
            if data is None:
                (self.root / path).mkdir()
            else:
                (self.root / path).write_bytes(data)

    @contextmanager
    def _call(self, name):
        """Count a call, and fail it if its turn has come. Yields whether it is going to fail midway."""
        if self.dead:
            raise Crash
        number, error, midway = self._failure or (None, None, False)
        failing = number == len(self.calls)
        self.calls.append(name)
        if midway or not failing:
            yield failing
        if failing:
            self.fired, self.dead = True, not error
            raise OSError(error, os.strerror(error)) if error else Crash

    def _directory(self, path):
        directory = self._top
        for name in path.relative_to(self.root).parts:
            directory = directory.names()[name]
        return directory

    def _change(self, parent, change):
        self._directory(parent).changes.append(change)
        self._changes.append(change)

    def _really_syncs(self, depth=None):
        """One line that syncs directories at several depths counts as several sites."""
        self.sync_sites.add(site := (_callers(), depth))
        return site != self._skipped_sync

    def create(self, path):
        with self._call("create"):
            file = super().create(path)
            self._files[file.fd] = _File()
            self._change(path.parent, {path.name: self._files[file.fd]})
            return file

    def write(self, file, data):
        with self._call("write") as midway:
            data = data[: len(data) // 2] if midway else data
            super().write(file, data)
            self._files[file.fd].data, self._files[file.fd].synced = bytes(data), False

    def sync(self, file):
        with self._call("sync"):
            self._files[file.fd].synced |= self._really_syncs()

    def rename(self, source, target):
        assert source.parent == target.parent, "renaming across directories is not modelled"
        with self._call("rename"):
            super().rename(source, target)
            moved = self._directory(source.parent).names()[source.name]
            self._change(source.parent, {source.name: None, target.name: moved})

    def remove(self, path):
        with self._call("remove"):
            if path.exists():
                super().remove(path)
                self._change(path.parent, {path.name: None})

    def remove_tree(self, path):
        """As an operator's `rm -r` would, with no sync."""
        shutil.rmtree(path)
        self._change(path.parent, {path.name: None})

    def make_directory(self, path):
        with self._call("make_directory"):
            if not path.is_dir():
                super().make_directory(path)
                self._change(path.parent, {path.name: _Directory()})

    def sync_directory(self, path):
        with self._call("sync_directory"):
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))  # to fail as the real one does
            if self._really_syncs(len(path.relative_to(self.root).parts)):
                directory = self._directory(path)
                synced = set(map(id, directory.changes))
                self._changes = [change for change in self._changes if id(change) not in synced]
                directory.durable, directory.changes = directory.names(), []

    def space(self, path):
        with self._call("space"):
            return super().space(path)
