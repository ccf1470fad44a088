import tracemalloc

import numpy as np
import pyarrow.parquet
import pytest

import embzarr
from embzarr.analysis import export


@pytest.mark.parametrize("suffix", export.WRITERS)
def test_an_export_holds_little_of_the_table_and_counts_its_bytes(path, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("embzarr.checkpoint.batches.BATCH_BYTES", 2**16)
    monkeypatch.setattr(export, "ROW_GROUP_BYTES", 2**18)
    values = np.ones((2**15, 64), np.float32)
    embzarr.write(path, {"t": values})
    out, calls = tmp_path / f"a{suffix}", []
    tracemalloc.start()
    report = export.export(path, "t", str(out), progress=lambda *call: calls.append(call))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.shape == values.shape and peak < values.nbytes / 4
    assert len(calls) > 100 and calls[-1] == (values.nbytes, values.nbytes)
    if suffix == ".parquet":
        file = pyarrow.parquet.ParquetFile(out)
        assert file.num_row_groups > 20 and file.schema_arrow.metadata[b"embzarr.table"] == b"t"
        assert file.read(["id"])["id"].to_pylist() == list(range(len(values)))
