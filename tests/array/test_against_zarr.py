"""The direct path equals zarr-python, in both directions."""

import hashlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec, ZstdCodec

from embzarr.array import reader as array_reader
from embzarr.array.reader import ArrayReader
from embzarr.array.source import InMemory
from embzarr.array.writer import Appender, ArrayPlan, write_file
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.entries import ArraySpec
from embzarr.format.geometry import Box
from embzarr.format.grid import Grid
from embzarr.storage import open_store, syscalls

DTYPES = st.sampled_from(["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
COMPRESSION = st.sampled_from([None, None, "zstd", "blosc"])


@st.composite
def arrays_and_grids(draw, one_column):
    shape = (draw(st.integers(1, 40)), *draw(st.lists(st.integers(1, 7), max_size=2)))
    chunk = tuple(draw(st.integers(1, 6)) for _ in shape)
    file = tuple(c * (1 if one_column and axis else draw(st.integers(1, 4))) for axis, c in enumerate(chunk))
    dtype = np.dtype(draw(DTYPES))
    noise = np.random.default_rng(draw(st.integers(0, 99))).integers(
        0, 256, (*shape, dtype.itemsize), np.uint8
    )
    values = noise[..., 0] > 127 if dtype.kind == "b" else noise.view(dtype)[..., 0]
    return values, Grid(shape, file, chunk)


def assert_bits_equal(actual, expected):
    assert (actual.shape, actual.dtype, actual.tobytes()) == (
        expected.shape,
        expected.dtype,
        expected.tobytes(),
    )


def check_reads(data, reader, values):
    starts = [data.draw(st.integers(0, length)) for length in values.shape]
    sizes = [data.draw(st.integers(0, n - start)) for n, start in zip(values.shape, starts, strict=True)]
    box, whole = Box(tuple(starts), tuple(sizes)), Box.whole(values.shape)
    rows = np.array(data.draw(st.lists(st.integers(0, len(values) - 1))), np.int64)
    reader._batch_chunks = data.draw(st.sampled_from([1, 2, 100]))
    with (
        mock.patch.object(syscalls, "VECTORED", data.draw(st.booleans())),
        mock.patch.object(array_reader, "_LONG_BYTES", data.draw(st.sampled_from([1, 2**20]))),
    ):
        assert_bits_equal(reader.read(whole), values)
        assert_bits_equal(reader.read(box), values[box.within(whole)])
        assert_bits_equal(reader.take(rows, box), values[rows][(slice(None), *box.within(whole)[1:])])


@settings(max_examples=120)
@given(arrays_and_grids(one_column=True), COMPRESSION, st.booleans(), st.data())
def test_zarr_reads_what_we_write(case, compression, streamed, data):
    values, grid = case
    plan = ArrayPlan("a", ArraySpec(values.shape, values.dtype.name), grid, compression)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(syscalls, "VECTORED", data.draw(st.booleans())),
    ):
        store = open_store(f"{folder}/c")
        draft = store.draft("0" * 32)
        draft.begin()
        if streamed:
            appender = Appender(draft, plan)
            for block in np.split(
                values, sorted(data.draw(st.lists(st.integers(0, len(values)), max_size=5)))
            ):
                appender.append(block)
            manifest = plan.manifest([appender.records[file] for file in range(grid.file_count)])
        else:
            source = InMemory(values, values.dtype.name)
            manifest = plan.manifest(
                [write_file(draft, plan, file, source) for file in range(grid.file_count)]
            )
        draft.put("a/zarr.json", manifest.to_bytes())
        draft.commit(b"{}")
        assert_bits_equal(zarr.open_array(f"{folder}/c/a", mode="r")[...], values)
        check_reads(
            data,
            ArrayReader(store, "a", ArrayManifest.parse(manifest.to_bytes(), plan.spec)),
            values,
        )


def describe_files(folder, grid, separator):
    sizes, digests = [], []
    slots = [f // c for f, c in zip(grid.file_shape, grid.chunk_shape, strict=True)]
    for position in np.ndindex(*(-(-n // f) for n, f in zip(grid.shape, grid.file_shape, strict=True))):
        data = (folder / separator.join(["c", *map(str, position)])).read_bytes()
        index = np.frombuffer(data[-4 - 16 * int(np.prod(slots)) : -4], "<u8").reshape(*slots, 2)
        inside = [
            s
            for s in np.ndindex(*slots)
            if all(np.multiply(position, grid.file_shape) + np.multiply(s, grid.chunk_shape) < grid.shape)
        ]
        ends = [int(index[slot].sum()) for slot in inside]
        sizes.append(len(data))
        digests.append(hashlib.sha256(b"".join(data[end - 4 : end] for end in ends)).hexdigest())
    return {"sizes": sizes, "chunk_crc32c_sha256": digests}


@settings(max_examples=80)
@given(arrays_and_grids(one_column=False), COMPRESSION, st.sampled_from("./"), st.data())
def test_we_read_what_zarr_writes(case, compression, separator, data):
    values, grid = case
    compressor = {None: [], "zstd": [ZstdCodec(checksum=True)], "blosc": [BloscCodec(cname="lz4")]}[
        compression
    ]
    with tempfile.TemporaryDirectory() as folder:
        array = zarr.create_array(
            f"{folder}/a",
            shape=values.shape,
            dtype=values.dtype,
            chunks=grid.file_shape,
            serializer=ShardingCodec(
                chunk_shape=grid.chunk_shape, codecs=[BytesCodec(), *compressor, Crc32cCodec()]
            ),
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": separator},
            config={"write_empty_chunks": True},
        )
        array[...] = values
        document = json.loads(Path(folder, "a/zarr.json").read_text())
        document["attributes"] = {"embzarr": {"files": describe_files(Path(folder, "a"), grid, separator)}}
        manifest = ArrayManifest.parse(
            json.dumps(document).encode(), ArraySpec(values.shape, values.dtype.name)
        )
        check_reads(data, ArrayReader(open_store(folder), "a", manifest), values)
