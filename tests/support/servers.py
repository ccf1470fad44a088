"""S3 servers on loopback, and a proxy in front of them that counts requests and injects faults."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from typing import NamedTuple

import boto3
import botocore.config
import botocore.exceptions
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

BUCKET = "checkpoints"
_SIGNATURE = ("authorization", "x-amz-date", "x-amz-content-sha256")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def client_for(port):
    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        region_name="us-east-1",
        config=botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=10),
    )


@contextlib.contextmanager
def _serving(command, port, folder):
    environment = os.environ | {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)
    try:
        client = client_for(port)
        for _ in range(300):
            with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                # A new SeaweedFS takes one object, then stalls for 15 seconds while it makes more volumes.
                for number in range(4):
                    client.put_object(Bucket=BUCKET, Key=f"ready-{number}", Body=bytes(5000))
                break
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.2)
        else:
            pytest.fail(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
        yield port
    finally:
        process.kill()
        process.wait()


def moto(folder):
    (port,) = free_ports(1)
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def seaweedfs(folder):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS's `weed` on PATH")
    names = [
        f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        "weed",
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += [
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
        "-master.raftHashicorp",
    ]
    return _serving(command + [f"-{name}={port}" for name, port in ports.items()], ports["s3.port"], folder)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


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
    """`fault` sees each request, may change its headers, and returns None, a status or a misbehaviour."""

    def __init__(self, port):
        self.port, self.log = port, []
        self.fault = lambda request: None
        self.prefix = uuid.uuid4().hex
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.client = client_for(port)
        self._proxy = _QuietServer(("127.0.0.1", 0), _Proxy)
        self._proxy.bucket = self
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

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
