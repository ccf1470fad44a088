"""`copy` and `archive` of runs, ZIP files, and what a result says of its source."""

import hashlib
import json
import shutil
import subprocess
import tracemalloc
import zipfile

import numpy as np
import pytest

import embzarr
from tests.support.damage import flip_bit
from tests.support.histories import assert_same, files_of, write_run
from tests.support.reads import bytes_read, size_of


def test_a_copy_has_the_same_bytes_and_takes_only_what_is_new(cli, run, tmp_path):
    later = shutil.move(run / "step-3", tmp_path / "later")
    embzarr.Run(run).pin(1)
    (run / "latest").symlink_to("step-2"), (run / "log.txt").touch()
    status, out, _ = cli("copy", run, mirror := tmp_path / "mirror")
    assert status == 0 and "Wrote 3 checkpoints" in out and "'latest', 'log.txt': left out" in out
    assert [each.name for each in embzarr.Run(mirror).checkpoints if each.pinned] == ["step-1"]
    shutil.move(later, run / "step-3")
    with bytes_read() as read:
        report = embzarr.copy(run, mirror)
    assert report.written == [str(mirror / "step-3")] and read.total < 1.5 * size_of(run / "step-3")
    for step in range(4):
        assert files_of(mirror / f"step-{step}") == files_of(run / f"step-{step}")
    assert (
        not embzarr.copy(run, mirror).written and not embzarr.copy(run / "step-0", mirror / "step-0").written
    )


def test_a_delta_alone_is_made_whole_unless_its_base_is_there(run, tmp_path):
    embzarr.copy(run / "step-2", tmp_path / "alone")
    assert_same(run / "step-2", tmp_path / "alone")
    assert not embzarr.open(tmp_path / "alone").base
    for name in ("step-0", "step-2"):
        embzarr.copy(run / name, tmp_path / "pair" / name)
        assert files_of(tmp_path / "pair" / name) == files_of(run / name)


def test_damage_is_not_copied_and_does_not_stop_the_rest(cli, run, tmp_path):
    flip_bit(file := run / "step-2/tables/user.weight/patch/values-0/c.0.0", 9)
    status, _, err = cli("copy", run, mirror := tmp_path / "mirror")
    assert status == 1 and "step-2" in err and "chunk-crc" in err
    assert {each.name: each.state for each in embzarr.Run(mirror).checkpoints} == {
        **dict.fromkeys(["step-0", "step-1", "step-3"], "whole"),
        ".embzarr-work": "unfinished",
    }
    status, out, _ = cli("verify", mirror)
    assert status == 1 and "has not finished" in out
    flip_bit(file, 9)
    assert cli("copy", run, mirror).status == cli("verify", mirror).status == 0


