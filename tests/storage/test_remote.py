"""Object stores, against real servers."""

import contextlib
import functools
import http.server
import multiprocessing
import os
import pickle
import re
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

import embzarr
from embzarr import InvalidCheckpointError, StorageError, UnsupportedError, UsageError
from embzarr.checkpoint.tree import Tree
from embzarr.cli import main
from embzarr.storage import clients, open_store, retries
from embzarr.storage.base import Remains
from tests.support.models import Job, Table, assert_same
from tests.support.ranks import run
from tests.support.servers import Refusal

VALUES = np.random.default_rng(0).random((110_000, 32), np.float32)  # a multipart upload
SMALL = {"t": VALUES[:300]}
FILE = "c/tables/t/weight/c.0.0"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    for name, seconds in (("PATIENCE", 10), ("FIRST_PAUSE", 0.002), ("LONGEST_PAUSE", 0.02)):
        monkeypatch.setattr(retries, name, seconds)


def weight(url):
    return embzarr.open(url).tables["t"].weight


@pytest.mark.stores
def test_every_call_and_command(bucket, capsys):
    embzarr.write(f"{bucket.url}/c/", {"t": VALUES}, step=1)
    np.testing.assert_array_equal(weight(f"{bucket.url}/c"), VALUES)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(weight(f"{bucket.url}/c")))[[9, 3]], VALUES[[9, 3]]
    )
    for command in ("info c", "verify c", "archive c a", "diff c a", "quantize c q --bits=8", "verify a"):
        name, *words = command.split()
        assert main([name, *(word if word[0] == "-" else f"{bucket.url}/{word}" for word in words)]) == 0
    assert not any(request.method == "DELETE" or "delete" in request.path for request, _ in bucket.log)


@pytest.mark.stores("moto", "azurite", "google")
def test_row_reads_merge_their_requests(bucket):
    embzarr.write(f"{bucket.url}/c", {"t": VALUES})
    table = weight(f"{bucket.url}/c")
    ids = [0, 300, 600, 50_000, 100_000, 100_001]
    bucket.log.clear()
    np.testing.assert_array_equal(table[ids], VALUES[ids])
    assert len(bucket.log) == 1 + 3  # the file's tail, and three clusters of rows
    assert sum(size for _, size in bucket.log) < 160 * 2**10


def test_reads_and_writes_work_after_a_fork(bucket):
    embzarr.write(f"{bucket.url}/c", {"t": VALUES})
    table = weight(f"{bucket.url}/c")
    table[0]

    def in_child():
        embzarr.write(f"{bucket.url}/copy", {"t": table})
        with pytest.raises(InvalidCheckpointError):
            embzarr.open(f"{bucket.url}/absent")

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(40)
    child.kill()
    assert child.exitcode == 0
    np.testing.assert_array_equal(weight(f"{bucket.url}/copy"), VALUES)


@pytest.mark.stores("moto", "azurite", "google")
def test_a_sharded_model_resumes(bucket):
    environment, url = bucket.environment, f"{bucket.url}/c"

    def job(sharding, seed):
        os.environ.update(environment)
        model = Job([Table("t", sharding, 40_009)], "adagrad", head=True, seed=seed)
        model.load(url) if seed else model.train([0]).save(url)
        return model.values()

    expected = run(2, job, "row_wise", 0)[0]
    bucket.log.clear()
    assert_same(run(3, job, "column_wise", 1)[0], expected)
    manifests = [request.path for request, _ in bucket.log if request.path.endswith("zarr.json")]
    assert len(manifests) == len(set(manifests)) > 5


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda bucket: bucket.delete(FILE), "file-present"),
        (lambda bucket: bucket.put(FILE, b""), "file-size"),
        (lambda bucket: bucket.put(FILE, bucket.get(FILE)[:-9]), "file-size"),
        (lambda bucket: bucket.put(FILE, bucket.get(FILE)[:99]), "file-size"),
        (lambda bucket: bucket.put(FILE, b"x" + bucket.get(FILE)[1:]), "chunk-crc"),
    ],
)
@pytest.mark.stores
def test_damage(bucket, damage, rule):
    embzarr.write(f"{bucket.url}/c", SMALL)
    damage(bucket)
    with pytest.raises(InvalidCheckpointError, match=rf"c\.0\.0.*{rule}"):
        weight(f"{bucket.url}/c")[0]
    assert [problem.rule for problem in embzarr.verify(f"{bucket.url}/c").problems] == [rule]


