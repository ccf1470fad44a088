"""Object stores on loopback, and a proxy in front of them that counts requests and injects faults."""

import contextlib
import functools
import http.client
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote

import pytest
from azure.storage.blob import BlobServiceClient
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks import servers
from benchmarks.servers import BUCKET, S3Server, client_for
from tests.support import google_storage

AZURITE = Path(__file__).parents[1] / "storage/azurite/node_modules/.bin/azurite-blob"
ACCOUNT, ACCOUNT_KEY = "dummy", "ZHVtbXk="
_AZURE_KEY = {"account_name": ACCOUNT, "account_key": ACCOUNT_KEY}
_SIGNATURE = ("authorization", "x-amz-date", "x-amz-content-sha256")
_client_for = functools.cache(client_for)


def moto(folder):
    (port,) = servers.free_ports(1)
    return S3Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def seaweedfs(folder):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS's `weed` on PATH")
    return servers.seaweedfs(folder)


@contextlib.contextmanager
def azurite(folder):
    if not AZURITE.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs `npm ci` in {AZURITE.parents[2]}")
    (port,) = servers.free_ports(1)
    options = "--silent --disableTelemetry --inMemoryPersistence --skipApiVersionCheck --blobHost 127.0.0.1"
    command = [AZURITE, *options.split(), "--blobPort", str(port), "--blobKeepAliveTimeout", "600"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder, env=environment, text=True) as process:
        try:
            if not any("successfully listens" in line for line in process.stdout):
                raise RuntimeError("Azurite did not start")
            BlobServiceClient(f"http://127.0.0.1:{port}/{ACCOUNT}", _AZURE_KEY).create_container(BUCKET)
            yield SimpleNamespace(port=port)
        finally:
            process.kill()


def start(name, tmp_path_factory, running):
    server = {"moto": moto, "seaweedfs": seaweedfs, "azurite": azurite, "google": google_storage.serving}[
        name
    ]
    try:
        return running.enter_context(server(tmp_path_factory.mktemp(name)))
    except RuntimeError:  # another worker may take a free port before the server binds it
        return running.enter_context(server(tmp_path_factory.mktemp(name)))


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Refusal(NamedTuple):
    """A status, with the code that S3 gives in the body."""

    status: int
    code: str
    body: str = "<Error><Code>{code}</Code><Message>No</Message></Error>"


def sign_again(request, path, body):
    """A real server refuses a request whose signed headers were changed on the way."""
    headers = {name: value for name, value in request.headers.items() if name.lower() not in _SIGNATURE}
    unsigned = AWSRequest(request.method, f"http://{headers['host']}{path}", headers, body)
    S3SigV4Auth(Credentials("dummy", "dummy"), "s3", "us-east-1").add_auth(unsigned)
    request.headers.clear()
    request.headers.update(unsigned.headers)


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        bucket = self.server.bucket
        body = b"".join(map(self.rfile.read, bucket.paced(int(self.headers.get("Content-Length", 0)))))
        request = Request(self.command, unquote(self.path), dict(self.headers))
        fault = bucket.fault(request)
        if request.headers != dict(self.headers) and bucket.url.startswith("s3"):
            sign_again(request, self.path, body)
        if isinstance(fault, int):
            return self.reply(fault, [("Content-Length", "0")], b"")
        if isinstance(fault, Refusal):
            data = fault.body.format(code=fault.code).encode() * (self.command != "HEAD")
            return self.reply(fault.status, [("Content-Length", len(data))], data)
        if fault == "drop":
            self.close_connection = True
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", bucket.port)) as server:
            server.request(self.command, self.path, body, request.headers)
            response = server.getresponse()
            data = response.read()
        bucket.log.append((request, len(data)))
        if fault == "lose the reply":
            return self.reply(500, [("Content-Length", "0")], b"")
        skipped = (
            "connection",
            "transfer-encoding",
            *(() if self.command == "HEAD" else ("content-length",)),
        )
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in skipped]
        headers += [("Content-Length", len(data))] * (self.command != "HEAD")
        self.close_connection = fault == "cut the body"
        return self.reply(response.status, headers, data[: len(data) // 2] if self.close_connection else data)

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        source = io.BytesIO(data)
        for size in self.server.bucket.paced(len(data)):
            self.wfile.write(source.read(size))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class _QuietServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up on purpose here."""


class Bucket:
    """`fault` sees each request, may change its headers, and returns None or how to misbehave."""

    def __init__(self, port):
        self.port, self.log = port, []
        self.fault = lambda request: None
        self.prefix = uuid.uuid4().hex
        self.url = f"{self.SCHEME}://{BUCKET}/{self.prefix}"
        self.bytes_per_second = None
        """Of each connection."""
        self._proxy = _QuietServer(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket = self
        self.environment = self.environment_for(self._proxy.server_port)

    def paced(self, size):
        """The pieces in which that many bytes cross the link."""
        step = self.bytes_per_second // 20 if self.bytes_per_second else max(1, size)
        for start in range(0, size, step):
            time.sleep(0.05 * bool(start))
            yield min(step, size - start)

    def __enter__(self):
        threading.Thread(target=self._proxy.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()


class S3Bucket(Bucket):
    SCHEME, environment_for = "s3", staticmethod(servers.environment_for)
    client = property(lambda self: _client_for(self.port))

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=self.prefix + "/")
        return sorted(item["Key"].partition("/")[2] for page in pages for item in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}", Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")


class AzureBucket(Bucket):
    SCHEME = "az"

    def environment_for(self, port):
        return {
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
        }

    @functools.cached_property
    def client(self):
        return BlobServiceClient(f"http://127.0.0.1:{self.port}/{ACCOUNT}", _AZURE_KEY).get_container_client(
            BUCKET
        )

    def names(self):
        return sorted(
            name.partition("/")[2] for name in self.client.list_blob_names(name_starts_with=self.prefix)
        )

    def get(self, key):
        return self.client.download_blob(f"{self.prefix}/{key}").readall()

    def put(self, key, data):
        self.client.upload_blob(f"{self.prefix}/{key}", data, overwrite=True)

    def delete(self, key):
        self.client.delete_blob(f"{self.prefix}/{key}")


class GoogleBucket(Bucket):
    SCHEME = "gs"

    def environment_for(self, port):
        account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "dummy") | {
            "disable_oauth": True
        }
        return {
            "GOOGLE_BASE_URL": f"http://127.0.0.1:{port}",
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        }

    def names(self):
        return sorted(
            name.partition("/")[2] for name in list(google_storage.objects) if name.startswith(self.prefix)
        )

    def get(self, key):
        return google_storage.objects[f"{self.prefix}/{key}"].data

    def put(self, key, data):
        google_storage.objects[f"{self.prefix}/{key}"] = google_storage.Object.of(data)

    def delete(self, key):
        del google_storage.objects[f"{self.prefix}/{key}"]


BUCKETS = {"moto": S3Bucket, "seaweedfs": S3Bucket, "azurite": AzureBucket, "google": GoogleBucket}
