import math
import tempfile
import tracemalloc
from pathlib import Path

import dask.array
import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import embzarr
from embzarr import CheckpointError, OptimizerState, UsageError, Writer

VALUES = np.random.default_rng(0).random((50, 6), np.float32)


def weight(path, key="t"):
    return embzarr.open(path).tables[key].weight


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda values: values.astype(">f4"),
        lambda values: values.tolist(),
        lambda values: pytest.importorskip("torch").tensor(values, requires_grad=True),
        lambda values: dask.array.from_array(values, chunks=7),
        zarr.array,
    ],
)
def test_any_sliceable_array(path, tiny_files, convert):
    embzarr.write(path, {"t": convert(VALUES)})
    np.testing.assert_array_equal(weight(path), VALUES)


def test_bfloat16_keeps_every_bit(tmp_path):
    torch = pytest.importorskip("torch")
    bits = np.arange(2**16, dtype=np.uint16).reshape(-1, 16)
    embzarr.write(tmp_path / "numpy", {"t": bits.view(ml_dtypes.bfloat16)})
    embzarr.write(tmp_path / "torch", {"t": torch.from_numpy(bits).view(torch.bfloat16)})
    embzarr.write(tmp_path / "copy", embzarr.open(tmp_path / "numpy").tables)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(
            zarr.open_array(path / "tables/t/weight", mode="r")[:], bits, strict=True
        )
        np.testing.assert_array_equal(weight(path)[:].view(np.uint32), bits.astype(np.uint32) << 16)
        assert embzarr.open(path).tables["t"].dtype == "bfloat16"


@pytest.mark.parametrize(
    "shape", [(), (0,), (0, 4), (4, 0), (1,), (2, 3, 4, 5), (2, 600_000), (1, 3, 300_001)]
)
def test_dense_shapes(path, shape):
    values = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    with Writer(path) as writer:
        writer.add_dense("d", values)
    np.testing.assert_array_equal(embzarr.open(path).dense["d"][...], values, strict=True)
    np.testing.assert_array_equal(
        zarr.open_array(path / "dense/d/value", mode="r")[...].reshape(shape), values
    )
    assert embzarr.verify(path).ok


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1), min_size=1, max_size=4, unique=True))
@example(["user", "User", "USER", "a.embeddings.user.weight", "zarr.json", "con", "__x", "x" * 999])
@example(["..", ".", "../../x", "/abs", "a/b", "a\\b", "a\0b", "a.", " ", "é", "e\u0301"])
def test_any_name_is_stored_safely(names):
    with tempfile.TemporaryDirectory() as folder:
        embzarr.write(path := Path(folder, "c"), {name: VALUES + i for i, name in enumerate(names)})
        assert list(Path(folder).iterdir()) == [path]
        assert list(embzarr.open(path).tables) == names
        for i, name in enumerate(names):
            np.testing.assert_array_equal(weight(path, name), VALUES + i)
        folders = {name.lower() for name, _ in zarr.open_group(path / "tables", mode="r").groups()}
        assert len(folders) == len(names)


def test_a_short_name_is_the_folder_only_if_unique(path):
    embzarr.write(path, dict.fromkeys(["x.embedding_bags.item.weight", "user", "User"], VALUES))
    folders = {entry.name for entry in (path / "tables").iterdir()}
    assert "item" in folders and not {"user", "User"} & folders


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_streams_interleave_and_carry_optimizer_state(path, tiny_files, compression):
    optimizer = OptimizerState(
        "partial_rowwise_adam", hyperparameters={"lr": 0.1}, step=7, column_bounds=[0, 2, 6]
    )
    with Writer(path, compression=compression) as writer:
        first, second = (
            writer.stream_table("a", (50, 6), optimizer=optimizer),
            writer.stream_table("b", (50, 6)),
        )
        writer.stream_table("empty", (0, 6))
        for block in np.split(VALUES, [1, 1, 4, 33]):
            first.append(block, exp_avg=-block, exp_avg_sq=block[:, :2])
            second.append(reused := block * 2)
            reused.fill(0)
    saved = embzarr.open(path).tables["a"].optimizer
    assert (saved.step, saved.hyperparameters["lr"], saved.column_bounds) == (
        7,
        0.1,
        {"exp_avg_sq": (0, 2, 6)},
    )
    np.testing.assert_array_equal(saved.state["exp_avg"], -VALUES)
    np.testing.assert_array_equal(saved.state["exp_avg_sq"], VALUES[:, :2])
    np.testing.assert_array_equal(weight(path, "a"), VALUES)
    np.testing.assert_array_equal(weight(path, "b"), VALUES * 2)
    assert embzarr.verify(path).ok


