import json

import numpy as np
import pyarrow.parquet
import pytest

import embzarr


@pytest.mark.parametrize("spell", [int, "u{}".format], ids=["integers", "strings"])
def test_rows_are_paired_by_id_and_evicted_ids_are_told(tmp_path, cli, spell):
    old = {1: 1.0, 2: 0.0, 3: np.nan, 4: 4.0, 5: 5.0, 8: 8.0}
    new = {1: 1.0, 2: -0.0, 4: 4.0, 3: np.nan, 6: 5.0, 5: 5.5, 7: 7.0}
    for name, rows in {"old": old, "new": new}.items():
        embzarr.write(
            tmp_path / name, {"t": np.array([*rows.values()])[:, None]}, ids={"t": [*map(spell, rows)]}
        )
    out = tmp_path / "changes.parquet"
    result = cli("export", tmp_path / "new", "t", out, "--since", tmp_path / "old", "--json")
    assert json.loads(result.out)["evicted"] == [spell(8)]
    expected = {"id": [*map(spell, [2, 6, 5, 7])], "weight": [[-0.0], [5.0], [5.5], [7.0]]}
    assert pyarrow.parquet.read_table(out).to_pydict() == expected
    embzarr.export(tmp_path / "new", "t", out, since=tmp_path / "old", id_kind="row")
    assert pyarrow.parquet.read_table(out)["row"].to_pylist() == [1, 2, 3, 5, 6]


def test_no_change_gives_a_file_with_no_rows_and_ids_are_refused(tmp_path, cli):
    embzarr.write(path := tmp_path / "c", {"t": np.ones((3, 2))})
    embzarr.export(path, "t", out := tmp_path / "o.parquet", since=path)
    assert pyarrow.parquet.read_table(out).num_rows == 0
    assert "give no ids" in cli("export", path, "t", out, 1, "--since", path).err
