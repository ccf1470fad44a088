"""Every kind of ArraySource gives the same values by box, by slab and by row."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embzarr
from embzarr.array.source import ChosenRows, Dequantized, InMemory, Regrouped, ReusedMemory
from embzarr.checkpoint.tree import Tree
from embzarr.format import quantized
from embzarr.format.geometry import Box
from embzarr.storage import open_store

VALUES = np.random.default_rng(0).random((700, 12), np.float32)
ORDER = np.random.default_rng(1).permutation(700)


@pytest.fixture(scope="module", params=["stored", "in memory", "dequantized", "regrouped", "moved"])
def case(request, tmp_path_factory):
    embzarr.write(path := tmp_path_factory.mktemp("sources") / "c", {"t": VALUES})
    tree = Tree(open_store(path))
    stored = tree.entry(tree.listings()[0]).values()
    parts = quantized.quantize(VALUES, 4)
    return {
        "stored": (stored, VALUES),
        "in memory": (InMemory(VALUES, "float32"), VALUES),
        "dequantized": (
            Dequantized([InMemory(part, part.dtype.name) for part in parts], VALUES.shape, 4),
            quantized.dequantize(*parts, 4, 12),
        ),
        "regrouped": (
            Regrouped(stored, tuple(range(13)), (0, 4, 8, 12)),
            VALUES.astype(np.float64).reshape(700, 3, 4).mean(axis=2),
        ),
        "moved": (ChosenRows(stored, ORDER), VALUES[ORDER]),
    }[request.param]


@given(data=st.data())
def test_boxes_slabs_and_rows_agree(case, data):
    source, expected = case
    starts = [data.draw(st.integers(0, length - 1)) for length in source.shape]
    sizes = [data.draw(st.integers(1, n - start)) for n, start in zip(source.shape, starts, strict=True)]
    box = Box(tuple(starts), tuple(sizes))
    index = box.within(source.whole)
    slabs = [source.read(slab) for slab in source.slabs(box, data.draw(st.integers(1000, 10**5)))]
    np.testing.assert_array_equal(np.concatenate(slabs), expected[index])
    rows = np.array(data.draw(st.lists(st.integers(0, 699), min_size=1)))
    np.testing.assert_array_equal(source.take(rows, box), expected[rows, index[1]])


@pytest.mark.parametrize("width", [1, 3, 40])
def test_a_scan_shows_what_a_read_gives(path, monkeypatch, width):
    for name, size in ("CHUNK_BYTES", 48), ("FILE_BYTES", 240), ("_WIDEST_CHUNK_BYTES", 64):
        monkeypatch.setattr(f"embzarr.format.grid.{name}", size)
    monkeypatch.setattr("embzarr.array.reader.BATCH_BYTES", 100)
    values = np.arange(67 * width, dtype=np.float32).reshape(67, width)
    embzarr.write(path, {"t": values})
    source = embzarr.open(path).tables["t"].weight.__embzarr_source__()
    for start, stop in itertools.combinations(range(0, 68, 1 if width == 3 else 11), 2):
        shown = [row for runs in source.scan(start, stop) for row in runs.reshape(-1, width).tolist()]
        assert shown == values[start:stop].tolist()


@given(start=st.integers(0, 699), count=st.integers(1, 700))
def test_scans_and_reused_memory_agree_with_reads(case, monkeypatch, start, count):
    monkeypatch.setattr("embzarr.array.source._DECODED_VALUES", 100)
    (source, expected), stop = case, min(700, start + count)
    shown = [runs.reshape(-1, source.width).copy() for runs in source.scan(start, stop)]
    np.testing.assert_array_equal(np.concatenate(shown), expected[start:stop])
    np.testing.assert_array_equal(
        ReusedMemory().read(source, source.whole.with_rows(start, stop)), expected[start:stop]
    )
