"""Whatever the bytes, each way to look at a checkpoint gives a result or a CheckpointError."""

import contextlib
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.cli import main
from embzarr.conformance.cases import content
from embzarr.conformance.cases.chunk_files import blosc, compress, zstd
from embzarr.conformance.cases.encoder import Layout, encode
from tests.support.damage import edit_manifest, manifest

# The checkpoints have a few kilobytes. This counts Python's and NumPy's memory, not that of other extensions.
MAX_BYTES = 16 * 2**20
DEPTH = int(os.environ.get("EMBZARR_FUZZ_DEPTH", "1"))
"""Multiplies the number of examples, for a longer search."""
WEIGHT = "tables/user/weight"
TAGGED = {"a": [{"$float": "inf"}, {"$int": "9" * 20}], "b": {"$map": [[{"$tuple": [1]}, None]]}}
PLAIN = content.checkpoint(content.table("user"))
TRAINED = content.optimizer("rowwise_adagrad", (9, 4), (0, 1, 4))
TABLE = content.checkpoint(content.table("user", optimizer=TRAINED, aliases=["tied"]))
PACKED = content.checkpoint(content.quantized_table("packed", 9, 4, 4) | {"id_map": content.sorted_id_map()})
DENSE = content.checkpoint(dense=[content.dense("gain", (), optimizer=content.optimizer("sgd", ()))])
SPARE = content.checkpoint(
    content.table("named", ids=content.ids([None, "a", None, "bc", *[None] * 5])),
    dense=[content.dense("bias", (9,), follows=content.key_of("named"), extended_state=True)],
)
RUN = content.checkpoint(metadata=TAGGED, extra_state=TAGGED)
# A manifest of every kind, each in a small checkpoint that has it.
NODES = {
    node: encode(checkpoint, Layout(file=(12, None), chunk=(3, None), version="1.2"))
    for checkpoint, nodes in [
        (RUN, ["", "run"]),
        (TABLE, ["tables", "tables/user", "tables/user/optimizer", WEIGHT]),
        (PACKED, ["tables/packed", "tables/packed/id_map/rows"]),
        (DENSE, ["dense", "dense/gain", "dense/gain/value"]),
        (SPARE, ["tables/named", "tables/named/ids/present", "dense/bias"]),
    ]
    for node in nodes
}

LENGTHS = st.sampled_from([0, 1, 2, 3, 4, 9, 2**10, 2**20, 2**22, 2**31, 2**40, 2**53 - 1])
NUMBERS = LENGTHS | st.sampled_from([-1, 0.5, -0.0, 4.0, 1e308, 2**53, 2**63, 2**64, -(2**63) - 1, 10**400])
WORDS = st.sampled_from(
    [
        *("", "..", "a\0", "\ud800", "inf", "1.0", "2.0", "0" * 64, "$float", "$int", "$tuple", "$map"),
        *("user", "weight", "sum", "rows", "slot", "plain", "rowwise_quantized", "adam", "zstd", "/"),
        *("bool", "int64", "bfloat16", "float64", "column_bounds", "configuration", "sha256", "lr"),
    ]
)
SCALARS = st.none() | st.booleans() | NUMBERS | WORDS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)
FRAGMENTS = st.binary(max_size=8) | st.sampled_from(
    [b"[" * 5000, b'"', b"\\", b"\\ud800", b"1e999", b"e999", b"9" * 5000, b"NaN", b',"a":1,"a":1', b"\xff"]
)


class Folder:
    """One checkpoint after another in the same place. Only the files that differ are written."""

    def __init__(self, path):
        self.path, self._names = path, set()

    def holding(self, files):
        for name in self._names - set(files):
            (self.path / name).unlink()
        self._names = set(files)
        for name, data in files.items():
            file = self.path / name
            if not file.exists() or file.read_bytes() != data:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
        return self.path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("fuzz"))
    # This also loads imports and schemas before any memory is counted.
    for files in [*NODES.values(), encode(PLAIN, Layout(compressor=zstd()))]:
        assert look_at(folder.holding(files))
    return folder


def read_everything(path):
    """Yield a corner of each array, and None for each part that is refused."""

    def parts(*readers):
        for read in readers:
            try:
                yield from read()
            except embzarr.CheckpointError:
                yield None

    def corners(array):
        yield array[(slice(16),) * array.ndim]
        if array.ndim and len(array):
            yield array[([len(array) - 1, 0], *(slice(16),) * (array.ndim - 1))]

    def entry(stored):
        is_table = isinstance(stored, embzarr.Table)
        yield from parts(lambda: corners(stored.weight if is_table else stored.value))
        yield stored.sharding.shards if is_table else ()
        if is_table and stored.__embzarr_entry__().entry.ids:
            yield stored.ids[:16]
        for slot in stored.optimizer.state.values() if stored.optimizer else ():
            yield from corners(slot)

    def section(entries):
        for stored in entries.values():
            yield from parts(lambda stored=stored: entry(stored))

    def whole():
        checkpoint = embzarr.open(path)
        yield from parts(
            lambda: [(checkpoint.step, checkpoint.metadata, checkpoint.extra_state)],
            lambda: section(checkpoint.tables),
            lambda: section(checkpoint.dense),
        )

    return parts(whole)