@pytest.mark.parametrize("calls", [1, 30, 60])
def test_an_interrupted_copy_is_neither_damaged_nor_whole(run, tmp_path, calls):
    def interrupt(*_, left=iter(range(calls))):  # noqa: B008
        if next(left, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embzarr.copy(run, tmp_path / "mirror", progress=interrupt)
    states = [each.state for each in embzarr.Run(tmp_path / "mirror").checkpoints]
    assert {"unfinished"} <= set(states) <= {"whole", "unfinished"}
    if "whole" not in states:
        with pytest.raises(embzarr.InvalidCheckpointError, match="has not finished"):
            embzarr.Run(tmp_path / "mirror").latest()
    with pytest.raises(embzarr.StorageError, match="another source or with other options"):
        embzarr.archive(run, tmp_path / "mirror")
    embzarr.copy(run, tmp_path / "mirror")
    assert files_of(tmp_path / "mirror") == files_of(run)


def test_a_copy_never_replaces_another_checkpoint(run, tmp_path):
    write_run(other := tmp_path / "other", 0)
    before = files_of(other / "step-0")
    with pytest.raises(embzarr.StorageError, match="already exists"):
        embzarr.copy(run, other)
    assert files_of(other / "step-0") == before
    with pytest.raises(embzarr.UsageError, match="outside the source"):
        embzarr.copy(run, run / "backup")


def test_the_memory_of_a_copy_does_not_grow_with_the_table(path, tmp_path):
    embzarr.write(path, {"t": np.broadcast_to(np.float32(1), (2**19, 64))})
    tracemalloc.start()
    embzarr.copy(path, tmp_path / "copy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size_of(path) / 8


@pytest.mark.stores("moto", "azurite")
def test_a_run_goes_to_a_store_and_back(run, tmp_path, bucket):
    embzarr.Run(run).pin(2)
    embzarr.copy(run, f"{bucket.url}/run")
    assert not embzarr.copy(run, f"{bucket.url}/run").written
    embzarr.copy(f"{bucket.url}/run", tmp_path / "back")
    assert files_of(tmp_path / "back/step-3") == files_of(run / "step-3")
    assert [each.step for each in embzarr.Run(tmp_path / "back").checkpoints if each.pinned] == [2]
    embzarr.archive(f"{bucket.url}/run/step-1", f"{bucket.url}/one.zip")
    assert_same(run / "step-1", f"{bucket.url}/one.zip")
    with pytest.raises(embzarr.StorageError, match="already exists"):
        embzarr.archive(run / "step-2", f"{bucket.url}/one.zip")


def test_an_archived_run_keeps_its_deltas(run, tmp_path):
    embzarr.archive(run, tmp_path / "kept", compression=None)
    for step in range(4):
        old, new = run / f"step-{step}", tmp_path / f"kept/step-{step}"
        assert_same(old, new)
        subprocess.run(["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"], cwd=new, check=True)
        assert sum(f.stat().st_size for f in new.rglob("c.*")) == sum(
            f.stat().st_size for f in old.rglob("c.*")
        )
        source = embzarr.open(new).source
        assert (source.sha256, source.operation) == (
            hashlib.sha256((old / "zarr.json").read_bytes()).hexdigest(),
            "archive",
        )
    embzarr.copy(tmp_path / "kept", tmp_path / "again")
    assert files_of(tmp_path / "again") == files_of(tmp_path / "kept")


def test_a_quantized_run_keeps_its_deltas(run, tmp_path):
    embzarr.quantize(run, tmp_path / "small", bits=8)
    embzarr.quantize(run / "step-3", tmp_path / "alone", bits=8)
    assert embzarr.open(tmp_path / "small/step-3").base
    assert_same(tmp_path / "alone", tmp_path / "small/step-3")


@pytest.fixture
def packed(cli, run, tmp_path):
    assert cli("archive", run / "step-2", tmp_path / "one.zip").status == 0
    return tmp_path / "one.zip"


def test_one_file_is_read_in_place_by_all(cli, run, packed, tmp_path):
    import tensorstore
    import zarr

    assert sorted(each.name for each in tmp_path.iterdir()) == ["one.zip", "run"]
    assert_same(run / "step-2", packed)
    expected, array = embzarr.open(packed).tables["user.weight"][:], "tables/user.weight/weight"
    assert np.array_equal(zarr.open_group(zarr.storage.ZipStore(packed), mode="r")[array][:], expected)
    spec = {"driver": "zarr3", "kvstore": {"driver": "zip", "base": f"file://{packed}", "path": f"{array}/"}}
    assert np.array_equal(tensorstore.open(spec).result().read().result(), expected)
    assert cli("info", packed).status == cli("copy", packed, tmp_path / "folder").status == 0
    zipfile.ZipFile(packed).extractall(tmp_path / "unzipped")
    assert files_of(tmp_path / "folder") == files_of(tmp_path / "unzipped")
    assert "already exists" in cli("archive", run / "step-1", packed).err
    assert "holds one checkpoint" in cli("archive", run, tmp_path / "all.zip").err


def test_a_damaged_zip_is_found_out(packed, tmp_path):
    whole = packed.read_bytes()
    for place in np.random.default_rng(0).integers(len(whole), size=40).tolist() + list(range(-600, 0, 13)):
        packed.write_bytes(whole), flip_bit(packed, place, 3)
        if embzarr.verify(packed).ok:  # it was in a field that nothing reads, such as a time
            packed.with_name("whole.zip").write_bytes(whole)
            assert embzarr.diff(packed, packed.with_name("whole.zip")).same
    packed.write_bytes(whole[:-100])
    assert "is not a ZIP file" in str(embzarr.verify(packed))


def test_a_folder_may_be_named_like_a_zip_file(tmp_path):
    embzarr.write(tmp_path / "a.zip", {"t": np.ones((2, 2))})
    assert (tmp_path / "a.zip").is_dir() and embzarr.verify(tmp_path / "a.zip").ok


def test_a_damaged_root_is_not_blamed_on_its_sound_copy(run, tmp_path):
    embzarr.copy(run, mirror := tmp_path / "mirror")
    shutil.rmtree(mirror / "step-1")
    root, before = run / "step-3/zarr.json", files_of(mirror / "step-3")
    digest = json.loads(root.read_bytes())["attributes"]["embzarr"]["children"]["tables"]
    root.write_text(root.read_text().replace(digest, digest[::-1]))
    for source, destination in ((run, mirror), (run / "step-3", mirror / "step-3")):
        with pytest.raises(embzarr.InvalidCheckpointError, match="manifest-digest"):
            embzarr.copy(source, destination)
    assert files_of(mirror / "step-3") == before and embzarr.verify(mirror / "step-1").ok