def test_a_large_source_is_never_read_whole(path):
    source = np.broadcast_to(np.float32(1), (2**19, 128))
    tracemalloc.start()
    embzarr.write(path, {"t": source})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 8
    assert weight(path)[-1:].tolist() == [[1] * 128]


def adam(**state):
    return OptimizerState("adam", state)


MISTAKES = {
    r"shape \[rows, dim\]": lambda w: w.add_table("t", VALUES[0]),
    "no complex64 type": lambda w: w.add_table("t", VALUES.astype(np.complex64)),
    "not an array": lambda w: w.add_table("t", [[1], [1, 2]]),
    "cannot hold a mask": lambda w: w.add_table("t", np.ma.masked_less(VALUES, 0.5)),
    "must be a string": lambda w: w.add_table(3, VALUES),
    "shorter than 1": lambda w: w.add_table("", VALUES),
    "used twice": lambda w: (w.add_table("t", VALUES), w.add_dense("t", VALUES)),
    r"lacks \['exp_avg_sq'\]": lambda w: w.add_table("t", VALUES, optimizer=adam(exp_avg=VALUES)),
    r"must have the shape \(50, 6\)": lambda w: w.add_table(
        "t", VALUES, optimizer=adam(exp_avg=VALUES.T, exp_avg_sq=VALUES)
    ),
    "needs column_bounds": lambda w: w.add_table(
        "t", VALUES, optimizer=OptimizerState("rowwise_adagrad", {"sum": VALUES})
    ),
    "hyperparameters.lr": lambda w: w.add_table(
        "t", VALUES, optimizer=OptimizerState("sgd", {}, {"lr": "0.1"})
    ),
    "only 50 of the declared 51": lambda w: w.stream_table("t", (51, 6)).append(VALUES),
    "more than the declared 49": lambda w: w.stream_table("t", (49, 6)).append(VALUES),
    r"got \(50, 6\) float64": lambda w: w.stream_table("t", (50, 6)).append(VALUES.astype(float)),
    "needs optimizer=": lambda w: w.stream_table("t", (50, 6)).append(VALUES, sum=VALUES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_and_leave_nothing(path, message):
    with pytest.raises(CheckpointError, match=message), Writer(path) as writer:
        MISTAKES[message](writer)
    assert not list(path.parent.iterdir())


def test_a_swallowed_failure_prevents_the_commit(path):
    class Failing:
        shape, dtype = (5, 5), "float32"

        def __getitem__(self, index):
            raise ConnectionError("gone")

    with pytest.raises(UsageError, match="earlier write failed: gone"), Writer(path) as writer:  # noqa: SIM117
        with pytest.raises(ConnectionError):
            writer.add_table("t", Failing())
    assert not list(path.parent.iterdir())


def test_metadata_is_checked_before_the_first_write(tmp_path):
    with pytest.raises(UsageError, match=r"metadata\['when'\]\[0\] is a bytes"):
        embzarr.write(tmp_path / "new/step", {"t": VALUES}, metadata={"when": [b""]})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "adagrad", "must be an embzarr.OptimizerState"),
        (lambda: embzarr.OptimizerState("Adagrad"), "spelled 'adagrad'"),
        (lambda: embzarr.OptimizerState("adagrad", np.ones((1, 1))), "state must be a dict"),
        (lambda: embzarr.OptimizerState("sgd", {}, {"learning_rate": 0.1}), "is called 'lr'"),
        (lambda: embzarr.OptimizerState("adam", {}, {"betas": (0.9, 0.99)}), "'beta1' and 'beta2'"),
    ],
)
def test_an_optimizer_that_would_never_be_restored_is_refused(path, make, message):
    with embzarr.Writer(path) as writer:
        with pytest.raises(embzarr.UsageError, match=message):
            writer.add_table("t", np.ones((1, 1)), optimizer=make())
        with pytest.raises(embzarr.UsageError, match=message):
            writer.stream_table("t", (1, 1), optimizer=make())
