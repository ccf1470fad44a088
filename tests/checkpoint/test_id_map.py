import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embzarr
from embzarr.array.chunk_file import FileReader
from embzarr.rows import id_map
from tests.support.damage import flip_bit
from tests.support.tables import FREE, write_slots


def table_at(path):
    return embzarr.open(path).tables["t"]


def test_raw_ids_lead_to_their_rows(path):
    table = table_at(write_slots(path))
    assert table.rows_of([0, 1, -7, -(2**63), 2**53 + 1, 0]).tolist() == [6, 2, 0, 1, 4, 6]
    assert table.weight[table.rows_of(0)].tolist() == [12, 13]
    assert table.rows_of([[1], [0]]).tolist() == [[2], [6]]
    assert table.weight[table.rows_of([])].shape == (0, 2)
    assert pickle.loads(pickle.dumps(table)).rows_of([1]).tolist() == [2]
    assert "rows are slots" in repr(table)


@settings(max_examples=25)
@given(st.data())
def test_any_map_agrees_with_a_dict(tmp_path_factory, tiny_files, monkeypatch, data):
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 3)
    monkeypatch.setattr(id_map, "WINDOW_ROWS", 5)
    monkeypatch.setattr(id_map, "_LEAF_ITEMS", 1)
    ids = data.draw(st.lists(st.integers(-(2**63), FREE - 1), min_size=1, max_size=20, unique=True))
    held = data.draw(st.permutations([*ids, FREE, FREE, FREE]))
    cut = data.draw(st.integers(1, len(held) - 1))
    rows = [*data.draw(st.permutations(range(cut))), *data.draw(st.permutations(range(cut, len(held))))]
    rows = data.draw(st.sampled_from([rows, None]))
    held = sorted(held[:cut]) + sorted(held[cut:]) if rows else held
    path = tmp_path_factory.mktemp("map") / "c"
    table = table_at(write_slots(path, held, rows, (0, cut, len(held)), np.zeros((len(held), 1))))
    expected = {id_: row for id_, row in zip(held, rows or range(len(held)), strict=True) if id_ != FREE}
    wanted = data.draw(st.lists(st.sampled_from(ids)))
    assert table.rows_of(wanted).tolist() == [expected[id_] for id_ in wanted]
    others = data.draw(st.lists(st.integers(-3, 3) | st.just(FREE)))
    assert table.rows_of(others, missing=-1).tolist() == [expected.get(id_, -1) for id_ in others]
    by_row = [{row: id_ for id_, row in expected.items()}.get(row) for row in range(len(held))]
    assert list(table.ids) == by_row and table.ids[::-1].tolist() == by_row[::-1]
    listed = [
        pair
        for part in table.__embzarr_entry__().id_map().in_row_order(2)
        for pair in zip(*part, strict=True)
    ]
    assert listed == sorted(expected.items(), key=lambda pair: pair[1])
    assert table.__embzarr_entry__().id_map().count() == len(ids)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 3, -8], "no row for the raw ids -8, 3:"),
        ([FREE], f"no row for the raw id {FREE}:"),
        ([2**53], f"no row for the raw id {2**53}:"),
        (range(10, 30), "17 and 12 more"),
        ([2**63, -7], "no 64-bit type"),
        (np.array([2**64 - 7], np.uint64), "18446744073709551609: never admitted"),
        ([1.0], "must be integers"),
        ([True], "must be integers"),
        ("1", "must be integers"),
    ],
)
def test_ids_with_no_row_are_named(path, ids, message):
    with pytest.raises(embzarr.UsageError, match=message):
        table_at(write_slots(path)).rows_of(ids)


@settings(max_examples=60)
@given(
    st.sampled_from([0, 1, 30, 32, 2**63, 2**64, None, "many"]),
    st.sampled_from([1, 5, 8, -8, None]),
    st.data(),
)
def test_buckets_never_change_an_answer(tmp_path_factory, monkeypatch, hash_size, buckets, data):
    """Whatever the parameters say, and wherever a writer has put the ids."""
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 2)
    held = [bucket * 4 + i if hash_size else bucket + 8 * i for bucket in range(8) for i in range(3)]
    for a, b in data.draw(st.lists(st.tuples(st.integers(0, 23), st.integers(0, 23)), max_size=3)):
        held[a], held[b] = held[b], data.draw(st.sampled_from([held[a], FREE]))
    path, parameters = (
        tmp_path_factory.mktemp("map") / "c",
        {"buckets": buckets, "input_hash_size": hash_size},
    )
    table = table_at(write_slots(path, held, None, (0, 24), np.zeros((24, 1)), parameters=parameters))
    for wanted in [*([id_] for id_ in range(-2, 34)), data.draw(st.lists(st.integers(-2, 33), max_size=5))]:
        expected = [held.index(id_) if id_ in held else -1 for id_ in wanted]
        assert table.rows_of(wanted, missing=-1).tolist() == expected


def test_a_map_that_does_not_follow_its_routing_is_scanned(path, monkeypatch):
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 2)
    parameters = {"buckets": 4, "input_hash_size": 0}
    table = table_at(write_slots(path, [0, 1] * 4, None, parameters=parameters))
    with pytest.raises(embzarr.UsageError, match="more than one row for the raw id 1"):
        table.rows_of([1])


