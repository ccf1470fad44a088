"""Stores that lack a feature, are far away or throttle, and credentials that come from a mock on loopback."""

import contextlib
import http.server
import json
import threading
from collections import Counter

import numpy as np
import pytest

import embzarr
from benchmarks.servers import free_ports
from embzarr import StorageError, UsageError
from embzarr.storage import clients, open_store, retries
from tests.storage.test_remote import SMALL, VALUES, quick_retries, weight  # noqa: F401
from tests.support.servers import Refusal


@pytest.mark.parametrize("how", ["by the store", "by a setting"])
def test_conditional_writes_may_be_ruled_out(bucket, monkeypatch, how):
    if how == "by a setting":
        monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    refused = []
    bucket.fault = lambda request: (
        refused.append(request) or 501 if "if-none-match" in request.headers else None
    )
    for name in "ab":
        embzarr.write(f"{bucket.url}/{name}", SMALL)
    np.testing.assert_array_equal(weight(f"{bucket.url}/b"), SMALL["t"])
    assert len({request.path for request in refused}) == (how == "by the store"), "it asks only once"
    with pytest.raises(StorageError, match="already exists"):
        embzarr.write(f"{bucket.url}/a", SMALL)


@pytest.mark.stores("google")
@pytest.mark.parametrize("rows", [30_000, 60_000])
def test_a_slow_link_is_only_slow(bucket, monkeypatch, rows):
    """Each large request takes several times as long as a store may be silent."""
    monkeypatch.setattr(clients, "SILENCE", 0.5)
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    bucket.bytes_per_second = 4 * 2**20
    embzarr.write(f"{bucket.url}/c", {"t": VALUES[:rows]})
    monkeypatch.setenv("GOOGLE_USER_AGENT", "a new client, which has not been allowed more time")
    bucket.log.clear()
    np.testing.assert_array_equal(weight(f"{bucket.url}/c"), VALUES[:rows])
    assert bucket.log[0][0].headers["user-agent"].startswith("a new client")
    assert sum(size for _, size in bucket.log) < 1.05 * VALUES[:rows].nbytes


def test_a_store_that_hangs_is_not_taken_for_a_slow_link(bucket, monkeypatch):
    monkeypatch.setattr(clients, "SILENCE", 0.3)
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    ended = threading.Event()
    bucket.fault = lambda request: ended.wait() and "drop" if "c.0.0" in request.path else None
    try:
        with pytest.raises(StorageError, match="TimedOut.*gave up"):
            embzarr.write(f"{bucket.url}/c", SMALL)
    finally:
        ended.set()


@pytest.mark.parametrize("fault", [Refusal(400, "RequestTimeout"), Refusal(409, "OperationAborted"), "drop"])
@pytest.mark.parametrize("way", ["write", "stream", "archive"])
def test_a_file_with_a_failed_part_is_written_again(bucket, path, fault, way):
    failures, progress, url = [fault] * 4, [], f"{bucket.url}/c"
    bucket.fault = lambda request: failures.pop() if failures and "partNumber=2" in request.path else None
    if way == "stream":
        with embzarr.Writer(url) as writer:
            writer.stream_table("t", VALUES.shape, "float32").append(VALUES)
    elif way == "archive":
        embzarr.write(path, {"t": VALUES})
        embzarr.archive(path, url, compression=None, progress=lambda *counts: progress.append(counts))
        assert progress[-1][0] == progress[-1][1]
    else:
        embzarr.write(url, {"t": VALUES})
    np.testing.assert_array_equal(weight(url), VALUES)
    assert not failures
    assert not bucket.client.list_multipart_uploads(Bucket="checkpoints", Prefix=bucket.prefix).get("Uploads")


@pytest.mark.parametrize("code", ["SlowDown", "InternalError"])
@pytest.mark.parametrize("of_one_key", [False, True])
def test_a_delete_that_is_throttled_with_the_status_200_is_retried(bucket, code, of_one_key):
    embzarr.write(f"{bucket.url}/c", SMALL)
    error = f"<Error><Key>{bucket.prefix}/c/zarr.json</Key><Code>{{code}}</Code><Message>No</Message></Error>"
    refusals = [Refusal(200, code, f"<DeleteResult>{error}</DeleteResult>" if of_one_key else error)] * 5
    bucket.fault = lambda request: refusals.pop() if refusals and "?delete" in request.path else None
    (store := open_store(f"{bucket.url}/c")).delete(list(store.files()))
    assert not refusals and not bucket.names()


