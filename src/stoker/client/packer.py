"""Turns a stream of bytes into blocks, with a few in flight at once.

One large object and ten thousand small ones are the same thing here: ranges of the stream.
"""

import bisect
from collections import deque
from concurrent.futures import Future

from stoker.catalog.messages import Commit, CreateUpload, Put
from stoker.client.block_writer import write_block
from stoker.client.commit import check_receipt, send_commits
from stoker.client.lease import Lease, Leases
from stoker.client.process import this_process
from stoker.format.extents import BlockExtent, Extent, cut_extents
from stoker.format.ids import derive, new_id, new_stem
from stoker.format.layout import Layout
from stoker.format.plan import Source

# So many blocks are handed to the catalog as a part of an upload, which keeps both the writer's memory
# and the final commit small however long the stream is.
BLOCKS_PER_PART = 1024

_BLOCKS_IN_FLIGHT = 8
_FIRST_BUFFER_BYTES = 256 * 1024  # so that many open files with little in each take little memory
_NO_BUFFER = memoryview(b"")


class Packer:
    def __init__(self, leases: Leases) -> None:
        self.access = leases.access
        self.position = 0  # how many bytes have been appended
        self.upload: bytes | None = None  # which holds the parts, if there are any
        self._leases = leases
        self._lease: Lease | None = None
        self._block_bytes = 0
        self._buffer = _NO_BUFFER
        self._filled = 0
        self._flying: deque[Future[Layout]] = deque()
        self._layouts: list[Layout] = []  # of blocks that are durable but not yet in the catalog
        self._pieces: list[Extent | Source] = []  # the stream so far
        self._starts = [0]  # of each piece, and of the next
        self._error: BaseException | None = None

    def append(self, data: memoryview, *, stable: bool) -> None:
        """Add bytes to the stream. `stable` promises that they will not change before `finish` returns."""
        end = self._filled + len(data)
        if end < len(self._buffer):
            self._buffer[self._filled : end] = data
            self._filled = end
        elif data:
            try:
                self._append_across(data, stable)
            except BaseException as error:
                self._error = error  # the stream has a hole, whether or not the caller carries on
                raise
        self.position += len(data)

    def finish(self) -> list[Layout]:
        """Make the whole stream durable, and return the blocks that the commit must bring along."""
        if self._error:
            raise self._error
        buffer, self._buffer = self._buffer, _NO_BUFFER
        if self._filled:  # in this thread: a small write makes no hop
            self._layouts.append(self._store(buffer[: self._filled], buffer, self._next_block(self._filled)))
        self._land(0)
        if self._lease:
            self._lease.grant()  # renews it, if the caller took its time
        return self._layouts

    def pieces(self, start: int, stop: int) -> list[Extent | Source]:
        """What a range of the finished stream is made of."""
        if start == stop:
            return []
        first = bisect.bisect_right(self._starts, start) - 1
        if stop <= self._starts[first + 1]:
            return [self._pieces[first].cut(start - self._starts[first], stop - start)]
        last = bisect.bisect_left(self._starts, stop)
        return list(cut_extents(self._pieces[first:last], self._starts[first], start, stop))

    def _append_across(self, data: memoryview, stable: bool) -> None:
        if self._error:
            raise self._error
        if self._lease is None:
            self._lease = self._leases.current()
            self._block_bytes = self._lease.grant().code.block_bytes
        while data:
            count = min(len(data), self._block_bytes - self._filled)
            if stable and count == self._block_bytes:
                self._launch(data[:count], None)
            else:
                self._reserve(self._filled + count)
                self._buffer[self._filled : self._filled + count] = data[:count]
                self._filled += count
                if self._filled == self._block_bytes:
                    buffer, self._buffer, self._filled = self._buffer, _NO_BUFFER, 0
                    self._launch(buffer, buffer)
            data = data[count:]

    def _reserve(self, size: int) -> None:
        if size > len(self._buffer):
            buffers, old = this_process().buffers, self._buffer
            wanted = _FIRST_BUFFER_BYTES if size <= _FIRST_BUFFER_BYTES and not self._pieces else self._block_bytes
            self._buffer = buffers.take(wanted)[:wanted]
            if old:
                self._buffer[: self._filled] = old[: self._filled]
                buffers.give(old)

    def _next_block(self, length: int) -> bytes:
        assert self._lease
        block = self._lease.new_id()
        self._pieces.append(BlockExtent(length, block, 0))
        self._starts.append(self._starts[-1] + length)
        return block

    def _store(self, data: memoryview, buffer: memoryview | None, block: bytes) -> Layout:
        assert self._lease
        try:
            return write_block(self._lease, block, data)
        finally:
            if buffer:
                this_process().buffers.give(buffer)

    def _launch(self, data: memoryview, buffer: memoryview | None) -> None:
        self._land(_BLOCKS_IN_FLIGHT - 1)
        block = self._next_block(len(data))
        self._flying.append(this_process().workers.submit(lambda: self._store(data, buffer, block)))
        if len(self._layouts) + len(self._flying) >= BLOCKS_PER_PART:
            self._land(0)
            self._commit_part()

    def _land(self, leaving: int) -> None:
        while len(self._flying) > leaving:
            self._layouts.append(self._flying.popleft().result())

    def _commit_part(self) -> None:
        assert self._lease
        if self.upload is None:
            self.upload = new_id()
            self.access.call(CreateUpload(self.upload, "", self._lease.id))
        first = len(self._pieces) - len(self._layouts)
        # Its own checksum is left at zero: a part is never read, only composed into objects that have theirs.
        commit = Commit(new_stem(), [Put(str(first), 0, self._pieces[first:])], into=self.upload)
        check_receipt(*send_commits(self.access, self._layouts, [commit]))
        self._pieces[first:] = [Source(self._starts[-1] - self._starts[first], derive(commit.id, 0), 0)]
        del self._starts[first + 1 : -1]
        self._layouts = []