def test_an_id_in_two_shards_is_not_guessed(path):
    table = table_at(write_slots(path, [5, 6, -1, -1, 5, -1, -1, -1], None, free_id=-1))
    assert table.rows_of([6]).tolist() == [1]
    with pytest.raises(embzarr.UsageError, match="more than one row for the raw id 5"):
        table.rows_of([5, 6])


def test_the_caller_must_know_whether_the_map_holds_hashes(tmp_path):
    hashing = table_at(write_slots(tmp_path / "a", hashes_input=True))
    assert hashing.rows_of([1], hashed=True).tolist() == [2]
    for table, hashed in (hashing, False), (table_at(write_slots(tmp_path / "b")), True):
        with pytest.raises(embzarr.UsageError, match="hashes_input"):
            table.rows_of([1], hashed=hashed)


def test_without_a_map_an_id_is_its_row(path):
    embzarr.write(path, {"t": np.zeros((4, 1))})
    assert table_at(path).rows_of([3, 0]).tolist() == [3, 0]
    with pytest.raises(IndexError, match="id -1 is out of range"):
        table_at(path).rows_of([-1])


def test_a_broken_map_is_an_error(tmp_path):
    with pytest.raises(embzarr.InvalidCheckpointError, match="id-map-rows"):
        table_at(write_slots(tmp_path / "a", rows=[1, 0, 6, 3, 2, 4, 5, 7])).rows_of([1])
    with pytest.raises(embzarr.InvalidCheckpointError, match="id-map-rows"):
        list(
            table_at(write_slots(tmp_path / "b", rows=[1, 1, 2, 3, 6, 4, 5, 7]))
            .__embzarr_entry__()
            .id_map()
            .in_row_order(9)
        )
    flip_bit(write_slots(tmp_path / "c") / "tables/t/id_map/raw_ids/c.0", 9)
    with pytest.raises(embzarr.InvalidCheckpointError, match="chunk-crc"):
        table_at(tmp_path / "c").rows_of([1])


@pytest.mark.parametrize("kind", ["id map", "integers", "strings"])
def test_one_lookup_reads_a_few_chunks(path, monkeypatch, kind):
    ids, weight = np.arange(2**19) * 3, np.zeros((2**19, 1), np.int8)
    if kind == "id map":
        write_slots(path, ids, np.arange(len(ids)), (0, 2**18, 2**19), weight)
    else:
        ids = ids.astype(str) if kind == "strings" else ids
        embzarr.write(path, {"t": weight}, ids={"t": ids})
    sizes, read = [], FileReader.read
    monkeypatch.setattr(
        FileReader, "read", lambda *call: sizes.append((chunks := read(*call)).nbytes) or chunks
    )
    assert table_at(path).rows_of(ids[300_001]) == 300_001 and 0 < sum(sizes) < 2**19


def test_a_lookup_never_holds_the_whole_map(path, monkeypatch):
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 2**13)
    ids = np.arange(2**19) * 3
    table = table_at(write_slots(path, ids, None, (0, len(ids)), np.zeros((len(ids), 1), np.int8)))
    table.rows_of([0])
    tracemalloc.start()
    rows = table.rows_of([ids[-1], 3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.tolist() == [len(ids) - 1, 1] and peak < ids.nbytes / 4


@settings(max_examples=60)
@given(st.lists(st.sampled_from([-3, 0, 1, 2, 3, 4, FREE]), min_size=5, max_size=5), st.booleans(), st.data())
def test_verify_finds_faults_across_slabs_and_passes(tmp_path_factory, monkeypatch, ids, sort, data):
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 2)
    monkeypatch.setattr(id_map, "MARKED_ROWS", 3)
    ids = sorted(ids) if sort else ids
    rows = data.draw(st.permutations(range(3, 8)) | st.lists(st.integers(2, 8), min_size=5, max_size=5))
    path = write_slots(tmp_path_factory.mktemp("map") / "c", [7, 8, FREE, *ids], [2, 0, 1, *rows], (0, 3, 8))
    holds = {
        "id-map-order": ids == sorted(set(ids) - {FREE}) + [FREE] * ids.count(FREE),
        "id-map-rows": sorted(rows) == list(range(3, 8)),
    }
    assert {problem.rule for problem in embzarr.verify(path).problems} == {r for r in holds if not holds[r]}


def test_ids_are_not_moved_out_of_a_map_that_holds_one_twice(path):
    table = table_at(write_slots(path, [1, 1, 2, FREE, 3, 4, FREE, FREE]))
    with pytest.raises(embzarr.InvalidCheckpointError, match="raw id 1 .*id-map-order"):
        list(table.__embzarr_entry__().id_map().in_item_order())


def test_checking_a_map_never_holds_it_whole(path, monkeypatch):
    monkeypatch.setattr(id_map, "SLAB_ITEMS", 2**13)
    ids = np.arange(2**19)
    checked = (
        table_at(write_slots(path, ids, ids[::-1], (0, len(ids)), np.zeros((len(ids), 1), np.int8)))
        .__embzarr_entry__()
        .id_map()
    )
    tracemalloc.start()
    checked.check_rows()
    checked.check_order()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.nbytes / 4
