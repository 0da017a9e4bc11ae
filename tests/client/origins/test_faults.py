"""MinIO behind a proxy that misbehaves: the right bytes, or a clear error."""

import re
import threading

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from stoker import Conflict, InvalidInput, Unavailable
from stoker.client.origins import cloud, open_origin
from stoker.format.extents import OriginExtent
from tests.support.clouds import ACCOUNT, SECRET
from tests.support.faulty_origin import FaultyOrigin, Reply, refusal
from tests.support.stores import MiB, noise

pytestmark = [pytest.mark.system, pytest.mark.cloud]

DATA = noise(10 * MiB)


@pytest.fixture
def proxy(minio, monkeypatch):
    monkeypatch.setattr(cloud, "RETRY_SECONDS", 1.0)
    with FaultyOrigin(minio.port) as proxy:
        proxy.url = minio.use(monkeypatch)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def origin(proxy):
    return open_origin(proxy.url)


@pytest.fixture
def put(minio, proxy):
    client = minio.client()
    return lambda key, data=b"data": client.put_object(Bucket=proxy.url[5:], Key=key, Body=data)["ETag"].strip('"')


def read(origin, validator, start, length):
    origin.read_into([(OriginExtent(length, "key", start, validator), memoryview(target := bytearray(length)))])
    return target


def keys(origin, *arguments):
    return [entry.key for entry in origin.list(*arguments)]


def test_hundreds_of_ranges_are_in_flight_at_once(proxy, origin, put):
    validator, barrier = put("key", DATA[:2000]), threading.Barrier(200, timeout=60)
    proxy.tamper = lambda request: (barrier.wait(), request.forward())[1]
    target = memoryview(bytearray(2000))
    origin.read_into([(OriginExtent(10, "key", at, validator), target[at : at + 10]) for at in range(0, 2000, 10)])
    assert target == DATA[:2000] and len(proxy.requests) == 200


@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (429, "TooManyRequests")])
def test_throttling_is_waited_out_within_a_deadline(proxy, origin, status, code):
    proxy.tamper = lambda _: refusal(status, code) if len(proxy.requests) % 3 else None
    entry = origin.write("key", [memoryview(b"data")])
    assert keys(origin) == ["key"] and origin.stat(["key"])[0].size == 4
    assert read(origin, entry.validator, 1, 3) == b"ata" and len(proxy.requests) == 12
    proxy.tamper = lambda _: refusal(status, code)
    for call in lambda: keys(origin), lambda: read(origin, entry.validator, 0, 4):
        with pytest.raises(Unavailable, match=code):
            call()


@pytest.mark.parametrize("odd", [False, True])
def test_empty_pages_do_not_end_a_listing(proxy, origin, put, odd):
    def page(request):
        if not request.is_listing:
            return None
        number = int(request.query.get("continuation-token", 0))
        held = {2: "a", 4: "b//c" if odd else "b", 5: "c"}.get(number, "")
        entry = f"<Key>{held}</Key><Size>4</Size><ETag>e</ETag><LastModified>2024-01-01T00:00:00Z</LastModified>"
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{number + 1}</NextContinuationToken>"
        body = f"<Contents>{entry}</Contents>" * bool(held) + more * (number < 7)
        return Reply(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    proxy.tamper = page
    if odd:
        with pytest.warns(UserWarning, match="b//c"):
            assert keys(origin) == ["a", "c"]
    else:
        assert keys(origin) == ["a", "b", "c"]
    assert proxy.requests[-1].query["continuation-token"] == "7"


def test_folder_markers_are_not_listed_but_empty_objects_are(origin, put):
    for key in "d/", "d-", "d/e/", "d/empty", "f/":
        put(key, b"")
    assert keys(origin) == ["d-", "d/empty"] and keys(origin, "d/") == ["d/empty"] and keys(origin, "f") == []


@pytest.mark.parametrize("odd", ["d//odd", "d/./odd", "d/odd%0D", "/odd"])
def test_a_key_that_cannot_be_read_costs_the_listing_no_other(proxy, origin, put, odd):
    """MinIO holds no such key, so the proxy renames one that it does hold."""

    def rename(request):
        if request.is_listing:
            reply = request.forward()
            shown = odd if "encoding-type" in request.query else odd.replace("%0D", "&#13;")
            reply.body = re.sub(rb"<Key>d/m</Key>", f"<Key>{shown}</Key>".encode(), reply.body)
            return reply if len(proxy.requests) % 2 else refusal(503, "SlowDown")
        return None

    others = ["a b+é", "d/.first", "d/z", "e"]
    for key in *others, "d/m":
        put(key)
    put("f/", b"")
    proxy.tamper = rename
    with pytest.warns(UserWarning, match="leaves out 1 objects.*odd"):
        assert keys(origin) == others
    with pytest.warns(UserWarning, match="leaves out"):
        assert keys(origin, "", "a b+é") == others[1:]


def cutting(proxy, then=lambda request: None):
    """Cut the first read halfway, and give those that follow to `then`."""

    def tamper(request):
        if sum(each.is_read for each in proxy.requests) > 1:
            return then(request)
        reply = request.forward()
        reply.cut_after = len(reply.body) // 2
        return reply

    proxy.tamper = tamper


@pytest.mark.parametrize("length", [1000, 4 * MiB])
def test_a_cut_reply_is_continued(proxy, origin, put, length):
    validator = put("key", DATA)
    cutting(proxy)
    assert read(origin, validator, 5, length) == DATA[5 : 5 + length] and len(proxy.requests) == 2


@pytest.mark.parametrize("deleted", [False, True])
def test_an_object_that_changes_halfway_through_a_reply_is_a_conflict(proxy, origin, put, minio, deleted):
    def change(request):
        minio.client().delete_object(Bucket=proxy.url[5:], Key="key") if deleted else put("key", DATA[::-1])

    validator = put("key", DATA)
    cutting(proxy, change)
    with pytest.raises(Conflict, match="changed or deleted"):
        read(origin, validator, 0, 2 * MiB)


def without(header):
    def tamper(request):
        """Signed anew, since the header is part of the signature."""
        kept = {name: request.headers[name] for name in {"host", "range", "if-match"} - {header} & {*request.headers}}
        signed = AWSRequest(request.method, f"http://{kept['host']}{request.path}", kept)
        S3SigV4Auth(Credentials(ACCOUNT, SECRET), "s3", "us-east-1").add_auth(signed)
        request.headers = dict(signed.headers)

    return tamper


def test_a_server_that_ignores_if_match_cannot_mix_versions(proxy, origin, put):
    validator = put("key", b"first")
    put("key", b"other")
    proxy.tamper = without("if-match")
    with pytest.raises(Conflict) as caught:
        read(origin, validator, 1, 3)
    assert "was replaced" in str(caught.value.__cause__)


def test_a_server_that_ignores_range_gives_small_objects_and_a_clear_error(proxy, origin, put):
    proxy.tamper = without("range")
    assert read(origin, put("key", DATA[: 3 * MiB]), MiB + 1, MiB) == DATA[MiB + 1 : 2 * MiB + 1]
    with pytest.raises(InvalidInput, match="ignores Range"):
        read(origin, put("key", DATA), 1, 10)


def test_a_cut_reply_is_not_continued_from_the_wrong_place(proxy, origin, put):
    validator = put("key", DATA[:1000])
    cutting(proxy, without("range"))
    with pytest.raises(Unavailable):
        read(origin, validator, 0, 1000)
    assert read(origin, validator, 0, 1000) == DATA[:1000]
