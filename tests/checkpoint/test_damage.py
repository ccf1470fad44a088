"""Wrong values are never returned, the error names the file, and verify always finds the damage."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr import CheckpointError
from embzarr.array.chunk_file import FileReader
from tests.support.damage import flip_bit


def save(path, seed, compression=None):
    values = np.random.default_rng(seed).random((48, 4), np.float32)
    optimizer = embzarr.OptimizerState("adagrad", {"sum": values * 2}, {"lr": 0.5 + seed}, step=seed)
    with embzarr.Writer(path, step=seed, metadata={"seed": seed}, compression=compression) as writer:
        writer.add_table("t", values, optimizer=optimizer)
        writer.add_dense("bias", values[0])
    return path


def reads(path):
    """Each read that a user might make, by name, on a freshly opened checkpoint."""

    def table():
        return embzarr.open(path).tables["t"]

    found = {
        "run": lambda: (embzarr.open(path).step, embzarr.open(path).metadata),
        "optimizer": lambda: (table().optimizer.hyperparameters, table().optimizer.step),
        "weight": lambda: table().weight[:].tolist(),
        "sum": lambda: table().optimizer.state["sum"][:].tolist(),
        "bias": lambda: embzarr.open(path).dense["bias"][:].tolist(),
    }
    return found | {f"row {row}": lambda row=row: table().weight[row].tolist() for row in range(0, 48, 4)}


def check_noticed(path, file, truth):
    """Returns the reads that failed."""
    name, failed = str(file.relative_to(path)), set()
    for what, read in reads(path).items():
        try:
            assert read() == truth[what], f"{what} is silently wrong after damage to {name}"
        except CheckpointError as error:
            assert name in str(error)
            failed.add(what)
    report = embzarr.verify(path)
    assert not report.ok and name in str(report)
    assert failed or name == "tables/t/optimizer/zarr.json"  # no read depends on a plain group
    return failed


def files_of(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


@pytest.fixture(params=[None, "zstd"])
def saved(request, path, tiny_files):
    save(path, 0, request.param)
    return path, {what: read() for what, read in reads(path).items()}, request.param


def replace_with_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "shortened": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "a pipe": replace_with_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_lost_or_cut_file(saved, damage):
    path, truth, _ = saved
    for file in files_of(path):
        whole = file.read_bytes()
        DAMAGE[damage](file)
        check_noticed(path, file, truth)
        assert damage == "zeroed" or not embzarr.verify(path, quick=True).ok
        file.unlink(missing_ok=True)
        file.write_bytes(whole)
    assert embzarr.verify(path).ok


def test_a_flipped_bit_in_any_file(saved):
    path, truth, _ = saved
    random = np.random.default_rng(0)
    for file in files_of(path):
        for position in random.integers(file.stat().st_size, size=4):
            flip_bit(file, position, bit := random.integers(8))
            check_noticed(path, file, truth)
            flip_bit(file, position, bit)


@pytest.mark.parametrize("name", ["zarr.json", "tables/t/weight/c.1.0"])
@pytest.mark.slow
def test_verify_finds_a_flip_at_every_position(path, tiny_files, name):
    file = save(path, 0) / name
    for position in range(file.stat().st_size):
        for bit in range(8) if name == "zarr.json" else [position % 8]:
            flip_bit(file, position, bit)
            assert not embzarr.verify(path, quick=name == "zarr.json").ok, (position, bit)
            flip_bit(file, position, bit)


def test_a_file_from_another_save(saved, tmp_path):
    path, truth, compression = saved
    other = save(tmp_path / "other", 1, compression)
    for file in files_of(path):
        whole, foreign = file.read_bytes(), (other / file.relative_to(path)).read_bytes()
        if foreign != whole:
            file.write_bytes(foreign)
            check_noticed(path, file, truth)
            file.write_bytes(whole)


def test_swapped_files_fail_even_one_row_and_spare_the_rest(path, tiny_files):
    truth = {what: read() for what, read in reads(save(path, 0)).items()}
    first, second = path / "tables/t/weight/c.0.0", path / "tables/t/weight/c.1.0"
    shutil.copy(first, second)
    assert check_noticed(path, second, truth) == {"weight", "row 16", "row 20", "row 24", "row 28"}


def test_a_chunk_from_another_save_fails_a_read_of_one_row(path, tmp_path, tiny_files):
    """As after a torn copy: the chunk matches its own CRC, and the file's tail is intact."""
    truth = {what: read() for what, read in reads(save(path, 0)).items()}
    file, foreign = path / "tables/t/weight/c.0.0", save(tmp_path / "other", 1) / "tables/t/weight/c.0.0"
    file.write_bytes(foreign.read_bytes()[:68] + file.read_bytes()[68:])
    assert check_noticed(path, file, truth) == {"weight", "row 0"}
    with pytest.raises(CheckpointError) as caught:
        embzarr.open(path).tables["t"].weight[1]
    assert (caught.value.rule, caught.value.table, caught.value.rows) == ("crc-table", "t", (0, 4))


