"""Each deliberately faulty adapter fails, and on the right rule."""

import sys
from pathlib import Path

import pytest

from embzarr.conformance.runner import Settings, run_kit

ADAPTER = [sys.executable, str(Path(__file__).with_name("faulty_adapter.py"))]
# One case of each integrity rule, and one that is sound. A fault must fail its own rule and none of these.
CONTROLS = [
    "read-values/basic",
    "root-committed/no-root",
    "manifest-present/no-weight",
    "manifest-digest/changed-hyperparameter",
    "file-present/lost",
    "file-size/sound-but-longer",
    "index-crc/bit-in-the-crc",
    "chunk-present/absent",
    "chunk-crc/bit-in-the-payload",
    "file-digest/files-swapped",
    "crc-table/chunks-swapped",
]


def run(role, fault, *patterns, **settings):
    return run_kit(role, [*ADAPTER, fault], Settings(patterns=patterns, jobs=1, **settings))


@pytest.mark.parametrize(
    ("fault", "case", "reason"),
    [
        ("skips-chunk-crcs", "chunk-crc/bit-in-the-payload", "read: expected invalid, got ok"),
        ("skips-chunk-crcs-in-row-reads", "chunk-crc/bit-in-the-payload", "rows: expected invalid, got ok"),
        ("skips-index-crcs", "index-crc/bit-in-the-crc", "expected invalid"),
        ("skips-file-digests", "file-digest/files-swapped", "expected invalid"),
        ("skips-manifest-digests", "manifest-digest/changed-hyperparameter", "expected invalid"),
        ("skips-file-sizes", "file-size/sound-but-longer", "expected invalid"),
        ("reads-a-lost-file-as-zeros", "file-present/lost", "expected invalid"),
        ("reads-an-absent-chunk-as-zeros", "chunk-present/absent", "expected invalid"),
        ("reads-a-short-chunk-as-zeros", "chunk-size/short", "never stored"),
        ("ignores-the-byte-order", "zarr-profile/big-endian", "never stored"),
        ("ignores-required-features", "feature-known/on-a-table", "expected 'unsupported', got 'ok'"),
        ("assumes-its-own-separator", "zarr-profile/slash-separator", "expected ok, got invalid"),
        ("refuses-newer-minor-versions", "read-unknown-fields/newer-minor-version", "got unsupported"),
        (
            "reads-through-doubles",
            "read-values/float32-extremes",
            "nan (hex 010080ff), got nan (hex 0100c0ff)",
        ),
        ("sorts-row-ids", "read-values/basic", "rows [8, 0, 4, 0]"),
        ("finds-fillers", "ids-spare/gaps-in-integers", "expected -1, got 4"),
        ("finds-fillers", "ids-spare/gaps-in-strings", "expected -1, got 4"),
        ("takes-1.1-for-1.2", "feature-known/spare-rows-on-a-table-in-1.1", "got 'ok'"),
        ("takes-1.1-for-1.2", "read-unknown-fields/length-and-count-as-numbers-in-1.1", "got invalid"),
        ("hides-followers", "ids-follows/dense-entries", "dense['bias'].follows"),
    ],
)
def test_a_faulty_reader(fault, case, reason):
    [failure] = run("reader", fault, case, *CONTROLS).failures
    assert (failure.case, failure.rule) == (case, case.split("/")[0])
    assert reason in failure.message


