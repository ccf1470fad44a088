import duckdb
import numpy as np
import pyarrow.dataset
import pyarrow.parquet
import pytest

import embzarr
from tests.support.histories import write_run

USER = "user.weight"


@pytest.fixture(params=[True, False], ids=["strings", "integers"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr("embzarr.analysis.parquet_folder.FILE_BYTES", 2**15)
    monkeypatch.setattr("embzarr.analysis.parquet_folder.ROW_GROUP_BYTES", 2**12)
    write_run(tmp_path / "run", 1, strings=request.param)
    return tmp_path / "run"


def test_a_folder_has_ids_slots_and_columns_and_a_filter_skips_most(cli, run, tmp_path):
    out = tmp_path / "out"
    assert cli("export", run / "step-1", USER, out, "--id-kind", "raw").status == 0
    table = embzarr.open(run / "step-1").tables[USER]
    found = duckdb.execute(
        "select id, weight, count, sum from read_parquet(?)", [f"{out}/*.parquet"]
    ).fetchall()
    rows = table.rows_of([each[0] for each in found])
    assert sorted(rows) == np.flatnonzero(~table.ids[:].mask).tolist() and (out / "_SUCCESS").exists()
    for place, array in enumerate([table, table.columns["count"], table.optimizer.state["sum"]], 1):
        assert np.array_equal([each[place] for each in found], array[rows])
    files, wanted = (
        list(pyarrow.dataset.dataset(out).get_fragments()),
        pyarrow.dataset.field("id") == table.ids[700],
    )
    assert len(files) > 3 and sum(each.num_row_groups for each in files) > 20
    assert sum(len(each.split_by_row_group(wanted)) for each in files) <= 2


def test_chosen_and_changed_rows_and_none(run, tmp_path, bucket):
    ids = embzarr.open(run / "step-1").tables[USER].ids[[9, 2]].tolist()
    embzarr.export(run / "step-1", USER, tmp_path / "some", ids, id_kind="raw", slot="sum")
    assert pyarrow.parquet.read_table(tmp_path / "some")["id"].to_pylist() == sorted(ids)
    for older, out in (("step-0", tmp_path / "changed"), ("step-1", tmp_path / "none")):
        report = embzarr.export(run / "step-1", USER, out, since=run / older)
        assert len(pyarrow.parquet.read_table(out)) == report.shape[0] and bool(report.shape[0]) == (
            older == "step-0"
        )
    embzarr.export(run / "step-1", USER, f"{bucket.url}/some", ids, id_kind="raw", slot="sum")
    assert bucket.get("some/part-000000.parquet") == (tmp_path / "some/part-000000.parquet").read_bytes()
    with pytest.raises(embzarr.StorageError, match="already exists"):
        embzarr.export(run / "step-1", USER, f"{bucket.url}/some", ids, id_kind="raw")