@pytest.mark.stores
def test_taken_paths_are_refused(bucket):
    embzarr.write(f"{bucket.url}/c", SMALL)
    bucket.put("mine/notes.txt", b"mine")
    before = bucket.names()
    for name in ("c", "mine"):
        with pytest.raises(StorageError, match="already exists"):
            embzarr.write(f"{bucket.url}/{name}", SMALL, discard_incomplete=True)
    assert bucket.names() == before
    embzarr.write(f"{bucket.url}/min", SMALL)  # a mere prefix of a taken name


@pytest.mark.parametrize("stage", ["c.0.0", "weight/zarr.json", "run/zarr.json", "/c/zarr.json"])
@pytest.mark.stores("moto", "azurite", "google")
def test_a_failed_save_does_not_open_and_is_retried_only_on_request(bucket, stage, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    bucket.fault = lambda request: 503 if request.method == "PUT" and request.path.endswith(stage) else None
    with pytest.raises(StorageError, match="503"):
        embzarr.write(f"{bucket.url}/c", {"t": VALUES[300:600]})
    bucket.fault = lambda request: None
    with pytest.raises(InvalidCheckpointError, match="not a committed"):
        embzarr.open(f"{bucket.url}/c")
    with pytest.raises(StorageError, match="discard_incomplete=True"):
        embzarr.write(f"{bucket.url}/c", SMALL)
    embzarr.write(f"{bucket.url}/c", SMALL, discard_incomplete=True)
    np.testing.assert_array_equal(weight(f"{bucket.url}/c"), SMALL["t"])


@pytest.mark.stores
def test_a_writer_that_was_presumed_dead_cannot_commit(bucket):
    with contextlib.ExitStack() as stack:
        zombie = embzarr.Writer(f"{bucket.url}/c", step=1).__enter__()
        stack.enter_context(embzarr.Writer(f"{bucket.url}/c", step=2, discard_incomplete=True))
        with pytest.raises(StorageError, match="taken .* over"):
            zombie.__exit__(None, None, None)
    assert embzarr.open(f"{bucket.url}/c").step == 2 and embzarr.verify(f"{bucket.url}/c").ok


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "lose the reply", "cut the body", "delay"])
@pytest.mark.stores("moto", "azurite", "google")
def test_transient_faults_are_retried(bucket, fault):
    seen = set()

    def first_attempt_fails(request):
        identity = (
            request.method,
            re.sub("(uploadId|blockid)=[^&]*", "", request.path),
            request.headers.get("range"),
        )
        if identity in seen or (fault == "cut the body" and request.method != "GET"):
            return None
        seen.add(identity)
        return time.sleep(0.05) if fault == "delay" else fault

    bucket.fault = first_attempt_fails
    embzarr.write(f"{bucket.url}/c", {"t": VALUES})
    np.testing.assert_array_equal(weight(f"{bucket.url}/c"), VALUES)
    assert len(seen) > 10


@pytest.mark.parametrize("conditions", ["honoured", "ignored", "rejected"])
@pytest.mark.stores
def test_racing_saves_never_mix(bucket, conditions):
    if conditions != "honoured" and not bucket.url.startswith("s3"):
        pytest.skip("only imitations of S3 lack them")
    honours_conditions = conditions == "honoured"
    for attempt, together in enumerate([".embzarr-claims/zarr.json", "c.0.0"]):
        url, barrier = f"{bucket.url}/{attempt}", threading.Barrier(2)

        def fault(request, together=together, barrier=barrier):
            if (
                not honours_conditions
                and request.headers.pop("if-none-match", None)
                and conditions == "rejected"
            ):
                return Refusal(501, "NotImplemented")
            if request.method == "PUT" and request.path.endswith(together):
                with contextlib.suppress(threading.BrokenBarrierError):
                    barrier.wait(0.5)

        def save(step, url=url):
            try:
                embzarr.write(url, {"t": SMALL["t"] + step}, step=step)
            except StorageError as error:
                assert error.rule in ("commit-exclusive", "commit-immutable"), error
                return None
            return step

        bucket.fault = fault
        with ThreadPoolExecutor() as pool:
            winners = [step for step in pool.map(save, [1, 2]) if step]
        assert len(winners) == 1 or not (winners or honours_conditions)
        assert embzarr.verify(url).ok == bool(winners)
        if winners:
            np.testing.assert_array_equal(weight(url), SMALL["t"] + winners[0])
        # Where claims overwrite each other both saves may fail, one as late as its commit. But never
        # do both write data.
        chunk = f"{bucket.prefix}/{attempt}/tables/t/weight/c.0.0"
        uploads = sum(request.method == "PUT" and request.path.endswith(chunk) for request, _ in bucket.log)
        assert len(winners) <= uploads <= 1
    embzarr.write(f"{bucket.url}/alone", SMALL)


