"""Having the disk start on all of a request's ranges at once, and on nothing around them.

Left alone, the kernel reads one range at a time, and takes a shuffled sample for the start of a long read.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from stoker.transport.service import FileRange

_PROBES = 4
_ADVICE_BYTES = 128 * 1024  # the kernel cuts each piece of advice down to the disk's own read-ahead


def _is_cached(fd: int, offset: int) -> bool:
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    except OSError:  # the file system cannot say, as tmpfs cannot
        pass
    return True


def prefetch(ranges: Sequence[FileRange]) -> None:
    """Advice costs time even where all is cached, so a few ranges are tried first."""
    probed = ranges[:: -max(1, len(ranges) // _PROBES)]
    if all(_is_cached(file.fd, offset + length - 1) for file, offset, length in probed if file and length):
        return
    with suppress(OSError):
        for file, offset, length in ranges:
            if file is None:
                continue
            for at in range(offset, offset + length, _ADVICE_BYTES):
                os.posix_fadvise(file.fd, at, min(_ADVICE_BYTES, offset + length - at), os.POSIX_FADV_WILLNEED)
