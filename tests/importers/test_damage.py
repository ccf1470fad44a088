"""A damaged or hostile source gives an error that names the file, and no checkpoint."""

import io
import json
import os
import pickle
import random
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import embzarr
from embzarr import import_checkpoint
from embzarr.foreign.files import Files
from embzarr.foreign.formats import torch_save
from embzarr.storage import open_store
from tests.importers.common import USER, assert_refused
from tests.importers.sources import TOOLS, save_with

WEIGHT = torch.arange(240.0).reshape(60, 4)
STATE = {
    "m": {USER: WEIGHT},
    "o": {
        "state": {USER: {"user.momentum1": torch.ones(60)}},
        "param_groups": [{"params": [USER], "lr": 0.5}],
    },
    "run": {"pair": (1, 2)},
}
DATA = "__0_0.distcp"


@pytest.fixture
def source(tmp_path):
    return save_with("dcp", STATE, tmp_path / "source")


def archive_of(pickled):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return buffer.getvalue()


def change_index(source, change):
    index = pickle.loads((source / ".metadata").read_bytes())
    change(index)
    (source / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("tool", TOOLS)
def test_every_file_cut_off_or_missing(tool, cli, tmp_path, path):
    source = save_with(tool, STATE, tmp_path / "source")
    for file in [file for file in source.rglob("*") if file.is_file()]:
        data = file.read_bytes()
        for length in (0, len(data) // 2, len(data) - 1):
            file.write_bytes(data[:length])
            assert_refused(cli("import", source, path), path, 1, file.name)
        file.unlink()
        assert_refused(cli("import", source, path), path, 1, file.name)
        file.write_bytes(data)


def test_a_flipped_bit_in_dcp_data_is_caught_or_harmless(source, tmp_path):
    data, seeded, caught = (source / DATA).read_bytes(), random.Random(0), 0
    in_weight = data.index(WEIGHT.numpy().tobytes()) + 500
    for place in [in_weight, *seeded.sample(range(len(data)), 60)]:
        (source / DATA).write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        try:
            import_checkpoint(source, path := tmp_path / str(place))
        except embzarr.CheckpointError as error:
            assert error.file == DATA and not path.exists()
            caught += 1
            continue
        checkpoint = embzarr.open(path)
        table = checkpoint.tables["user"]
        assert (table.weight[:] == WEIGHT.numpy()).all() and (table.optimizer.state["sum"][:] == 1).all()
        assert (table.optimizer.hyperparameters["lr"], checkpoint.metadata) == (
            0.5,
            {"run": {"pair": (1, 2)}},
        )
    assert caught > 10


@pytest.mark.parametrize(("tool", "name"), [("dcp", ".metadata"), ("snapshot", ".snapshot_metadata")])
def test_a_changed_index_never_gives_a_traceback(tool, name, cli, tmp_path):
    index = save_with(tool, STATE, tmp_path / "source") / name
    data, seeded, statuses = index.read_bytes(), random.Random(1), set()
    for place in seeded.sample([i for i, byte in enumerate(data) if byte != 32], 150):
        index.write_bytes(data[:place] + bytes([data[place] ^ 1 << seeded.randrange(8)]) + data[place + 1 :])
        statuses.add(status := cli("import", index.parent, tmp_path / str(place)).status)
        assert (tmp_path / str(place)).exists() == (status == 0)
    assert 1 in statuses


@pytest.mark.parametrize("tool", TOOLS)
def test_a_source_saved_without_crcs_imports_with_a_warning(tool, cli, tmp_path, path):
    checked = cli("import", save_with(tool, STATE, tmp_path / "checked"), tmp_path / "from-checked")
    assert checked.status == 0 and "CRC" not in checked.err
    torch.serialization.set_crc32_options(False)
    try:
        source = save_with(tool, STATE, tmp_path / "source")
    finally:
        torch.serialization.set_crc32_options(True)
    result = cli("import", source, path)
    assert result.status == 0, result
    (warning,) = [line for line in result.err.splitlines() if line.startswith("warning")]
    assert "without CRCs, so it could not be checked" in warning
    assert (source / warning.split("'")[1]).is_file()
    checkpoint = embzarr.open(path)
    table = checkpoint.tables["user"]
    assert (table.weight[:] == WEIGHT.numpy()).all() and (table.optimizer.state["sum"][:] == 1).all()
    assert checkpoint.metadata == {"run": {"pair": (1, 2)}}


@pytest.mark.parametrize("member", ["archive/data.pkl", "archive/data/0"])
def test_one_zeroed_crc_is_damage(member, cli, tmp_path, path):
    source = save_with("dcp", {"m": {USER: WEIGHT}}, tmp_path / "source")
    with zipfile.ZipFile(source / DATA) as archive:
        crc = archive.getinfo(member).CRC.to_bytes(4, "little")
    (source / DATA).write_bytes((source / DATA).read_bytes().replace(crc, bytes(4)))
    assert_refused(cli("import", source, path), path, 1, DATA, "CRC")


def test_a_changed_plain_value_fails_its_crc(source, cli, path):
    data = (source / DATA).read_bytes()
    assert data.count(b"K\x01K\x02\x86") == 1  # the pickle of (1, 2)
    (source / DATA).write_bytes(data.replace(b"K\x01K\x02\x86", b"K\x01K\x03\x86"))
    assert_refused(cli("import", source, path), path, 1, DATA, "CRC")


def test_zip64_and_big_endian_archives(tmp_path):
    torch.save(WEIGHT, plain := io.BytesIO())
    changed = {"archive/byteorder": b"big", "archive/data/0": WEIGHT.numpy().astype(">f4").tobytes()}
    with mock.patch("zipfile.ZIP64_LIMIT", 1), zipfile.ZipFile(tmp_path / "a", "w") as wide:
        for name in (original := zipfile.ZipFile(plain)).namelist():
            wide.writestr(name, changed.get(name) or original.read(name))
    data = (tmp_path / "a").read_bytes()
    assert b"PK\x06\x06" in data
    (tmp_path / "a").write_bytes(b"before" + data + b"after")
    assert torch_save.load_item(Files(open_store(tmp_path)), "a", 6, len(data), 0).tolist() == WEIGHT.tolist()


@pytest.mark.parametrize("where", ["index", *TOOLS])
def test_a_pickle_is_never_run(where, cli, tmp_path, path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = save_with(
        where.replace("index", "dcp"), STATE | {"x": {"y": MakesAFolder()}}, tmp_path / "source"
    )
    if where == "index":
        (source / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert_refused(cli("import", source, path), path, 3, ".mkdir")
    assert not (tmp_path / "ran").exists()


DOUBLING = b"K\x01" + b"q\x00h\x00\x86" * 200
BOMBS = {
    "shared parts": DOUBLING + b".",
    "shared parts as a key": b"}" + DOUBLING + b"Ns.",
    "deep key": b"})" + b"\x85" * 200_000 + b"Ns.",
    "contains itself": b"]q\x00h\x00a.",
    "huge length": b"\x8e" + (2**40).to_bytes(8, "little") + b".",
    "many containers": b"(" + b"]" * 400_000 + b"t.",
    "allocating call": b"c__builtin__\nbytes\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R.",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_pickle_bombs(bomb, source, cli, path):
    (source / "__0_1.distcp").write_bytes(item := archive_of(BOMBS[bomb]))

    def point_at_it(index):
        stored = next(info for key, info in index.storage_data.items() if key.fqn == "run.pair")
        stored.relative_path, stored.offset, stored.length = "__0_1.distcp", 0, len(item)

    change_index(source, point_at_it)
    for file in ("__0_1.distcp", ".metadata"):
        result = cli("import", source, path)
        assert result.status in (1, 3) and file in result.err and not path.exists()
        (source / ".metadata").write_bytes(BOMBS[bomb])
    (source / "whole.pt").write_bytes(item)
    assert cli("import", source / "whole.pt", path).status in (1, 2, 3) and not path.exists()


@pytest.mark.parametrize("lead", ["../source/", "a/../", "..\\source\\", "{source}/"])
@pytest.mark.parametrize("tool", TOOLS)
def test_paths_stay_inside_the_source(tool, lead, cli, tmp_path, path):
    source = save_with(tool, {"m": {USER: WEIGHT}}, tmp_path / "source")
    lead = lead.format(source=source)
    if tool == "dcp":
        change_index(
            source, lambda index: setattr(*index.storage_data.values(), "relative_path", lead + DATA)
        )
    else:
        index = json.loads((source / ".snapshot_metadata").read_text())
        entry = index["manifest"][f"0/m/{USER}"]
        entry["location"] = lead + entry["location"]
        (source / ".snapshot_metadata").write_text(json.dumps(index))
    assert_refused(cli("import", source, path), path, 1, "not a path inside the source")


def test_chunks_that_leave_a_gap(source, cli, path):
    change_index(
        source, lambda index: setattr(index.state_dict_metadata[f"m.{USER}"], "size", torch.Size([61, 4]))
    )
    assert_refused(cli("import", source, path), path, 1, ".metadata", "gap")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_variants_of_dcp_are_refused_by_name(source, cli, tmp_path, path):
    dcp.save({USER: WEIGHT}, checkpoint_id=tmp_path / "b", no_dist=True, use_collectives=False)
    assert_refused(cli("import", tmp_path / "b", path), path, 3, "use_collectives=False")
    change_index(
        source,
        lambda index: [
            setattr(i, "transform_descriptors", ["stream.zstd/1"]) for i in index.storage_data.values()
        ],
    )
    assert_refused(cli("import", source, path), path, 3, "stream.zstd/1")
