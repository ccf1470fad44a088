"""Managed-collision tables, whose rows mean nothing without their ids."""

import numpy as np
import pytest
import torch

import embzarr
from embzarr.importers import import_checkpoint
from embzarr.torchrec import load, save
from tests.importers.common import assert_refused
from tests.importers.sources import TOOLS, save_with
from tests.importers.test_torchrec_models import assert_like_live_save
from tests.support.ranks import on_ranks
from tests.torchrec.test_managed_collision import IDS, build, embeddings, train

MODULE = "sparse._managed_collision_collection._managed_collision_modules.t"


def id_map_of(path):
    stored = embzarr.open(path).tables["t"].__embzarr_entry__()
    arrays = {
        name: (array.dtype, array.read(array.whole).tolist()) for name, array in stored.id_arrays().items()
    }
    id_map = stored.entry.id_map
    return (
        id_map.scheme,
        id_map.shard_bounds,
        id_map.free_id,
        id_map.parameters | {"input_hash_size": None},
        arrays,
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bags": True}, {"buckets": 4}], ids=str)
def test_every_id_keeps_its_row(options, tmp_path):
    @on_ranks(2)
    def original():
        model = train(build(**options), range(3))
        save(tmp_path / "live", model, model.fused_optimizer)
        for tool in TOOLS:
            state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
            save_with(tool, state, tmp_path / tool, shard_bytes=300)
        return embeddings(model)

    for tool in TOOLS:
        assert not import_checkpoint(tmp_path / tool, path := tmp_path / f"from-{tool}").warnings
        assert_like_live_save(path, tmp_path / "live")
        assert id_map_of(path) == id_map_of(tmp_path / "live")
        table = embzarr.open(path).tables["t"]
        np.testing.assert_array_equal(table.weight[table.rows_of(IDS)], original[0])

    if "buckets" in options:
        return

    @on_ranks(4)
    def resumed():
        load(tmp_path / "from-dcp", model := build(**options), model.fused_optimizer)
        return embeddings(model)

    np.testing.assert_array_equal(resumed[0], original[0])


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
