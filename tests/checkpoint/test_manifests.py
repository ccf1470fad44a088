"""Manifests that are intact, but wrong, hostile or from the future."""

import json
import re

import jsonschema
import numpy as np
import pytest
import referencing
from hypothesis import given
from hypothesis import strategies as st

import embzarr
from embzarr import InvalidCheckpointError, UnsupportedError
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.documents import bundled
from embzarr.format.entries import ArraySpec
from embzarr.format.grid import choose_grid
from tests.support.damage import edit_manifest, manifest

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def saved(path):
    with embzarr.Writer(path, step=1, compression="blosc") as writer:
        writer.add_table("a", VALUES, optimizer=embzarr.OptimizerState("adagrad", {"sum": VALUES}))
        writer.add_table("b", VALUES)
        writer.add_dense("c", True)
    return path


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_what_we_write_passes_an_independent_validator(saved, version):
    schemas = {file.stem: json.loads(file.read_text()) for file in (bundled("schema") / version).iterdir()}
    registry = referencing.Registry().with_contents((schema["$id"], schema) for schema in schemas.values())
    nodes = {
        "root": "",
        "run": "run",
        "tables-index": "tables",
        "dense-index": "dense",
        "table": "tables/a",
        "group": "tables/a/optimizer",
        "dense-entry": "dense/c",
        "array": "dense/c/value",
    }
    assert {*nodes, "common"} == {name for name in schemas if not name.startswith("state-")}
    for name, node in nodes.items():
        jsonschema.Draft202012Validator.check_schema(schemas[name])
        validator = jsonschema.Draft202012Validator(schemas[name], registry=registry)
        validator.validate(json.loads((saved / node / "zarr.json").read_text()))
        assert not validator.is_valid({"zarr_format": 3})


@pytest.mark.parametrize(
    "folder", ["..", "../b", "/etc", "a/weight", "a\\b", "", "a\n", "zarr.json", "NUL", "a."]
)
def test_no_manifest_can_point_outside_its_node(saved, folder):
    edit_manifest(saved, "tables/a", lambda d: manifest(d)["optimizer"]["slots"]["sum"].update(folder=folder))
    with pytest.raises(InvalidCheckpointError, match="name-safe"):
        _ = embzarr.open(saved).tables["a"].optimizer
    edit_manifest(saved, "tables", lambda d: manifest(d)["entries"][0].update(folder=folder))
    with pytest.raises(InvalidCheckpointError, match=r"entries\[0\]\.folder.*name-safe"):
        _ = embzarr.open(saved).tables


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("limit-size", lambda: b" " * (2**26 + 1)),
        ("limit-depth", lambda: b"[" * 1_000_000),
        ("limit-depth", lambda: b'["\\\\",' + b"[" * 64 + b"]" * 65),
        ("limit-count", lambda: b"[" + b"0," * 2**22 + b"0]"),
        ("json-syntax", lambda: b'{"a": NaN}'),
        ("json-syntax", lambda: b"\xef\xbb\xbf{}"),
        ("json-syntax", lambda: b'{"a": "\\ud800"}'),
        ("root-committed", lambda: b"1" * 5000),
        ("json-unique-keys", lambda: b'{"a": 1, "b": 1, "a": 1}'),
        ("root-committed", lambda: b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'),
        ("root-committed", lambda: b'"' + b"[" * 100 + b'\\""'),
    ],
)
def test_limits_and_strict_json(saved, rule, text):
    (saved / "zarr.json").write_bytes(text())
    with pytest.raises(InvalidCheckpointError) as caught:
        embzarr.open(saved)
    assert (caught.value.rule, caught.value.file) == (rule, "zarr.json")


@pytest.mark.slow
def test_too_many_entries(saved):
    entry = {"key": "k", "folder": "k", "shape": [], "dtype": "bool", "sha256": "0" * 64}
    edit_manifest(saved, "dense", lambda d: manifest(d).update(entries=[entry] * 200_001))
    assert [problem.rule for problem in embzarr.verify(saved).problems] == ["limit-count"]


def test_a_newer_minor_version_and_unknown_fields_are_read(saved):
    for node in ("tables/b/weight", "tables/a", "tables"):
        edit_manifest(saved, node, lambda d: manifest(d).update(later={"x": 1}))
    for node in ("run", ""):
        edit_manifest(saved, node, lambda d: manifest(d).update(version="1.7", later=1))
    np.testing.assert_array_equal(embzarr.open(saved).tables["a"].weight, VALUES)
    assert embzarr.verify(saved).ok


def test_an_unknown_feature_blocks_only_its_own_node(saved):
    edit_manifest(saved, "tables/a", lambda d: manifest(d).update(required_features=["delta"], encoding=5))
    with pytest.raises(UnsupportedError, match="delta"):
        _ = embzarr.open(saved).tables["a"].weight
    np.testing.assert_array_equal(embzarr.open(saved).tables["b"].weight, VALUES)
    assert embzarr.verify(saved).unsupported


def test_a_newer_major_version_is_unsupported(saved):
    edit_manifest(saved, "", lambda d: d["attributes"].update(embzarr={"version": "2.0"}))
    with pytest.raises(UnsupportedError, match=r"format 2\.0"):
        embzarr.open(saved)


@given(
    st.lists(st.integers(0, 300), max_size=3),
    st.sampled_from(["bool", "int8", "bfloat16", "float64"]),
    st.randoms(use_true_random=True),
)
def test_the_shortcut_for_usual_array_manifests_agrees_with_the_full_check(shape, dtype, random):
    spec = ArraySpec(tuple(shape), dtype)
    grid = choose_grid(spec.stored_shape, 1)
    data = ArrayManifest(spec, grid, [FileRecord(1234, "a" * 64)] * grid.file_count).to_bytes()
    assert data == json.dumps(json.loads(data), separators=(",", ":")).encode()
    assert (ArrayManifest._parse_usual(data, spec) is not None) == (grid.file_count == 1)
    numbers = list(re.finditer(rb"\d+", data))
    for found in [None, *random.sample(numbers, 8)]:
        other = random.choice([b"0", b"1", b"7", b"01", b"600", b"1,1", b"9" * 15, b"9" * 16, b"8.0"])
        changed = data[: found.start()] + other + data[found.end() :] if found else data
        if quick := ArrayManifest._parse_usual(changed, spec):
            assert quick == ArrayManifest._parse_any(changed, spec)
