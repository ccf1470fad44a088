"""`verify` names the rows that cannot be read, and `repair` gets back all that survives."""

import json
import random
import shutil
import struct
from functools import partial

import numpy as np
import pytest

import embzarr
from embzarr.array.codecs import crc32c
from embzarr.format.ranges import RowRanges
from tests.support.damage import flip_bit
from tests.support.histories import assert_same, files_of, small_files, unreadable, write_run
from tests.support.tables import RAW_IDS, SLOT_VALUES, write_slots

USER = "tables/user.weight"


def chunk_files(folder):
    return sorted(file for file in folder.rglob("c.*") if "state" not in file.relative_to(folder).parts)


def spans_of(file):
    """The bytes of each chunk's payload, from the file's index."""
    array, data = json.loads((file.parent / "zarr.json").read_bytes()), file.read_bytes()
    count = (
        array["chunk_grid"]["configuration"]["chunk_shape"][0]
        // array["codecs"][0]["configuration"]["chunk_shape"][0]
    )
    pairs = struct.iter_unpack("<QQ", data[-4 - 16 * count : -4])
    return [slice(offset, offset + length - 4) for offset, length in pairs if offset != 2**64 - 1]


def damage(file, chance):
    size, kind = file.stat().st_size, chance.random()
    if kind < 0.08:
        file.unlink()
    elif kind < 0.16:
        file.write_bytes(file.read_bytes()[: chance.randrange(size)])
    else:
        for _ in range(chance.randint(1, 3)):
            flip_bit(
                file, chance.randrange(size) if kind < 0.8 else size - 1 - chance.randrange(min(size, 200))
            )


def parts_of(path):
    checkpoint = embzarr.open(path)
    user = checkpoint.tables["user.weight"]
    return {
        ("user.weight", "values"): user.weight,
        ("user.weight", "optimizer"): user.optimizer.state["sum"],
        ("user.weight", "columns"): user.columns["count"],
        ("user.weight", "ids"): user.ids,
        ("other", "values"): checkpoint.tables["other"].weight,
        ("bias", "values"): checkpoint.dense["bias"].value,
    }


@pytest.mark.parametrize("seed", range(12))
def test_verify_names_exactly_the_rows_that_cannot_be_read(tmp_path, monkeypatch, seed):
    small_files(monkeypatch)
    monkeypatch.setattr("embzarr.array.patched._BLOCK", 100)
    monkeypatch.setattr("embzarr.array.spliced._BLOCK", 2)
    write_run(tmp_path, 2, strings=seed % 2, compression=[None, "zstd", "blosc"][seed % 3])
    delta, chance = tmp_path / "step-2", random.Random(seed)
    ids = embzarr.open(delta).tables["user.weight"].ids.tolist()
    for file in chance.sample(chunk_files(tmp_path / "step-0"), 4) + chance.sample(chunk_files(delta), 3):
        damage(file, chance)
    report = embzarr.verify(delta)
    found = {place: rows for place, array in parts_of(delta).items() if (rows := unreadable(array))}
    assert {(each.key, each.part): set(each.rows.rows().tolist()) for each in report.lost} == found
    for key in ("user.weight", "other", "bias"):
        named = RowRanges([each.rows for each in report.problems if each.table == key])
        assert set(named.rows().tolist()) == set().union(
            *(rows for (k, _), rows in found.items() if k == key)
        )
    for lost in (each for each in report.lost if each.key == "user.weight"):
        without = found.get(("user.weight", "ids"), ())
        assert report.ids_of(lost) == [None if row in without else ids[row] for row in lost.rows.rows()]

    embzarr.repair(delta, tmp_path / "salvaged", salvage=True)
    assert embzarr.verify(tmp_path / "salvaged").ok
    for lost in embzarr.open(tmp_path / "salvaged").lost:
        assert set(lost.rows.rows().tolist()) <= found[lost.key, lost.part]


