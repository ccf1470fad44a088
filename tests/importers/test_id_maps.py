"""Managed-collision tables, whose rows mean nothing without their ids."""

import numpy as np
import pytest
import torch

import embzarr
from embzarr import import_checkpoint
from embzarr.torchrec import load, save
from tests.importers.common import assert_refused
from tests.importers.sources import TOOLS, save_with
from tests.importers.test_torchrec_models import assert_like_live_save
from tests.support.models import assert_same, local_shards
from tests.support.ranks import on_ranks, run
from tests.torchrec.test_managed_collision import IDS, buffers, build, embeddings, train

MODULE = "sparse._managed_collision_collection._managed_collision_modules.t"


def id_map_of(path):
    stored = embzarr.open(path).tables["t"].__embzarr_entry__()
    arrays = {
        name: (array.dtype, array.read(array.whole).tolist()) for name, array in stored.id_arrays().items()
    }
    id_map = stored.entry.row_space
    return (
        id_map.scheme,
        id_map.shard_bounds,
        id_map.free_id,
        id_map.parameters | {"input_hash_size": None},
        arrays,
    )


def filled(**options):
    """A hashed map cannot train without a GPU, so it is given ids by hand."""
    model = build(**options)
    if not options.get("buckets"):
        return train(model, range(3))
    for key, value in model.state_dict().items():
        for offsets, shard in local_shards(value) if "bucket" not in key else ():
            shard.copy_(7 * (torch.arange(len(shard))[:, None] + offsets[0]) + len(key))
    return model


def save_and_import(folder, **options):
    @on_ranks(2)
    def original():
        model = filled(**options)
        save(folder / "live", model, model.fused_optimizer)
        for tool in TOOLS:
            state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
            save_with(tool, state, folder / tool, shard_bytes=300)
        return buffers(model) if "buckets" in options else embeddings(model)

    for tool in TOOLS:
        path = folder / f"from-{tool}"
        assert not import_checkpoint(folder / tool, path).warnings
        assert_like_live_save(path, folder / "live")
        assert id_map_of(path) == id_map_of(folder / "live")
    return original[0]


@pytest.mark.slow
@pytest.mark.parametrize("bags", [False, True])
def test_every_id_of_a_sorted_map_keeps_its_row(bags, tmp_path):
    original = save_and_import(tmp_path, bags=bags)
    table = embzarr.open(tmp_path / "from-snapshot").tables["t"]
    np.testing.assert_array_equal(table.weight[table.rows_of(IDS)], original)

    def resumed():
        load(tmp_path / "from-dcp", model := build(bags), model.fused_optimizer)
        return embeddings(model)

    for world in (2, 4):
        np.testing.assert_array_equal(run(world, resumed)[0], original)


@pytest.mark.slow
def test_a_hashed_map(tmp_path):
    original = save_and_import(tmp_path, buckets=4)
    ids = original[f"{MODULE}._hash_zch_identities"][[200, 3], 0].astype(int)
    assert embzarr.open(tmp_path / "from-dcp").tables["t"].rows_of(ids).tolist() == [200, 3]

    @on_ranks(4)
    def loaded():
        with pytest.raises(embzarr.MismatchError, match="buckets is 8"):
            load(tmp_path / "from-dcp", build(buckets=8))
        load(tmp_path / "from-dcp", model := build(buckets=4))
        return buffers(model)

    assert_same(loaded[0], original)


def test_a_map_that_is_skipped_or_damaged(cli, tmp_path, path):
    state = train(build(), range(2)).state_dict()
    torch.save(state, source := tmp_path / "a.pt")
    assert cli("import", source, tmp_path / "whole", "--table", "t").status == 0
    assert embzarr.open(tmp_path / "whole").tables["t"].row_space == "slot"
    assert_refused(cli("import", source, path, "--skip", f"{MODULE}._mch_counts"), path, 2, "its id map")
    for name, change, fault in [
        ("_mch_sorted_raw_ids", lambda ids: ids.flip(0), "out of order"),
        ("_mch_remapped_ids_mapping", lambda rows: rows // 2, "each row"),
        ("_mch_counts", lambda counts: counts[:9], "(9,)"),
    ]:
        torch.save(state | {f"{MODULE}.{name}": change(state[f"{MODULE}.{name}"])}, source)
        assert_refused(cli("import", source, path), path, 1, "a.pt", fault)
