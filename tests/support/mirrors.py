"""A bucket that is mirrored to a directory, with a log of what reaches that."""

from stoker.client.origins.folder import FolderOrigin
from stoker.format.checksum import crc32c
from stoker.format.plan import Source
from tests.support.kept import Kept


class Mirrored(Kept):
    def __init__(self, folder, monkeypatch, **options):
        self.root, self.log, self.before_write = folder / "origin", [], lambda key: None
        self.root.mkdir()
        write, delete = FolderOrigin.write, FolderOrigin.delete

        def logged_write(origin, key, chunks):
            chunks = list(chunks)
            self.before_write(key)  # as when a request has left, and not yet arrived
            self.log.append(key)
            return write(origin, key, chunks)

        def logged_delete(origin, keys):
            self.log += [f"-{key}" for key in keys]
            delete(origin, keys)

        monkeypatch.setattr(FolderOrigin, "write", logged_write)
        monkeypatch.setattr(FolderOrigin, "delete", logged_delete)
        super().__init__(folder / "store", 1, **{"origin": str(self.root), "mirror": True} | options)

    def origin(self):
        return {str(path.relative_to(self.root)): path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def lag(self):
        return self.store.buckets()[0].lag

    def share(self, key, ranges):
        """As an incremental checkpoint does. `compose` would write the bytes of what is at the origin anew."""
        sources = [Source(stop - at, bytes.fromhex(self.bucket.stat(name).version), at) for name, at, stop in ranges]
        draft = self.bucket._channel.draft()
        draft.compose(key, sources, crc32c(b"".join(self.bucket.get_ranges(ranges))), None)
        return draft

    def evict(self):
        self.store.configure_bucket("b", ttl="1s")
        self.ahead += 2
        self.gc()