@pytest.mark.parametrize("seed", range(18))
def test_repair_succeeds_exactly_when_each_chunk_survives_somewhere(tmp_path, monkeypatch, seed):
    small_files(monkeypatch)
    write_run(whole := tmp_path / "whole", 1, compression=[None, "zstd", "blosc"][seed % 3])
    copies, chance, survives = (
        [shutil.copytree(whole, tmp_path / name) for name in "ab"],
        random.Random(seed),
        True,
    )
    for file in chance.sample([each for each in chunk_files(whole) if "ids" not in each.parts], 5):
        twins, data = [each / file.relative_to(whole) for each in copies], file.read_bytes()
        for twin in twins:
            damage(twin, chance)
        left = [twin.read_bytes() for twin in twins if twin.exists()]
        survives &= all(any(each[span] == data[span] for each in left) for span in spans_of(file))
    before = list(map(files_of, copies))
    if survives:
        embzarr.repair(copies[0], tmp_path / "new", copies=[copies[1]])
        assert files_of(tmp_path / "new") == files_of(whole)
    else:
        with pytest.raises(embzarr.InvalidCheckpointError, match="salvage=True"):
            embzarr.repair(copies[0], tmp_path / "new", copies=[copies[1]])
        assert not (tmp_path / "new").exists()
    assert list(map(files_of, copies)) == before


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_a_files_index_and_table_are_made_again(tmp_path, monkeypatch, compression):
    small_files(monkeypatch)
    write_run(tmp_path / "run", 1, compression=compression)
    whole = files_of(tmp_path / "run")
    for file in chunk_files(tmp_path / "run"):
        file.write_bytes(file.read_bytes()[: spans_of(file)[-1].stop + 4])
    embzarr.repair(tmp_path / "run", tmp_path / "new")
    assert files_of(tmp_path / "new") == whole


def test_the_index_of_ids_is_made_again_and_the_deltas_follow(run, tmp_path):
    whole = shutil.copytree(run, tmp_path / "whole")
    (run / "step-0" / USER / "ids/keys/c.0").unlink()
    flip_bit(run / "step-0" / USER / "ids/rows/zarr.json", 40)
    report = embzarr.verify(run / "step-2")
    assert not report.ok and not report.lost and {each.rows for each in report.problems} == {(0, 0)}
    assert not embzarr.repair(run, tmp_path / "new").lost
    for step in range(4):
        assert_same(whole / f"step-{step}", new := tmp_path / f"new/step-{step}")
        assert bool(embzarr.open(new).base) == bool(step) and not embzarr.open(new).lost


def test_manifests_come_from_either_copy_or_from_both(run, tmp_path):
    whole, other = files_of(run), shutil.copytree(run, tmp_path / "other")
    flip_bit(run / "step-0/zarr.json", 150), flip_bit(other / "step-0/zarr.json", 170)
    flip_bit(run / "step-1/zarr.json", -20), (other / "step-1/zarr.json").unlink()
    flip_bit(run / "step-1" / USER / "zarr.json", 9), flip_bit(other / "step-1" / USER / "zarr.json", 99)
    (run / "step-2/zarr.json").unlink(), (run / "step-2/dense/zarr.json").unlink()
    shutil.rmtree(run / "step-3")
    embzarr.repair(run, tmp_path / "new", copies=other)
    assert files_of(tmp_path / "new") == whole


def test_a_copy_of_another_save_gives_nothing(path, tmp_path):
    for each, value in ((path, 1), (tmp_path / "other", 2)):
        embzarr.write(each, {"t": np.full((100, 4), value, np.float32)})
    flip_bit(path / "tables/t/weight/c.0.0", 9)
    with pytest.raises(embzarr.InvalidCheckpointError, match="no copy"):
        embzarr.repair(path, tmp_path / "new", copies=[tmp_path / "other"])
    (path / "zarr.json").unlink()
    with pytest.raises(embzarr.InvalidCheckpointError, match="root-committed"):
        embzarr.repair(path, tmp_path / "new", copies=[tmp_path / "other"])


def test_a_salvaged_run_says_what_it_lost(cli, run, tmp_path):
    whole = shutil.copytree(run, tmp_path / "whole")
    flip_bit(run / "step-0" / USER / "weight/c.0.0", 9)
    flip_bit(run / "step-0" / USER / "optimizer/sum/c.1.0", 9)
    flip_bit(run / "step-2" / USER / "patch/rows/c.0", 9)
    flip_bit(next((run / "step-3/state").glob("*loader*/*/c.0")), 9)
    status, out, _ = cli("verify", run / "step-0")
    assert (
        status == 1 and "lost: user.weight, values of rows 0 to 15, with the ids 'person-00000', 'pe" in out
    )
    assert json.loads(cli("verify", run / "step-0", "--json").out)["lost"][0]["ids"][15] == "person-00015"
    status, _, err = cli("repair", run, tmp_path / "new")
    assert status == 1 and "--salvage" in err and not (tmp_path / "new").exists()
    assert (
        cli("repair", run, tmp_path / "new", "--salvage").status
        == cli("verify", tmp_path / "new").status
        == 0
    )
    assert (
        "salvaged: user.weight: 16 rows lost the values: 0 to 15" in cli("info", tmp_path / "new/step-0").out
    )
    for step in range(4):
        new, old = (parts_of(each / f"step-{step}") for each in (tmp_path / "new", whole))
        lost = {(each.key, each.part): each.rows for each in embzarr.open(tmp_path / f"new/step-{step}").lost}
        lost["user.weight", "optimizer"] |= lost["user.weight", "values"]
        for place, array in old.items():
            expected = array[:].copy()
            expected[lost.get(place, RowRanges()).rows()] = 0
            assert new[place][:].tolist() == expected.tolist()
    last = embzarr.open(tmp_path / "new/step-3")
    assert last.base and not last.rank_state and ("loader", "state") in lost
    embzarr.archive(tmp_path / "new/step-3", tmp_path / "archive")
    assert embzarr.open(tmp_path / "archive").lost == last.lost