@pytest.mark.parametrize(
    ("fault", "case", "rule", "reason"),
    [
        ("transposes-row-wise-state", "optimizer-shape/square-state", None, "slots['sum'], element [0, 1]"),
        ("drops-all-zero-chunks", "chunk-present/band-of-zeros", None, "is absent"),
        ("drops-all-zero-chunks", "file-present/only-zeros", "chunk-present", "is absent"),
        ("uses-names-as-folders", "name-safe/unsafe-names", None, "'con'"),
        ("uses-names-as-folders", "name-unique/clashing-names", None, "used twice"),
        ("drops-hyperparameters", "optimizer-slots/hyperparameters", None, "hyperparameters['lr']"),
        ("drops-the-optimizers-step", "optimizer-slots/adam", None, "optimizer.step"),
        ("drops-optimizers", "optimizer-slots/adam", None, "optimizer: expected an object"),
        ("drops-the-step", "manifest-schema/step-zero", None, "checkpoint.step: expected 0, got None"),
        ("drops-metadata", "json-tagged/every-form", None, "checkpoint.metadata"),
        ("drops-dense-entries", "read-values/dense-ranks", None, "the keys of dense"),
        ("drops-aliases", "key-unique/aliases", None, "aliases"),
        ("drops-followers", "ids-follows/a-state-entry", None, "state.entries['state:ema'].follows"),
        ("drops-ranks", "sharding-cover/table-wise", None, "sharding.ranks[0]: expected 5, got 0"),
        ("dequantizes", "quantized-table/4-bits", None, "encoding"),
        (
            "writes-through-doubles",
            "read-values/int64-extremes",
            None,
            "element [0, 2]: expected 9223372036854775807",
        ),
        ("overwrites", "commit-immutable/same-content", None, "has been changed"),
        ("overwrites-and-says-refused", "commit-immutable/other-tables", None, "has been changed"),
    ],
)
def test_a_faulty_writer(fault, case, rule, reason):
    [failure] = run("writer", fault, case, "read-values/no-entries").failures
    assert (failure.case, failure.rule) == (case, rule or case.split("/")[0])
    assert reason in failure.message


def test_a_writer_that_only_says_ok_fails_every_case():
    report = run("writer", "writes-nothing", "read-values", "commit-immutable", "save-id")
    assert report.failures == report.results
    assert set(report.by_rule()) == {"root-committed", "commit-immutable"}


def test_a_reader_that_rejects_everything_fails_what_is_not_invalid():
    report = run("reader", "rejects-everything", "version-major/next", *CONTROLS)
    assert [failure.case for failure in report.failures] == ["read-values/basic", "version-major/next"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crashes-to-reject", "exited with status 1; its standard error ends:\nout of luck"),
        ("babbles-to-reject", "not a JSON object with a status"),
        ("errs-to-reject", "got error"),
    ],
)
def test_only_a_reply_is_a_rejection(fault, reason):
    # The second case is one that a reader may reject or read, and the third needs a live adapter again.
    cases = ["json-syntax/cut-short", "root-committed/no-root"]
    report = run("reader", fault, *cases, "read-unknown-fields/follows-in-1.1")
    assert [failure.case for failure in report.failures] == cases
    assert all(reason in failure.message for failure in report.failures)
    assert report.results[-1].verdict == "passed"


def test_a_reader_may_not_report_a_leader_that_is_not_there():
    [failure] = run("reader", "invents-followers", "read-unknown-fields/follows-in-1.1").failures
    assert "follows: expected None" in failure.message


def test_an_earlier_reader_reports_the_features_of_1_2():
    report = run(
        "reader", "knows-no-ids-and-nothing-of-1.2", only=["spare_rows", "follows", "extended_state"]
    )
    assert report.ok
    passed = {result.case for result in report.results if result.verdict == "passed"}
    extended = "feature-declared/extended-state-on-a-dense-entry"
    assert {"ids-spare/gaps-in-strings", "ids-follows/dense-entries", extended} <= passed


def test_a_reader_may_lack_a_table_feature_if_it_says_so():
    only = ["rowwise_quantized", "slot_rows"]
    honest = run("reader", "lacks-table-features", only=only)
    assert honest.ok
    passed = {result.case for result in honest.results if result.verdict == "passed"}
    assert {"quantized-table/4-bits", "id-map-rows/sorted"} <= passed
    failures = run("reader", "reads-features-that-it-lacks", only=only).failures
    assert {(failure.case, failure.rule) for failure in failures} == {(c, "feature-known") for c in passed}
