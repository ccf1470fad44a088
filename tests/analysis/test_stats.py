import json
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import embzarr
from embzarr.analysis.stats import squared_gradients, stats, why_untouched_is_unknown
from embzarr.format import grid
from embzarr.format.optimizer import KINDS, OptimizerRecord, Slot
from tests.support.tables import write_quantized

MOMENTS = dict.fromkeys(["exp_avg", "exp_avg_sq"], Slot((1, 1), "float32"))


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_BYTES", 64)
    monkeypatch.setattr("embzarr.analysis.stats.SLAB_BYTES", 300)


def report_of(path):
    return json.loads(json.dumps(stats(path).to_json(), allow_nan=False))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60)
@given(
    hnp.arrays(st.sampled_from(["f2", "f4", "f8", "i1"]), st.tuples(st.integers(1, 40), st.integers(1, 5)))
)
def test_the_streamed_figures_match_plain_arithmetic(tmp_path_factory, small_slabs, values):
    path = tmp_path_factory.mktemp("stats") / "c"
    embzarr.write(path, {"t": values})
    (table,) = report_of(path)["tables"]
    finite = np.isfinite(values).all(axis=1)
    assert (table["values"]["nan"], table["values"]["inf"]) == (
        np.isnan(values).sum(),
        np.isinf(values).sum(),
    )
    assert table["values"]["non_finite_rows"]["first"] == np.flatnonzero(~finite).tolist()
    norms = sorted(min(math.hypot(*row), np.finfo(float).max) for row in values[finite].tolist())
    found = table["norms"]
    if not norms:
        assert found is None
        return
    close = {"rel": 1e-9, "abs": 1e-320}
    assert (found["rows"], found["zero_rows"]) == (len(norms), norms.count(0))
    assert sum(found["histogram"]["counts"]) == len(norms) - norms.count(0)
    assert (found["min"], found["max"]) == pytest.approx((norms[0], norms[-1]), **close)
    assert found["mean"] / 2 == pytest.approx(sum(norm / 2 / len(norms) for norm in norms), **close)
    assert [top["norm"] for top in found["largest"]] == pytest.approx(norms[::-1][:5], **close)
    for percent, value in found["percentiles"].items():
        exact = norms[math.ceil(len(norms) * int(percent) / 100) - 1]
        assert value == pytest.approx(exact, rel=0.0014, abs=1e-320)


def test_rows_are_found_across_slabs(path, small_slabs):
    values = np.random.default_rng(0).normal(size=(480, 4)).astype(ml_dtypes.bfloat16)
    values[300:450, 1], values[222] = np.nan, 1000
    second = np.ones((480, 4), np.float32)
    second[[3, 479]], second[4, :3], second[9] = 0, 0, np.nan
    with embzarr.Writer(path) as writer:
        state = {"exp_avg": second * 0, "exp_avg_sq": second}
        writer.add_table("t", values, optimizer=embzarr.OptimizerState("adam", state))
    (table,) = report_of(path)["tables"]
    bad = table["values"]["non_finite_rows"]
    assert (bad["count"], bad["first"]) == (150, list(range(300, 400)))
    assert (bad["band_rows"], bad["bands"]) == (10, [0] * 30 + [10] * 15 + [0] * 3)
    assert table["norms"]["largest"][0] == {"row": 222, "norm": 2000}
    assert table["untouched_rows"]["first"] == [3, 479]
    assert table["slots"]["exp_avg_sq"]["nan"] == 4
    histogram = table["norms"]["histogram"]
    norms = np.linalg.norm(np.delete(values, range(300, 450), 0).astype(float), axis=1)
    assert histogram["counts"] == np.histogram(norms, histogram["edges"])[0].tolist()


def test_quantized_tables(path):
    norms = np.linalg.norm(write_quantized(path, 2).astype(float), axis=1)
    assert report_of(path)["tables"][0]["norms"]["mean"] == pytest.approx(norms.mean())


@pytest.mark.parametrize(
    ("kind", "fields", "slot", "reason"),
    [
        ("rowwise_adagrad", {}, "sum", None),
        ("partial_rowwise_lamb", {}, "exp_avg_sq", None),
        ("sgd", {}, None, "no known sum"),
        ("adagrad", {"slots": {}}, None, "no optimizer state"),
        ("novel", {"slots": {"sum": Slot((1, 1), "float32")}}, None, "no known sum"),
        ("adagrad", {"slots": {"sum": Slot((1, 1), "float16")}}, None, "float16"),
        ("adagrad", {"hyperparameters": {"initial_accumulator_value": 0.1}}, None, "start at zero"),
        ("adagrad", {"hyperparameters": {"weight_decay": 0.1}, "fused": False}, None, "weight decay"),
        ("adagrad", {"hyperparameters": {"weight_decay": 0.1}, "fused": True}, "sum", None),
        (
            "adam",
            {"hyperparameters": {"weight_decay": 1, "weight_decay_mode": "decoupled"}},
            "exp_avg_sq",
            None,
        ),
        ("adam", {"hyperparameters": {"beta2": 0.999}, "step": 1000}, "exp_avg_sq", None),
        ("adam", {"hyperparameters": {"beta2": 0.999}, "step": 10**6}, None, "decayed"),
        (
            "SparseAdam",
            {"slots": MOMENTS, "hyperparameters": {"beta2": 0.9}, "step": 10**6},
            "exp_avg_sq",
            None,
        ),
        ("SparseAdam", {"slots": {"exp_avg_sq": Slot((7,), "float32")}}, None, "no known sum"),
        ("SparseAdam", {"slots": {"other": Slot((1, 1), "float32")}}, None, "no known sum"),
    ],
)
def test_untouched_rows_are_unknown_where_the_state_cannot_tell(kind, fields, slot, reason):
    slots = dict.fromkeys(KINDS[kind].slots if kind in KINDS else (), Slot((1, 1), "float32"))
    record = OptimizerRecord(kind, **{"slots": slots} | fields)
    if reason:
        assert reason in why_untouched_is_unknown(record, rows=1)
    else:
        assert (squared_gradients(record), why_untouched_is_unknown(record, rows=1)) == (slot, None)


def test_a_scan_holds_little_of_the_table_and_counts_its_bytes(path, monkeypatch):
    monkeypatch.setattr("embzarr.analysis.stats.SLAB_BYTES", 2**16)
    values, calls = np.ones((2**15, 64), np.float32), []
    with embzarr.Writer(path) as writer:
        writer.add_table("t", values, optimizer=embzarr.OptimizerState("adagrad", {"sum": values}))
    stats(path, progress=lambda *call: calls.append(call))
    tracemalloc.start()
    stats(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4 and calls[-1] == (2 * values.nbytes,) * 2


@pytest.mark.parametrize(
    ("state", "untouched"),
    [([[0.1, 0.1], [0.1, 3]], None), ([[0, 0], [2, 2]], 1), ([[2, 2], [1, 3]], 0), ([[0, 1], [2, 2]], 0)],
)
def test_an_accumulator_that_may_not_have_started_at_zero(path, state, untouched):
    with embzarr.Writer(path) as writer:
        optimizer = embzarr.OptimizerState("adagrad", {"sum": np.float32(state)})
        writer.add_table("t", np.ones((2, 2)), optimizer=optimizer)
    (table,) = embzarr.stats(path).tables
    assert (table.untouched_rows and table.untouched_rows.count) == untouched
    assert (untouched is None) == ("started at zero" in (table.untouched_unknown or ""))