@pytest.mark.stores
def test_a_listing_of_several_pages(bucket):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: bucket.put(f"step-{i}/x", b""), range(1005)))
    assert len(set(open_store(bucket.url).children())) == 1005


@pytest.mark.stores("moto", "azurite", "google")
def test_denied_access_is_not_mistaken_for_damage(bucket):
    embzarr.write(f"{bucket.url}/c", SMALL)
    bucket.fault = lambda request: 403
    with pytest.raises(StorageError, match="403"):
        embzarr.open(f"{bucket.url}/c")


class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().do_GET()
        data = Path(self.translate_path(self.path)).read_bytes()
        part = data[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(data)}")
        self.send_header("Content-Length", len(part))
        self.end_headers()
        return self.wfile.write(part)


@pytest.mark.parametrize("handler", [RangeHandler, http.server.SimpleHTTPRequestHandler])
def test_a_web_server_is_read_only_and_must_serve_ranges(path, handler):
    embzarr.write(path, SMALL)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(handler, directory=path.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        with (
            contextlib.nullcontext()
            if handler is RangeHandler
            else pytest.raises(StorageError, match="Range request not supported")
        ):
            np.testing.assert_array_equal(weight(url)[[299, 1]], SMALL["t"][[299, 1]])
        with pytest.raises(UnsupportedError, match="read-only"):
            embzarr.write(f"{url}-2", SMALL)
        server.shutdown()


def test_bad_urls(path):
    for url, error in [
        ("ftp://a/b", UnsupportedError),
        ("s3://", UsageError),
        (Path("s3://a/b"), UsageError),
    ]:
        with pytest.raises(error):
            open_store(url)
    assert open_store(path.as_uri()).location == str(path)


def test_a_zarr_library_lists_a_copy_of_the_objects_without_a_warning(bucket, tmp_path):
    embzarr.write(f"{bucket.url}/c", SMALL)
    for name in bucket.names():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bucket.get(name))
    with warnings.catch_warnings(action="error"):
        assert "tables/t/weight" in dict(zarr.open_group(tmp_path / "c", mode="r").members(max_depth=None))


def test_a_checkpoint_of_format_1_0_opens_is_never_saved_onto_and_is_deleted_whole(bucket):
    frozen = Path(__file__).parents[2] / "conformance/frozen/1.0/adam/checkpoint"
    for file in filter(Path.is_file, frozen.rglob("*")):
        bucket.put(f"c/{file.relative_to(frozen)}", file.read_bytes())
    for name in "c", "killed":
        bucket.put(f"{name}/.embzarr-claim", b"1" * 32)
        bucket.put(f"{name}/.embzarr-claims/{'1' * 32}", b"")
    url, before = f"{bucket.url}/c", bucket.names()
    assert embzarr.open(url).version == "1.0" and embzarr.verify(url).ok
    with pytest.raises(StorageError, match="already exists"):
        embzarr.write(url, SMALL, discard_incomplete=True)
    assert bucket.names() == before
    store, killed = open_store(url), open_store(f"{bucket.url}/killed")
    assert killed.remains(killed.files()) == Remains.UNFINISHED
    assert store.delete([file.path for file in Tree(store).files()])
    assert killed.take_over() and killed.delete([])
    assert not bucket.names()


def test_an_outage_is_waited_out_for_as_long_as_promised_however_many_tries_that_takes(bucket, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 60)
    tries = Counter()

    def down_at_first(request):
        kind = request.method, "partNumber" in request.path, request.path.endswith("/c/zarr.json")
        tries[kind] += 1
        return ["drop", 503, 429][tries[kind] % 3] if tries[kind] < 30 else None

    bucket.fault = down_at_first
    embzarr.write(f"{bucket.url}/c", {"t": VALUES})
    np.testing.assert_array_equal(weight(f"{bucket.url}/c"), VALUES)
    assert tries["PUT", True, False] >= 30 and tries["PUT", False, True] >= 30