def test_a_file_replaced_while_the_checkpoint_is_open(path, tmp_path, tiny_files):
    weight = embzarr.open(save(path, 0)).tables["t"].weight
    weight[0]
    shutil.copy(save(tmp_path / "other", 1) / "tables/t/weight/c.0.0", path / "tables/t/weight/c.0.0")
    with pytest.raises(CheckpointError, match=r"c\.0\.0"):
        weight[0]


def test_verify_lists_every_problem(path, tiny_files):
    save(path, 0)
    (path / "tables/t/weight/c.0.0").unlink()
    flip_bit(path / "tables/t/weight/c.2.0", 0)
    shutil.rmtree(path / "dense/bias")
    assert [(problem.file, problem.rule) for problem in embzarr.verify(path).problems] == [
        ("dense/bias/zarr.json", "manifest-present"),
        ("tables/t/weight/c.0.0", "file-present"),
        ("tables/t/weight/c.2.0", "chunk-crc"),
    ]


FRAME = 2**14 + 4


def flip_the_same_bit_twice(file):
    for chunk in (141, 177):  # in one batch, where they must not cancel out
        flip_bit(file, chunk * FRAME + 5)


def swap_two_chunks(file):
    data = np.fromfile(file, np.uint8)
    frames = data[: 300 * FRAME].reshape(300, FRAME)
    frames[[141, 177]] = frames[[177, 141]]
    data.tofile(file)


@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[7:], np.s_[:, :8], np.s_[::256], np.arange(1, 300, 2) * 256],
    ids=["direct", "direct from within a chunk", "columns", "every chunk", "scattered chunks"],
)
@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (flip_the_same_bit_twice, "chunk-crc"),
        (lambda file: flip_bit(file, 142 * FRAME - 1), "chunk-crc"),
        (swap_two_chunks, "crc-table"),
    ],
)
def test_damage_within_a_large_batch_names_its_rows(path, index, damage, rule):
    """Batches of many chunks are checked with one CRC."""
    values = np.random.default_rng(0).random((256 * 300, 16), np.float32)
    embzarr.write(path, {"t": values})
    np.testing.assert_array_equal(embzarr.open(path).tables["t"].weight[index], values[index])
    damage(path / "tables/t/weight/c.0.0")
    with pytest.raises(CheckpointError) as caught:
        embzarr.open(path).tables["t"].weight[index]
    assert (caught.value.rule, caught.value.rows) == (rule, (141 * 256, 142 * 256))


def test_long_runs_are_read_without_a_copy(path):
    """The ordinary read would hide a direct one that always gave up."""
    embzarr.write(path, {"t": np.ones((256 * 300, 16), np.float32)})
    with mock.patch.object(FileReader, "read", autospec=True, side_effect=FileReader.read) as read:
        embzarr.open(path).tables["t"].weight[7:]
    assert [call.args[1] for call in read.call_args_list] == [slice(0, 1, 1), slice(257, 300, 1)]
