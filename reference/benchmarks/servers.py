"""A SeaweedFS server on loopback, with dummy keys and no telemetry."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "checkpoints"
KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def client_for(port: int) -> Any:
    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}, read_timeout=10),
    )


def environment_for(port: int) -> dict[str, str]:
    endpoint = f"http://127.0.0.1:{port}"
    return KEYS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3Server:
    """Any S3 server's process, with one bucket in it."""

    def __init__(self, command: list[str], port: int, folder: Path) -> None:
        self.port, self._command, self._folder = port, command, folder

    def start(self) -> None:
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder, env=os.environ | KEYS
            )

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def wait_until_ready(self) -> None:
        client = client_for(self.port)
        for _ in range(300):
            with suppress(BotoCoreError, ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                # A new SeaweedFS takes one object, then stalls for 15 seconds while it makes more volumes.
                for number in range(4):
                    client.put_object(Bucket=BUCKET, Key=f"ready-{number}", Body=bytes(5000))
                return
            if self._process.poll() is not None:
                break
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"{self._command[0]} did not start:\n{(self._folder / 'log').read_text()}")

    def __enter__(self) -> Self:
        self.start()
        self.wait_until_ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def seaweedfs(folder: Path) -> S3Server:
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = "weed server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false".split()  # noqa: SIM905
    command += [
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=64",
        "-master.raftHashicorp",
    ]
    return S3Server(command + [f"-{name}={port}" for name, port in ports.items()], ports["s3.port"], folder)
