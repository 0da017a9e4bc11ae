"""What a mirror must never do to an origin that others use too, or to bytes that only the origin has."""

import os
import shutil
import subprocess

import pytest

from stoker import AccessDenied, Conflict, InvalidInput, Unavailable
from stoker.catalog.messages import CommitGroup
from tests.support.kept import Kept, fail, objects, once
from tests.support.mirrors import Mirrored
from tests.support.stores import MiB, noise


def test_restoring_a_snapshot_deletes_only_what_the_bucket_wrote(tmp_path):
    (root := tmp_path / "origin").mkdir()
    (root / "theirs").write_bytes(b"1")
    (root / "empty").touch()
    kept = Kept(tmp_path / "store", 1)
    kept.bucket.snapshot("before")
    kept.store.configure_bucket("b", origin=root, mirror=True)
    (bucket := kept.store.bucket("b")).put("ours", b"2")
    bucket.mirror()
    assert bucket.restore("before") == bucket.mirror() == 1
    assert sorted(os.listdir(root)) == ["empty", "theirs"]


def test_a_write_that_expires_shows_the_origins_object_again(tmp_path, monkeypatch):
    kept = Mirrored(tmp_path, monkeypatch, mirror=False, expire={"": "1h"})
    (kept.root / "key").write_bytes(b"theirs")
    kept.bucket.put("key", b"ours")
    kept.ahead = 7200
    assert kept.gc().expired == 1 and objects(kept.bucket) == {"key": b"theirs"}


def test_what_somebody_writes_after_a_doubt_has_ended_stays(mirrored):
    bucket = mirrored.bucket
    bucket.put("key", b"ours")
    mirrored.before_write = once(fail)
    with pytest.raises(Unavailable):
        bucket.mirror()
    bucket.delete("key")
    bucket.mirror()
    mirrored.ahead += 86400
    (path := mirrored.root / "key").write_bytes(b"theirs")
    os.utime(path, (later := path.stat().st_mtime + 86400, later))
    assert bucket.mirror() == 0 and objects(bucket) == {"key": b"theirs"}


def test_a_rescue_whose_lease_has_ended_overwrites_nothing(mirrored):
    (mirrored.root / "key").write_bytes(old := noise(3 * MiB))
    mirrored.bucket.snapshot("then")
    mirrored.bucket.put("key", b"new")
    mirrored.intercept(CommitGroup, once(lambda: mirrored.sql("UPDATE leases SET expires = 1, lapsed = 1, ended = 1")))
    with pytest.raises(Conflict):
        mirrored.bucket.mirror()
    assert mirrored.origin() == {"key": old}
    mirrored.reopen()
    assert mirrored.bucket.mirror() == 1 and mirrored.bucket.at("then").get("key") == old


def test_nothing_changes_through_a_link_and_the_mirror_can_be_got_past_it(mirrored):
    bucket, root = mirrored.bucket, mirrored.root
    (root / "v2").mkdir()
    (root / "v2/old").write_bytes(b"theirs")
    (root / "latest").symlink_to("v2")
    bucket.put("latest/new", b"1")
    with pytest.raises(InvalidInput, match=r"until it is deleted or replaced.*behind a link"):
        bucket.mirror()
    for key in "latest/new", "latest/old":
        bucket.delete(key)
    bucket.put("last", b"2")
    with pytest.raises(InvalidInput, match=r"'latest/old' holds up.*off and on"):
        bucket.mirror()
    for setting in False, True:
        mirrored.store.configure_bucket("b", mirror=setting)
    assert bucket.mirror() == 1 and mirrored.origin() == {"v2/old": b"theirs", "last": b"2"}


def test_a_refusal_passes_no_version_over(mirrored):
    mirrored.before_write = once(lambda: fail(AccessDenied))
    for value in b"1", b"2":
        mirrored.bucket.put("key", value)
    with pytest.raises(AccessDenied, match="'key' holds up"):
        mirrored.bucket.mirror()
    assert mirrored.bucket.mirror() == 2


def test_a_file_keeps_its_mode(mirrored):
    (path := mirrored.root / "key").touch(0o600)
    mirrored.bucket.put("key", b"secret")
    assert mirrored.bucket.mirror() == 1 and path.stat().st_mode & 0o777 == 0o600


def test_mirroring_stays_on_while_an_object_needs_the_origins_bytes(mirrored):
    mirrored.bucket.put("key", value := noise(MiB))
    mirrored.bucket.mirror()
    mirrored.evict()
    mirrored.share("built", [("key", 0, MiB)]).commit()
    with pytest.raises(Conflict, match="'built' is built on"):
        mirrored.store.configure_bucket("b", mirror=False)
    mirrored.bucket.mirror()
    mirrored.store.configure_bucket("b", mirror=False)
    (mirrored.root / "key").unlink()
    assert objects(mirrored.bucket) == {"built": value}


@pytest.mark.system
def test_a_disk_that_is_not_mounted_is_an_outage(tmp_path):
    (root := tmp_path / "origin").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "stoker-test", root], check=True)
    try:
        bucket = Kept(tmp_path / "store", 1, origin=root, mirror=True).bucket
        bucket.put("old", b"1")
        assert bucket.mirror() == 1 and objects(bucket) == {"old": b"1"}
        shutil.copytree(root, tmp_path / "disk")
    finally:
        subprocess.run(["umount", root], check=True)
    bucket.put("new", b"2")
    with pytest.raises(Unavailable, match="empty mount point"):
        bucket.mirror()
    with pytest.warns(UserWarning, match="last knew"):
        assert objects(bucket) == {"old": b"1", "new": b"2"} and not os.listdir(root)
    shutil.copytree(tmp_path / "disk", root, dirs_exist_ok=True)
    assert bucket.mirror() == 1