def look_at(path):
    """Whether the checkpoint is valid. If so, nothing else may have refused it."""
    report = embzarr.verify(path)
    assert all(problem.rule for problem in report.problems), report
    refused = [part is None for part in read_everything(path)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        statuses = {main(["info", str(path), *options]) for options in ([], ["--json"])}
    assert statuses <= {0, 1, 3}
    assert not report.ok or (statuses == {0} and not any(refused))
    return report.ok


def look_in_little_memory(path):
    tracemalloc.start()
    try:
        look_at(path)
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def places_in(value):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield value, key
        yield from places_in(member)


def mutate(document, data):
    places = list(places_in(document))
    holder, key = data.draw(st.sampled_from(places))
    # A value of the same type gets past the schema more often, to the checks behind it.
    alike = {int: NUMBERS, str: WORDS, list: st.lists(LENGTHS, max_size=3)}.get(type(holder[key]), VALUES)
    copies = st.sampled_from(places).map(lambda place: json.loads(json.dumps(place[0][place[1]])))
    action = data.draw(st.sampled_from(["replace", "replace", "replace", "remove", "add"]))
    if action == "replace":
        holder[key] = data.draw(
            st.sampled_from([alike, alike, VALUES, copies]).flatmap(lambda values: values)
        )
    elif action == "remove":
        del holder[key]
    elif isinstance(holder, list):
        holder.append(holder[key])
    else:
        holder[data.draw(WORDS)] = data.draw(VALUES)


def splice(text, data):
    start = data.draw(st.integers(0, len(text)))
    return text[:start] + data.draw(FRAGMENTS) + text[start + data.draw(st.integers(0, 4)) :]


@pytest.mark.parametrize("node", NODES)
@settings(max_examples=25 * DEPTH)
@given(data=st.data())
def test_a_manifest_with_a_changed_value(folder, node, data):
    path = folder.holding(NODES[node])
    edit_manifest(path, node, lambda document: mutate(document, data))
    look_in_little_memory(path)


@settings(max_examples=80 * DEPTH)
@given(node=st.sampled_from(list(NODES)), data=st.data())
def test_a_manifest_with_changed_bytes(folder, node, data):
    path = folder.holding(NODES[node])
    text = (path / node / "zarr.json").read_bytes()
    edit_manifest(path, node, lambda _: data.draw(st.binary(max_size=40) | st.just(splice(text, data))))
    look_in_little_memory(path)


@settings(max_examples=60 * DEPTH)
@example(rows=2**40, columns=4, chunk_rows=2**20)
@given(rows=LENGTHS, columns=LENGTHS, chunk_rows=LENGTHS)
def test_manifests_that_agree_on_a_shape_that_the_files_do_not_have(folder, rows, columns, chunk_rows):
    """A single changed length never gets past the checks between manifests."""
    id_map = content.sorted_id_map() | {"shard_bounds": [0, 9]}
    table = content.table("user", (9, 5), id_map=id_map)
    lengths = {9: rows, 5: columns, 3: chunk_rows, 12: -(-rows // max(1, chunk_rows)) * chunk_rows}

    def stretch(document):
        for holder, key in places_in(document):
            if isinstance(holder, list) and type(holder[key]) is int:
                holder[key] = lengths.get(holder[key], holder[key])

    layout = Layout(file=(12, None), chunk=(3, None), each=stretch)
    look_in_little_memory(folder.holding(encode(content.checkpoint(table), layout)))


OFFSETS = st.integers(0, 200) | st.sampled_from(
    [36, 72, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 36, 2**64 - 1]
)
COMPRESSORS = st.sampled_from([None, zstd(), blosc("lz4", "shuffle")])


def check_weight(path):
    """Damage to a chunk file may not change what is read."""
    look_in_little_memory(path)
    with contextlib.suppress(embzarr.CheckpointError):
        assert (
            embzarr.open(path).tables["user"].weight[:].tobytes().hex() == PLAIN["tables"][0]["values"]["hex"]
        )


@settings(max_examples=150 * DEPTH)
@given(st.dictionaries(st.integers(0, 11), OFFSETS, min_size=1, max_size=4), COMPRESSORS, st.booleans())
def test_an_index_with_changed_items_and_a_mended_crc(folder, words, compressor, crc_table):
    def change(parts):
        index = np.array(parts.index, np.uint64)
        index.flat[list(words)] = np.array(list(words.values()), np.uint64)
        parts.index = list(map(tuple, index.tolist()))

    tamper = {f"{WEIGHT}/c.0.0": change}
    layout = Layout(file=(12, 4), compressor=compressor, crc_table=crc_table, tamper=tamper)
    check_weight(folder.holding(encode(PLAIN, layout)))


@settings(max_examples=80 * DEPTH)
@given(compressor=COMPRESSORS, crc_table=st.booleans(), data=st.data())
def test_a_chunk_file_with_changed_bytes_and_a_mended_size(folder, compressor, crc_table, data):
    files = encode(PLAIN, Layout(file=(12, 4), compressor=compressor, crc_table=crc_table))
    name = f"{WEIGHT}/c.0.0"
    files[name] = data.draw(st.binary(max_size=120) | st.just(splice(files[name], data)))
    path = folder.holding(files)
    edit_manifest(path, WEIGHT, lambda document: manifest(document)["files"].update(sizes=[len(files[name])]))
    check_weight(path)


@settings(max_examples=80 * DEPTH)
@given(
    compressor=COMPRESSORS.filter(bool),
    position=st.integers(0, 24),
    fragment=st.binary(min_size=1, max_size=4),
)
def test_a_compressed_payload_with_a_changed_header_and_mended_checksums(
    folder, compressor, position, fragment
):
    def payload(chunk):
        sound = compress(chunk, compressor)
        return sound[:position] + fragment + sound[position + len(fragment) :]

    look_in_little_memory(folder.holding(encode(PLAIN, Layout(compressor=compressor, payload=payload))))
