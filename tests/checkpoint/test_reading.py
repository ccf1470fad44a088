import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import embzarr

VALUES = np.arange(23 * 6, dtype=np.float32).reshape(23, 6)
CUBE = np.arange(5 * 4 * 3).reshape(5, 4, 3)


@pytest.fixture
def checkpoint(path, tiny_files):
    with embzarr.Writer(path) as writer:
        optimizer = embzarr.OptimizerState("rowwise_adagrad", {"sum": VALUES[:, 0]})
        writer.add_table("net.embedding_bags.user.weight", VALUES, optimizer=optimizer, features=["f"])
        writer.add_dense("cube", CUBE)
    return embzarr.open(path)


@pytest.fixture
def weight(checkpoint):
    return checkpoint.tables["user"].weight


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


@settings(max_examples=300)
@given(st.data())
def test_indexing_follows_numpy(checkpoint, data):
    array, values = data.draw(
        st.sampled_from([(checkpoint.tables["user"].weight, VALUES), (checkpoint.dense["cube"], CUBE)])
    )
    ids = hnp.arrays(
        np.int32, hnp.array_shapes(max_dims=2, min_side=0), elements=st.integers(0, len(values) - 1)
    )
    first = st.one_of(
        st.integers(0, len(values) - 1), st.slices(len(values)), ids, hnp.arrays(bool, len(values))
    )
    rest = data.draw(hnp.basic_indices(values.shape[1:], allow_newaxis=True))
    index = (data.draw(first), *(rest if isinstance(rest, tuple) else (rest,)))
    assert_same(array[index], values[index])


@pytest.mark.parametrize(
    "index",
    [
        [5, 17, 5],
        [],
        (),
        ...,
        (..., 2),
        (None, 3),
        ([1, 2], [3, 4]),
        (slice(2, 9), [5, 0]),
        VALUES > 9,
        range(3),
        (3, [1, 2]),
    ],
    ids=str,
)
def test_other_habits(weight, index):
    assert_same(weight[index], VALUES[index])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (-1, "id -1 is out of range"),
        ([3, -2], "id -2 "),
        ([23], "id 23 .* 23 rows"),
        ([1, 2**64], f"id {2**64} "),
        ([1, 2**63], f"id {2**63} "),
        (np.array([2**64 - 1], np.uint64), f"id {2**64 - 1} "),
        ([1.0], "cannot index"),
        ("user", "cannot index"),
        (True, "cannot index"),
        (slice(0, 5, 0), "cannot index"),
        ([True, False], "mask has 2"),
        ((0, 6), "out of bounds"),
        ((0, 0, 0), "too many"),
    ],
)
def test_bad_indices(weight, index, message):
    with pytest.raises(embzarr.CheckpointError, match=message) as caught:
        weight[index]
    assert isinstance(caught.value, IndexError)


def test_lookups(checkpoint):
    table = checkpoint.tables["user"]
    assert table is checkpoint.tables[table.key]
    assert (table.name, table.shape, table.dtype, table.features) == ("user", (23, 6), "float32", ("f",))
    assert (
        list(checkpoint.tables) == [table.key]
        and "user" in checkpoint.tables
        and "x" not in checkpoint.tables
    )
    assert (table.sharding.type, table.sharding.shards[0].sizes) == ("unsharded", (23, 6))
    assert table.optimizer.hyperparameters["lr"] is None and table.optimizer.column_bounds == {"sum": (0, 6)}
    assert_same(np.array(list(table.weight)), VALUES)
    with pytest.raises(KeyError, match="no table 'usr'; the nearest: 'user'"):
        checkpoint.tables["usr"]
    with pytest.raises(embzarr.CheckpointError, match="no slot 'momentum1'; there are: 'sum'"):
        table.optimizer.state["momentum1"]


def test_tables_pickle_and_work_after_a_fork(checkpoint, weight):
    assert_same(weight[:], VALUES)
    assert_same(pickle.loads(pickle.dumps(checkpoint)).tables["user"].weight[:], VALUES)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(weight[:], VALUES), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_xarray_opens_a_table_with_no_warning(checkpoint):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table = xarray.open_zarr(f"{checkpoint.path}/tables/user", consolidated=False)
        state = xarray.open_zarr(f"{checkpoint.path}/tables/user/optimizer", consolidated=False)
        assert (table["weight"].dims, state["sum"].dims) == (("row", "col"), ("row", "sum_block"))
        assert_same(table["weight"].compute().values, VALUES)


def test_paths_that_hold_no_checkpoint(checkpoint, tmp_path):
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "not a committed"),
        (f"{checkpoint.path}/zarr.json", "is a file"),
    ]:
        with pytest.raises(embzarr.InvalidCheckpointError, match=message):
            embzarr.open(path)
        assert [problem.rule for problem in embzarr.verify(path).problems] == ["root-committed"]


def test_a_table_converts_to_its_weight(checkpoint):
    assert_same(np.asarray(checkpoint.tables["user"]), VALUES)


def test_reprs_say_what_is_there_even_after_damage(checkpoint, path):
    table = checkpoint.tables["user"]
    assert repr(table) == f"<embzarr.Table {table.key!r}: (23, 6) float32, unsharded, rowwise_adagrad>"
    assert repr(table.optimizer.state["sum"]) == f"<embzarr.Array sum of {table.key!r}: (23, 1) float32>"
    (path / "tables/user/zarr.json").unlink()
    assert repr(embzarr.open(path).tables["user"]) == f"<embzarr.Table {table.key!r}: (23, 6) float32>"


def test_a_folder_that_is_nearly_a_checkpoint_gets_a_hint(tmp_path):
    for step in (900, 1000):
        embzarr.write(tmp_path / f"job/step-{step}", {"t": np.ones((1, 1))})
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").touch()
    for name, hint in [
        ("job", "such as step-1000"),
        ("job/step-900/tables/t/weight", r"name the whole: \S+/job/step-900 "),
        ("dcp", "a DCP checkpoint, which `embzarr import`"),
    ]:
        with pytest.raises(embzarr.InvalidCheckpointError, match=hint):
            embzarr.open(tmp_path / name)


def test_many_ids_are_read_on_several_threads_in_their_order(path, tiny_files):
    random = np.random.default_rng(0)
    values, ids = random.random((2000, 4), np.float32), random.integers(2000, size=5000)
    embzarr.write(path, {"t": values})
    weight = embzarr.open(path).tables["t"].weight
    for index in ids, (ids, slice(1, 3)), ids.reshape(50, 100):
        np.testing.assert_array_equal(weight[index], values[index])
