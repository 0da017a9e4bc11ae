"""MinIO and Azurite on loopback, and the environment that points a process at one of them and at nothing else."""

import base64
import hmac
import itertools
import os
import socket
import subprocess
import threading
import urllib.request
from contextlib import suppress
from email.utils import formatdate

import psutil
import pytest

from tests.support.proxy import Listener
from tests.support.stores import eventually

ACCOUNT, SECRET = "tester", base64.b64encode(b"not a secret at all").decode()
CLOUDS = [  # the servers' fixtures
    pytest.param("minio", marks=[pytest.mark.system, pytest.mark.cloud]),
    pytest.param("azurite", marks=[pytest.mark.system, pytest.mark.cloud, pytest.mark.azurite]),
]

_names = itertools.count()


class Server:
    def __init__(self, folder):
        up = [name for name, status in psutil.net_if_stats().items() if status.isup]
        assert up == ["lo"], "cloud SDKs call out by default, so run this through `scripts/test --cloud`"
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        command, environment = self._command()
        self._process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
        eventually(self._is_up)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def use(self, monkeypatch):
        """Point this process and its children here. Returns the URL of a new bucket."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        for name, value in self._environment().items():
            monkeypatch.setenv(name, value)
        return self._create(f"bucket-{next(_names)}")

    def _is_up(self):
        assert self._process.poll() is None, "the server has ended"
        with suppress(OSError):
            self._probe()
            return True


class Minio(Server):
    def client(self):
        import boto3  # slow, and most runs of the tests never need it

        keys = {"aws_access_key_id": ACCOUNT, "aws_secret_access_key": SECRET}
        return boto3.client("s3", endpoint_url=self.endpoint, region_name="us-east-1", **keys)

    def _command(self):
        return ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder], {
            "MINIO_ROOT_USER": ACCOUNT,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
        }

    def _probe(self):
        _request(f"{self.endpoint}/minio/health/cluster")

    def _environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCOUNT,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.endpoint,
            "AWS_CONFIG_FILE": str(self.folder / "no-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "no-credentials"),
        }

    def _create(self, bucket):
        self.client().create_bucket(Bucket=bucket)
        return f"s3://{bucket}"


class Azurite(Server):
    def _command(self):
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        options = ["--silent", "--skipApiVersionCheck", "--disableTelemetry", "--location", self.folder]
        return ["azurite-blob", *address, *options], {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{SECRET}"}

    def _probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def _environment(self):
        fields = f"AccountName={ACCOUNT};AccountKey={SECRET};BlobEndpoint={self.endpoint}/{ACCOUNT};"
        return {"AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{fields}"}

    def _create(self, bucket):
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = [
            "PUT",
            *[""] * 11,
            *map(":".join, headers.items()),
            f"/{ACCOUNT}/{ACCOUNT}/{bucket}",
            "restype:container",
        ]
        signature = base64.b64encode(hmac.digest(base64.b64decode(SECRET), "\n".join(lines).encode(), "sha256"))
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature.decode()}"
        _request(f"{self.endpoint}/{ACCOUNT}/{bucket}?restype=container", method="PUT", headers=headers)
        return f"az://{bucket}"


class Cutter(Listener):
    """A relay that closes the first connection to bring back more than so many bytes."""

    def __init__(self, port, after_bytes):
        super().__init__()
        self._port, self._after_bytes, self.cuts = port, after_bytes, 0
        self.endpoint = f"http://{self.address}"

    def _relay(self, client):
        server = socket.create_connection(("127.0.0.1", self._port))
        threading.Thread(target=self._pass_on, args=(client, server), daemon=True).start()
        self._pass_on(server, client)

    def _pass_on(self, source, target):
        passed = 0
        with source, suppress(OSError):
            while data := source.recv(2**16):
                if (passed := passed + len(data)) > self._after_bytes and not self.cuts:
                    self.cuts += 1
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def _request(url, **options):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(url, **options), timeout=30).close()
