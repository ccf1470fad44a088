import pickle
import shutil
import sys

import dask.array
import ml_dtypes
import numpy as np
import pytest
from dask.base import tokenize
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import embzarr
from embzarr.checkpoint import builder, indexing
from embzarr.format.grid import Grid
from tests.support.damage import flip_bit
from tests.support.tables import write_quantized

VALUES = np.arange(30 * 8, dtype=np.float32).reshape(30, 8)


@pytest.fixture
def table(path, tiny_files):
    state = {"sum": VALUES[:, 0], "weight": VALUES + 1, "notes": np.arange(6).reshape(3, 2)}
    with embzarr.Writer(path) as writer:
        writer.add_table("t", VALUES, optimizer=embzarr.OptimizerState("rowwise_adagrad", state))
    return embzarr.open(path).tables["t"]


def test_dask_chunks_follow_the_files(path, monkeypatch):
    monkeypatch.setattr(builder, "plain_grid", lambda shape, *_: Grid(shape, (12, 6), (2, 6)))
    embzarr.write(path, {"t": VALUES})
    weight = embzarr.open(path).tables["t"].weight
    assert weight.to_dask().chunks == ((12, 12, 6), (6, 2))
    assert_array_equal(weight.to_dask().compute(), VALUES, strict=True)
    assert_array_equal(weight.to_dask()[[29, 3, 3], 5:].compute(), VALUES[[29, 3, 3], 5:])
    monkeypatch.setattr(indexing, "DASK_CHUNK_BYTES", 8 * 8 * 4)
    assert weight.to_dask().chunks == ((8, 4, 8, 4, 6), (6, 2))


def test_views_read_only_when_computed_and_a_lost_file_is_not_zeros(table, path):
    (path / "tables/t/weight/c.1.0").unlink()
    view = table.to_xarray()["weight"]
    assert_array_equal(view[:4].values, VALUES[:4])
    with pytest.raises(embzarr.InvalidCheckpointError, match=r"c\.1\.0.*missing"):
        view.sum().compute()


def test_xarray_has_the_weight_and_every_slot(table):
    dataset = table.to_xarray()
    assert {name: variable.dims for name, variable in dataset.items()} == {
        "weight": ("row", "col"),
        "sum": ("row", "sum_block"),
        "optimizer/weight": ("row", "col"),
        "notes": ("notes_axis_0", "notes_axis_1"),
    }
    assert_array_equal(dataset["weight"].values, VALUES)
    assert_array_equal(dataset["optimizer/weight"].values, VALUES + 1)
    assert_array_equal(dataset["sum"].values, VALUES[:, :1])


def test_every_kind_of_array_has_a_view(tmp_path, tiny_files):
    arrays = {"scalar": np.array(3), "empty": np.ones((0, 3)), "cube": np.arange(240).reshape(20, 4, 3)}
    with embzarr.Writer(tmp_path / "a") as writer:
        for key, values in (arrays | {"half": VALUES.astype(ml_dtypes.bfloat16)}).items():
            writer.add_dense(key, values)
    for key, values in (arrays | {"half": VALUES}).items():
        view = embzarr.open(tmp_path / "a").dense[key].value.to_dask()
        assert_array_equal(view.compute(), values, strict=True)
    values = write_quantized(tmp_path / "b", 4, rows=200)
    assert_array_equal(embzarr.open(tmp_path / "b").tables["t"].to_xarray()["weight"].values, values)


def test_tokens_follow_the_values(path):
    def names():
        weight = embzarr.open(path).tables["t"].weight
        before = tokenize(weight)
        weight[0]
        assert tokenize(pickle.loads(pickle.dumps(weight))) == before
        return weight.to_dask().name, dask.array.from_array(weight).name

    embzarr.write(path, {"t": VALUES})
    first = names()
    assert names() == first
    shutil.rmtree(path)
    embzarr.write(path, {"t": VALUES + 1})
    assert not set(names()) & set(first)


@pytest.mark.slow
def test_a_cluster_of_processes_computes_and_reports_damage(table, path):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        weight = table.weight.to_dask()
        assert weight.npartitions > 2
        assert_array_equal((weight.T @ weight).compute(), VALUES.T @ VALUES)
        assert_array_equal(client.submit(np.asarray, table).result(), VALUES)
        flip_bit(path / "tables/t/weight/c.2.0", 5)
        with pytest.raises(embzarr.InvalidCheckpointError) as caught:
            table.to_xarray()["weight"].mean("col").compute()
    assert (caught.value.rule, caught.value.file) == ("chunk-crc", "tables/t/weight/c.2.0")


@pytest.mark.parametrize("module", ["dask.array", "xarray"])
def test_a_missing_extra_says_what_to_install(table, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(embzarr.UnsupportedError, match=r"pip install 'embzarr\[dask\]'"):
        table.to_xarray()
