import os

import pytest

from stoker.node.prefetch import prefetch
from stoker.transport.service import OpenFile
from tests.support.stores import KiB


@pytest.mark.parametrize("cached", [True, False])
def test_only_ranges_that_are_not_cached_are_asked_for_and_exactly(tmp_path, monkeypatch, cached):
    def miss(*arguments):
        raise BlockingIOError

    (tmp_path / "chunk").write_bytes(bytes(400 * KiB))
    file, advice = OpenFile(os.open(tmp_path / "chunk", os.O_RDONLY)), []
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, offset, length, kind: advice.append((offset, length)))
    monkeypatch.setattr(os, "preadv", (lambda *arguments: 1) if cached else miss)
    prefetch([(file, 5, 10), (None, 0, 10), (file, 0, 0), (file, 100 * KiB, 130 * KiB)])
    assert advice == ([] if cached else [(5, 10), (100 * KiB, 128 * KiB), (228 * KiB, 2 * KiB)])
