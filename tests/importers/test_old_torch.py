"""Files that torch 2.0 and 2.1 wrote on two ranks, with `old_torch/make.py`."""

from pathlib import Path

import numpy as np
import pytest

import embzarr
from embzarr import import_checkpoint


@pytest.mark.parametrize("source", ["2.0/dcp", "2.0/ranks", "2.1/dcp", "2.1/ranks"])
def test_weights_state_and_lr(source, path):
    report = import_checkpoint(Path(__file__).parent / "old_torch" / source, path)
    checkpoint = embzarr.open(path)
    table = checkpoint.tables["user"]
    np.testing.assert_array_equal(table.weight, np.arange(20).reshape(5, 4))
    np.testing.assert_array_equal(table.optimizer.state["sum"][:, 0], np.arange(5))
    assert (table.optimizer.kind, table.optimizer.hyperparameters["lr"]) == ("rowwise_adagrad", 0.25)
    assert (table.sharding.type, table.sharding.world_size) == ("row_wise", 2)
    assert checkpoint.dense["head.bias"][:].tolist() == [1, 1]
    assert (checkpoint.metadata, report.warnings) == ({"run": {"epoch": 3}}, [])
