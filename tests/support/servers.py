"""S3 servers on loopback, and a proxy in front of them that counts requests and injects faults."""

import contextlib
import functools
import http.client
import http.server
import os
import shutil
import sys
import threading
import uuid
from typing import NamedTuple

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks import servers
from benchmarks.servers import BUCKET, S3Server, client_for

_SIGNATURE = ("authorization", "x-amz-date", "x-amz-content-sha256")
_client_for = functools.cache(client_for)


def moto(folder):
    (port,) = servers.free_ports(1)
    return S3Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def seaweedfs(folder):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS's `weed` on PATH")
    return servers.seaweedfs(folder)


def start(name, tmp_path_factory, running):
    server = {"moto": moto, "seaweedfs": seaweedfs}[name]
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


def sign_again(request, body):
    """A real server refuses a request whose signed headers were changed on the way."""
    headers = {name: value for name, value in request.headers.items() if name.lower() not in _SIGNATURE}
    unsigned = AWSRequest(request.method, f"http://{headers['host']}{request.path}", headers, body)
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
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers))
        fault = bucket.fault(request)
        if request.headers != dict(self.headers):
            sign_again(request, body)
        if isinstance(fault, int):
            return self.reply(fault, [("Content-Length", "0")], b"")
        if isinstance(fault, Refusal):
            data = f"<Error><Code>{fault.code}</Code></Error>".encode() * (self.command != "HEAD")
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
        self.wfile.write(data)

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
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.client = _client_for(port)
        self._proxy = _QuietServer(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket = self
        self.environment = servers.environment_for(self._proxy.server_port)

    def __enter__(self):
        threading.Thread(target=self._proxy.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=self.prefix + "/")
        return sorted(item["Key"].partition("/")[2] for page in pages for item in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}", Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{key}")