@pytest.mark.parametrize("array", ["raw_ids", "rows"])
def test_an_id_map_is_salvaged(path, tmp_path, monkeypatch, array):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 16)
    before = embzarr.open(write_slots(path)).tables["t"].ids.tolist()
    flip_bit(path / f"tables/t/id_map/{array}/c.0", 1)
    (lost,) = embzarr.verify(path).lost
    assert set(lost.rows.rows().tolist()) == unreadable(embzarr.open(path).tables["t"].ids)
    embzarr.repair(path, tmp_path / "new", salvage=True)
    table = embzarr.open(tmp_path / "new").tables["t"]
    assert table.ids.tolist() == [None if each in RAW_IDS[:2] else each for each in before]
    assert embzarr.verify(tmp_path / "new").ok and np.array_equal(table.weight, SLOT_VALUES)


@pytest.fixture
def archive(run, tmp_path):
    embzarr.archive(run / "step-0", tmp_path / "archive", compression=None)
    return tmp_path / "archive"


@pytest.mark.parametrize("file", ["SPEC.md", "SHA256SUMS", "schema/1.2/run.json"])
@pytest.mark.parametrize("place", [None, 3, 70, -1])
def test_an_archives_documents_are_checked_and_mended(archive, tmp_path, file, place):
    whole = files_of(archive)
    (archive / file).unlink() if place is None else flip_bit(archive / file, place)
    assert {each.rule for each in embzarr.verify(archive).problems} == {"archive-sums"}
    embzarr.repair(archive, tmp_path / "new")
    assert files_of(tmp_path / "new") == whole


def test_a_change_that_keeps_the_crc_is_caught_by_a_read_of_the_whole_file(archive, tmp_path):
    other = shutil.copytree(archive, tmp_path / "other")
    data = bytearray((file := archive / USER / "weight/c.0.0").read_bytes())
    before = crc32c(bytes(data[:512]))
    data[8:13] = bytes(a ^ b for a, b in zip(data[8:13], (0x105EC76F1).to_bytes(5, "little"), strict=True))
    assert crc32c(bytes(data[:512])) == before
    file.write_bytes(data)
    for read in (
        lambda table: table[:],
        lambda table: [table[start : start + 100] for start in range(0, 400, 100)],
        lambda table: table.nearest(rows=[900]),
        lambda _: embzarr.copy(archive, tmp_path / "copy"),
    ):
        with pytest.raises(embzarr.InvalidCheckpointError, match="file-sha256"):
            read(embzarr.open(archive).tables["user.weight"])
    flip_bit(other / USER / "weight/c.0.0", 2000)
    embzarr.repair(archive, tmp_path / "new", copies=[other])
    assert embzarr.verify(tmp_path / "new").ok


@pytest.mark.parametrize(
    ("command", "facts"),
    [
        (partial(embzarr.repair, salvage=True), lambda report: report.lost),
        (partial(embzarr.erase, table="user.weight", ids=["person-00003"]), lambda report: report.unjudged),
        (embzarr.archive, lambda report: (report.files, report.bytes)),
    ],
)
def test_the_report_of_resumed_work_covers_the_earlier_attempt(run, tmp_path, command, facts):
    def interrupt(*_):
        if (tmp_path / "resumed/step-3/zarr.json").exists():
            raise KeyboardInterrupt

    if getattr(command, "func", None) is embzarr.repair:
        flip_bit(run / "step-0" / USER / "weight/c.0.0", 9)
    with pytest.raises(KeyboardInterrupt):
        command(run, tmp_path / "resumed", progress=interrupt)
    assert not (tmp_path / "resumed/step-1").exists()
    resumed, unbroken = command(run, tmp_path / "resumed"), command(run, tmp_path / "unbroken")
    assert facts(resumed) == facts(unbroken) and facts(resumed)
    assert set(resumed.notes) == set(unbroken.notes)
