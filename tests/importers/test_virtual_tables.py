"""TorchRec's virtual tables need a GPU, so their state dict is built here, and saved by the real DCP."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata

import embzarr
from tests.importers.test_dumps import KEYS, dump, rows
from tests.support.ranks import run

KEY = "sparse.embeddings.user"
BOUNDS = [0, 30, 50]


def save_virtual(folder, counted=50):
    rank = dist.get_rank()

    def sharded(values, bounds=BOUNDS):
        own = torch.from_numpy(values[bounds[rank] : bounds[rank + 1]])
        place = ShardMetadata([bounds[rank], 0][: own.dim()], list(own.shape), f"rank:{rank}/cpu")
        return ShardedTensor._init_from_local_shards([Shard(own, place)], values.shape)

    model = {
        f"{KEY}.weight": sharded(rows(KEYS, 4)),
        f"{KEY}.weight_id": sharded(KEYS[:, None]),
        f"{KEY}.metadata": sharded(KEYS[:, None] % 7),
        f"{KEY}.bucket": sharded(np.array([[10], [20], [15], [counted - 45]]), [0, 2, 4]),
        "head.weight": torch.ones(2, 4),
    }
    state = {f"{KEY}.weight": {"user.momentum1": sharded(rows(KEYS, 1, 5000)[:, 0])}}
    dcp.save({"model": model, "optim": {"state": state}}, checkpoint_id=folder)


def test_a_virtual_table_gets_its_ids_its_state_and_its_metadata(tmp_path, path):
    run(2, save_virtual, tmp_path / "dcp")
    embzarr.import_checkpoint(tmp_path / "dcp", path)
    checkpoint = embzarr.open(path)
    table = checkpoint.tables["user"]
    assert list(checkpoint.dense) == ["head.weight"] and embzarr.verify(path).ok
    assert table.ids.tolist() == KEYS.tolist() and np.array_equal(table[:], rows(KEYS, 4))
    assert table.optimizer.kind == "rowwise_adagrad" and np.array_equal(
        table.optimizer.state["sum"], rows(KEYS, 1, 5000)
    )
    assert np.array_equal(table.columns["metadata"], KEYS % 7)
    run(2, save_virtual, tmp_path / "wrong", 51)
    with pytest.raises(embzarr.InvalidCheckpointError, match="buckets count 51"):
        embzarr.import_checkpoint(tmp_path / "wrong", tmp_path / "other")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_dump_beside_dcp_folders_takes_the_place_of_its_placeholder(tmp_path, path):
    dcp.save(
        {f"{KEY}.weight": torch.zeros(1, 1), "head.weight": torch.ones(2, 4)},
        checkpoint_id=tmp_path / "ckpt/model",
    )
    dump(tmp_path / "ckpt/dynamicemb")
    embzarr.import_checkpoint(tmp_path / "ckpt", path)
    checkpoint = embzarr.open(path)
    assert (
        checkpoint.tables["user"].shape == (50, 4)
        and [*checkpoint.tables, *checkpoint.dense].count("head.weight") == 1
    )


@pytest.fixture
def dump_and_model(tmp_path):
    dump(source := tmp_path / "ckpt")
    model = {f"{KEY}.weight": torch.zeros(1, 1), "user_tower.weight": torch.ones(2, 4), "bias": torch.ones(2)}
    torch.save(model, source / "model.pt")
    return source


def test_the_report_names_a_placeholder_and_what_tables_leaves_out(dump_and_model, path):
    report = embzarr.import_checkpoint(dump_and_model, path, tables=["user"])
    left_out = {note.key for note in report.notes if note.text.startswith("left out")}
    assert left_out == {f"{KEY}.weight", "user_tower.weight", "bias"}


def test_one_pattern_skips_in_a_dump_and_in_the_model_beside_it(dump_and_model, path):
    report = embzarr.import_checkpoint(dump_and_model, path, skip=["user*"])
    assert [entry.key for entry in report.entries] == ["bias"]


def test_the_only_table_beside_a_dump_can_be_named(dump_and_model, path):
    embzarr.import_checkpoint(dump_and_model, path, tables=["user_tower.weight"], name="tower")
    assert list(embzarr.open(path).tables) == ["tower"]


def test_ids_for_a_table_that_has_its_own_are_refused(tmp_path, path):
    model = {f"{KEY}.weight": torch.ones(2, 4), f"{KEY}.weight_id": torch.tensor([5, 7]), "new": [8, 9]}
    torch.save(model, source := tmp_path / "model.pt")
    (tmp_path / "ids.txt").write_text("8\n9\n")
    for given in ({"ids": "new"}, {"ids_file": tmp_path / "ids.txt"}):
        with pytest.raises(embzarr.UsageError, match="leave out ids= and ids_file="):
            embzarr.import_checkpoint(source, path, **given)


def test_another_modules_table_of_the_same_name_is_no_placeholder(tmp_path, path):
    dump(source := tmp_path / "ckpt")
    other = "tower.embedding_bags.user.weight"
    torch.save({f"{KEY}.weight": torch.zeros(1, 1), other: torch.ones(3, 4)}, source / "model.pt")
    embzarr.import_checkpoint(source, path)
    tables = embzarr.open(path).tables
    assert tables[other].shape == (3, 4) and sorted(each.shape[0] for each in tables.values()) == [3, 50]