@pytest.mark.parametrize("arrives", [False, True])
def test_a_time_out_on_the_last_write(bucket, monkeypatch, arrives):
    monkeypatch.setattr(retries, "PATIENCE", 60)
    monkeypatch.setattr(clients, "SILENCE", 2)
    late = [True]

    def stall(request):
        if request.method == "PUT" and request.path.endswith("/c/zarr.json") and late and late.pop():
            time.sleep(2.5)
            return None if arrives else "drop"
        return None if late else time.sleep(0.7 * arrives)

    bucket.fault = stall
    embzarr.write(f"{bucket.url}/c", SMALL)
    bucket.fault = lambda request: None
    assert not late and embzarr.verify(f"{bucket.url}/c").ok


def test_a_mistyped_bucket_or_host_is_not_retried(bucket, monkeypatch):
    monkeypatch.setattr(retries.time, "sleep", lambda seconds: seconds and pytest.fail("it waits"))
    with pytest.raises(StorageError, match="s3://chekpoints/c"):
        open_store("s3://chekpoints/c").children()
    # A label this long is refused by the resolver itself, so no query leaves the process.
    with pytest.raises(StorageError, match=r"x{70}\.invalid.*failed to lookup"):
        embzarr.open(f"http://{'x' * 70}.invalid/c")


@pytest.mark.stores("moto", "seaweedfs")
def test_a_failed_upload_is_aborted(bucket):
    bucket.fault = lambda request: 403 if "partNumber=2" in request.path else None
    with pytest.raises(StorageError):
        embzarr.write(f"{bucket.url}/c", {"t": VALUES})
    assert not bucket.client.list_multipart_uploads(Bucket="checkpoints", Prefix=bucket.prefix).get("Uploads")


def test_a_profile_is_honoured_or_refused(bucket, tmp_path, monkeypatch):
    endpoint = bucket.environment["AWS_ENDPOINT_URL"]
    keys = "aws_access_key_id = trainer\naws_secret_access_key = dummy"
    (tmp_path / "config").write_text(f"[profile training]\n{keys}\nendpoint_url = {endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    seen = []
    bucket.fault = lambda request: seen.append(request.headers["authorization"]) or 403
    monkeypatch.setenv("AWS_PROFILE", "training")
    with pytest.raises(StorageError, match="403"):
        embzarr.open(f"{bucket.url}/c")
    assert seen and all("Credential=trainer/" in header for header in seen)
    monkeypatch.setenv("AWS_PROFILE", "trainig")
    with pytest.raises(UsageError, match="AWS_PROFILE=trainig"):
        embzarr.open(f"{bucket.url}/c")


@pytest.mark.parametrize(
    "url",
    [
        *(f"file://{rest}" for rest in ("/a/run#2", "/a/run?2", "other-host/a", "relative", "/a%00")),
        *(
            f"s3://{rest}"
            for rest in ("b/a/../c", "b/./c", "b/%2e%2e/c", "b:9000/c", "b/c ", "b/c\nd", "b/c#d")
        ),
        Path("file:///a/new"),
        Path("s3://b/c").absolute(),
    ],
)
def test_a_url_that_would_open_another_place_is_refused(url):
    with pytest.raises(UsageError):
        open_store(url)


def test_a_file_url_opens_what_it_names(tmp_path):
    path = tmp_path / "run #2? 100%"
    assert open_store(path.as_uri()).location == str(path)
    assert open_store(path.as_uri().replace("://", "://localhost")).location == str(path)


def test_a_small_file_takes_one_request_and_the_root_follows_every_other_object(bucket):
    embzarr.write(f"{bucket.url}/c", {f"t{n}": VALUES[n : n + 300] for n in range(20)})
    puts = [request.path for request, _ in bucket.log if request.method == "PUT"]
    assert puts[-1].endswith("/c/zarr.json") and len(puts) == len(bucket.names())
    table = embzarr.open(f"{bucket.url}/c").tables["t7"].weight
    assert table.shape == (300, 32)
    bucket.log.clear()
    np.testing.assert_array_equal(table[[0, 299]], VALUES[[7, 306]])
    assert len([request for request, _ in bucket.log if request.path.endswith("c.0.0")]) == 1


@pytest.mark.parametrize("sizes", [[1], [3, 2], [6], [2, 3, 1], [5, 5, 5], [7, 1]])
@pytest.mark.stores
def test_a_file_is_whole_on_either_side_of_the_size_of_a_part(bucket, sizes):
    pieces = [np.random.default_rng(seed).bytes(size * 2**20) for seed, size in enumerate(sizes)]
    with open_store(bucket.url).draft("0" * 32).create("file") as file:
        for piece in pieces:
            file.write([piece])
    assert bucket.get("file") == b"".join(pieces)
