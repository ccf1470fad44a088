import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.rows import neighbours
from tests.support.tables import SLOT_VALUES, write_quantized, write_slots


def table_of(path, values, ids=None):
    embzarr.write(path, {"t": values}, ids=ids and {"t": ids})
    return embzarr.open(path).tables["t"]


def plain_scores(values, query, metric):
    values = values.astype(np.float64)
    if metric == "euclidean":
        return np.linalg.norm(values - query, axis=1)
    if metric == "dot":
        return (values * query).sum(axis=1)
    lengths = np.linalg.norm(values, axis=1) * np.linalg.norm(query)
    return (values * query).sum(axis=1) / np.where(lengths == 0, 1, lengths)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=80)
@given(
    st.integers(0, 2**32),
    st.sampled_from(neighbours.METRICS),
    st.sampled_from([1, 3, 100]),
    st.sampled_from([1, 3, 6]),
    st.sampled_from(["spread", "crowded", "any size"]),
    st.sampled_from(["float32", "float64"]),
)
def test_the_search_agrees_with_plain_arithmetic(
    tmp_path_factory, tiny_files, monkeypatch, seed, metric, k, count, kind, dtype
):
    monkeypatch.setattr(neighbours, "SLAB_BYTES", 900)
    monkeypatch.setattr(neighbours, "_MOST_PRODUCTS", 30)
    random = np.random.default_rng(seed)
    drawn = random.normal(size=(60 + count, 5))
    if kind == "crowded":  # float32 products cannot tell these apart
        drawn = drawn[0] + 1e-4 * drawn
    elif kind == "any size":
        drawn *= 10.0 ** random.integers(-36, 36, (len(drawn), 1))
    values, queries = drawn[:60].astype(dtype), drawn[60:]
    values[7], values[20, 1], values[21, 0] = 0, np.nan, np.inf
    found = table_of(tmp_path_factory.mktemp("near") / "c", values).nearest(queries, k, metric)
    assert found.rows.shape == (count, min(k, 58)) and (found.ids == found.rows).all()
    for query, rows, scores in zip(queries, found.rows, found.scores, strict=True):
        with np.errstate(invalid="ignore"):
            exact = plain_scores(values, query, metric)
        best = sorted(exact[np.isfinite(exact)], reverse=metric != "euclidean")[:k]
        assert len(set(rows)) == len(rows)
        np.testing.assert_allclose(scores, best, rtol=1e-13, atol=1e-15 * (metric == "cosine"))
        np.testing.assert_allclose(exact[rows], best, rtol=1e-13, atol=1e-15 * (metric == "cosine"))


@pytest.mark.parametrize("width", [5, 70])
@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16, 8, 4, 2])
def test_narrow_types_are_searched_exactly(tmp_path, monkeypatch, kind, width):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 300)
    monkeypatch.setattr("embzarr.array.source._DECODED_VALUES", 1000)
    monkeypatch.setattr(neighbours, "SLAB_BYTES", 5000)
    random = np.random.default_rng(0)
    values = random.normal(size=(301, width)) * 10.0 ** random.integers(-6, 3, (301, 1))
    if isinstance(kind, int):
        table_of(tmp_path / "full", values)
        embzarr.quantize(tmp_path / "full", tmp_path / "c", bits=kind)
    else:
        values[[20, 21], 1] = np.nan, -np.inf
        table_of(tmp_path / "c", values.astype(kind))
    table, query = embzarr.open(tmp_path / "c").tables["t"], random.normal(size=width)
    for metric in neighbours.METRICS:
        with np.errstate(invalid="ignore"):
            exact = plain_scores(table.weight[:], query, metric)
        best = sorted(exact[np.isfinite(exact)], reverse=metric != "euclidean")[:7]
        np.testing.assert_allclose(exact[table.nearest(query, 7, metric).rows], best, rtol=1e-13)


def test_a_row_is_not_its_own_neighbour_and_ties_go_to_the_first(path):
    table = table_of(path, np.float32([[1, 0], [0, 1], [1, 0], [1, 1], [1, 0]]), list("abcde"))
    assert table.nearest([1, 0], k=2).ids.tolist() == ["a", "c"]
    for found in table.nearest("c"), table.nearest(ids="c"), table.nearest(rows=2):
        assert found.ids.tolist() == ["a", "e", "d", "b"] and found.rows.tolist() == [0, 4, 3, 1]
    assert table.nearest(["b", "d"], 1, "euclidean").scores.tolist() == [[1], [1]]
    assert table.nearest(np.empty((0, 2))).rows.size == 0


def test_empty_slots_are_left_out_and_codes_are_decoded(tmp_path):
    slots = embzarr.open(write_slots(tmp_path / "a")).tables["t"]
    assert slots.nearest(SLOT_VALUES[7], metric="euclidean").ids.tolist() == [0, 2**53 + 1, 1, -(2**63), -7]
    assert slots.nearest(ids=0, k=1, metric="dot").rows.tolist() == [4]
    values = write_quantized(tmp_path / "b", 4)
    assert embzarr.open(tmp_path / "b").tables["t"].nearest(values[9], 1, "euclidean").rows.tolist() == [9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "just one of"),
        ({"vectors": [1, 2], "rows": 0}, "just one of"),
        ({"vectors": 1}, "pass ids= or rows="),
        ({"vectors": [1.0, 2, 3]}, r"must be \[2\] or"),
        ({"vectors": [0, 0]}, "all zeros"),
        ({"vectors": [np.nan, 0]}, "NaN"),
        ({"vectors": [1, 0], "k": 0}, "at least 1"),
        ({"vectors": [1, 0], "metric": "l1"}, "'cosine', 'dot', 'euclidean'"),
        ({"ids": 0}, "no row for the raw id 0"),
        ({"rows": 3}, "out of range"),
    ],
)
def test_mistakes(path, arguments, message):
    with pytest.raises(embzarr.UsageError, match=message):
        table_of(path, np.ones((3, 2)), [5, 6, 7]).nearest(**arguments)


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("width", [1, 7, 300])
def test_a_search_of_8_bit_codes_is_that_of_their_values(path, tmp_path, metric, width):
    """The scales and biases are any at all, so in many rows they nearly cancel."""
    embzarr.write(tmp_path / "plain", {"t": (values := write_quantized(path, 8, 3000, width))})
    queries = np.vstack([values[:2], np.ones(width)])
    ours, theirs = (
        embzarr.open(each).tables["t"].nearest(queries, 20, metric) for each in (path, tmp_path / "plain")
    )
    assert np.array_equal(ours.rows, theirs.rows) and np.array_equal(ours.scores, theirs.scores)