def test_a_bucket_in_another_region_says_what_to_set(bucket):
    bucket.fault = lambda request: 301
    with pytest.raises(StorageError, match="set AWS_REGION"):
        embzarr.open(f"{bucket.url}/c")


@pytest.mark.stores
def test_a_name_is_stored_as_it_is_given(bucket):
    for name in ("run #2? 100%", "é [x]+y", "a%2Fb"):
        embzarr.write(open_store(bucket.url).child(name).location, SMALL)
        assert f"{name}/zarr.json" in bucket.names() and name in open_store(bucket.url).children()
        assert "zarr.json" in open_store(bucket.url).child(name).files()


def test_a_marker_of_a_folder_is_not_in_it(bucket):
    bucket.put("run/", b"")
    embzarr.write(f"{bucket.url}/run/step-1", SMALL)
    assert open_store(f"{bucket.url}/run").children() == ["step-1"]


class Metadata(http.server.BaseHTTPRequestHandler):
    """An instance's metadata service, with one role."""

    def log_message(self, *_):
        pass

    def respond(self):
        self.server.asked[self.path] += 1
        keys = dict.fromkeys(["AccessKeyId", "SecretAccessKey", "Token"], "dummy")
        text = (
            json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"})
            if self.path.endswith("/role")
            else "role"
        )
        self.send_response(self.server.failures.pop() if self.server.failures else 200)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = respond


@pytest.fixture
def metadata_port(bucket, monkeypatch):
    (port,) = free_ports(1)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{port}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    return port


@contextlib.contextmanager
def metadata_server(port, failures=()):
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Metadata) as server:
        server.asked, server.failures = Counter(), list(failures)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.asked
        finally:
            server.shutdown()


def test_credentials_are_fetched_once_for_all_that_is_in_a_bucket(bucket, metadata_port):
    with metadata_server(metadata_port) as asked:
        for step in (1, 2):
            embzarr.write(f"{bucket.url}/step-{step}", {"t": VALUES}, step=step)
        assert embzarr.Run(bucket.url).latest().step == 2
    assert list(asked.values()) == [1, 1, 1]


def test_a_first_fetch_of_credentials_is_retried(bucket, metadata_port):
    with metadata_server(metadata_port, failures=[503] * 12) as asked:
        embzarr.write(f"{bucket.url}/c", SMALL)
    assert asked["/latest/api/token"] == 13


def test_a_metadata_server_that_is_not_there_is_waited_for_briefly(bucket, metadata_port, monkeypatch):
    monkeypatch.setattr(retries, "FOR_FIRST_CREDENTIALS", 0.1)
    with pytest.raises(StorageError, match=r"/latest/api/token.*for 0\.1 seconds"):
        embzarr.write(f"{bucket.url}/c", SMALL)
    monkeypatch.setattr(retries, "FOR_FIRST_CREDENTIALS", 10)
    with contextlib.ExitStack() as later:
        (timer := threading.Timer(0.3, later.enter_context, [metadata_server(metadata_port)])).start()
        embzarr.write(f"{bucket.url}/c", SMALL)
        timer.join()
    assert embzarr.verify(f"{bucket.url}/c").ok


def test_the_metadata_server_can_be_ruled_out(bucket, metadata_port, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "True")
    with metadata_server(metadata_port) as asked, pytest.raises(UsageError, match="no credentials.*DISABLED"):
        embzarr.open(f"{bucket.url}/c")
    assert not asked and not bucket.log


@pytest.mark.parametrize("endpoint", ["127.0.0.1:9", "http://127.0.0.1 :9", "http://"])
def test_an_endpoint_that_is_no_url_is_named(bucket, monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with pytest.raises(UsageError, match="AWS_ENDPOINT_URL is not a valid URL"):
        embzarr.open(f"{bucket.url}/c")
