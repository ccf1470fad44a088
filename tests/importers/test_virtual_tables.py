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
