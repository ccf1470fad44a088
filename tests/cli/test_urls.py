"""Every path of every command, as a URL: it works, or is refused."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import embzarr

VALUES = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def url(bucket):
    with embzarr.Writer(f"{bucket.url}/c") as writer:
        writer.add_table("t", VALUES, optimizer=embzarr.OptimizerState("adagrad", {"sum": VALUES**2}))
    return f"{bucket.url}/c"


@pytest.mark.parametrize("name", ["absent", "absent.npy"])
def test_import_of_nothing(cli, bucket, name):
    status, _, err = cli("import", f"{bucket.url}/{name}", f"{bucket.url}/new")
    assert status == 1 and f"{name} does not exist" in err
    assert bucket.names() == []


def test_rows_export_and_stats(cli, url, tmp_path):
    printed = json.loads(cli("rows", url, "t", 17, "4:6", "--slot", "sum", "--format", "json").out)
    assert printed == {"ids": [17, 4, 5], "rows": (VALUES[[17, 4, 5]] ** 2).tolist()}
    for suffix in "npy", "parquet", "safetensors":
        assert cli("export", url, "t", f"t.{suffix}").status == 0
    assert_array_equal(np.load("t.npy"), VALUES)
    assert pyarrow.parquet.read_table("t.parquet")["weight"].to_pylist() == VALUES.tolist()
    assert_array_equal(safetensors.numpy.load_file("t.safetensors")["weight"], VALUES)
    status, out, _ = cli("stats", url, "--html", "report.html")
    verdict = "No NaN or infinite values in 1 table."
    assert status == 0 and verdict in out and verdict in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("command", ["archive", "quantize --bits 8"])
def test_copies_between_a_bucket_and_a_folder(cli, url, command):
    assert cli("archive", url, "local").status == 0
    assert cli("diff", url, "local").status == 0
    assert cli(*command.split(), url, "down").status == 0
    assert cli(*command.split(), "local", f"{url}-up").status == 0
    assert cli("diff", "down", f"{url}-up").out == "same: 1 entries compared\n"


@pytest.mark.parametrize(
    "command",
    [
        "export {url} t {url}-t.npy",
        "stats {url} --html {url}-report.html",
        "rows {url} t --ids-file {url}-ids.txt",
        "export {url} t t.npy --ids-file {url}-ids.txt",
        "conformance cases {url}-cases",
        "conformance reader --junit {url}-report.xml -- true",
    ],
)
def test_other_files_are_local(cli, bucket, url, command, tmp_path):
    before = bucket.names()
    status, out, err = cli(*command.format(url=url).split())
    assert (status, out) == (2, "") and "local" in err.splitlines()[-1]
    assert bucket.names() == before and list(tmp_path.iterdir()) == []


def test_scattered_rows_ask_for_no_more_than_indexing_does(cli, bucket):
    url, ids = f"{bucket.url}/c", np.random.default_rng(0).integers(0, 100_000, 20_000)
    embzarr.write(url, {"t": np.ones((100_000, 32), np.float32)})
    np.save("ids.npy", ids)

    def cost(call):
        bucket.log.clear()
        call()
        return np.array([len(bucket.log), sum(size for _, size in bucket.log)])

    indexing = cost(lambda: embzarr.open(url).tables["t"][ids])
    for command in ["rows", url, "t", "--format", "csv"], ["export", url, "t", "a.parquet"]:
        used = cost(lambda command=command: cli(*command, "--ids-file", "ids.npy"))
        assert (used == indexing).all(), (used, indexing)
