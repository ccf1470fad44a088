"""The cases against SPEC.md, against `verify` and against stock Zarr."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import embzarr
from embzarr.checkpoint.tree import Tree
from embzarr.conformance import cases
from embzarr.conformance.cases.case import READER_RULES
from embzarr.conformance.cases.chunk_files import crc
from embzarr.conformance.cases.content import bits_of
from embzarr.conformance.cases.encoder import BASE, encode
from embzarr.storage import open_store
from tests.support.damage import manifest
from tests.test_layers import imports

ROOT = Path(__file__).parents[2]
RULES = set(re.findall(r"^\*\*\[([a-z0-9-]+)\]\*\*", (ROOT / "SPEC.md").read_text(), re.MULTILINE))
READER, WRITER = cases.reader_cases(), cases.writer_cases()


def each_case(*outcomes):
    chosen = [case for case in READER if case.outcome in outcomes]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def test_every_rule_has_a_case_or_a_reason_and_every_case_a_rule():
    covered = {case.rule for case in READER + WRITER}
    assert covered == RULES - set(cases.RULES_WITHOUT_CASES)
    assert set(cases.RULES_WITHOUT_CASES) <= RULES


def test_every_rule_that_a_checkpoint_can_break_has_a_case_that_breaks_it():
    about_programs = {
        "read-values",
        "read-unknown-fields",
        "commit-immutable",
        "save-id",
        "base-kept",
        *cases.RULES_WITHOUT_CASES,
    }
    assert {case.rule for case in READER if case.outcome != "valid"} == RULES - about_programs


def test_names_are_unique_and_every_feature_is_used():
    for role in (READER, WRITER):
        assert len({case.name for case in role}) == len(role)
    assert set().union(*(case.features for case in READER + WRITER)) == set(cases.FEATURES)


def test_the_documents_list_the_same_rules_and_features():
    protocol, readme = ((ROOT / "conformance" / name).read_text() for name in ("PROTOCOL.md", "README.md"))
    row = next(line for line in protocol.splitlines() if "section 7's checks" in line)
    assert set(re.findall(r"`([a-z0-9-]+)`", row.split("|")[1])) == READER_RULES
    owed = re.search(r"MUST check (`version-major.*?)\.", (ROOT / "SPEC.md").read_text(), re.DOTALL)[1]
    assert set(re.findall("`(.*?)`", owed)) == READER_RULES | {"version-major", "feature-known"}
    assert all(f"`{feature}`" in protocol for feature in cases.FEATURES)
    for rule, reason in cases.RULES_WITHOUT_CASES.items():
        assert f"| `{rule}` | {reason.capitalize()} |" in readme


def test_the_encoder_shares_no_code_with_its_judge():
    files = list(Path(cases.__file__).parent.rglob("*.py"))
    used = {tuple(name.split(".")[:3]) for file in files for name in imports(file)}
    assert {name for name in used if name[0] == "embzarr"} == {("embzarr", "conformance", "cases")}
    assert {name[0] for name in used} - sys.stdlib_module_names == {"embzarr", "numcodecs", "numpy"}


def test_the_encoders_crc_gives_the_check_value():
    assert int.from_bytes(crc(b"123456789"), "little") == 0xE3069283


def test_another_process_exports_the_same_bytes(exported, checkpoint_of):
    for case in READER:
        files = encode(case.content, case.layout)
        assert {name: (checkpoint_of(case) / name).read_bytes() for name in files} == files, case.name
    small = [case for case in WRITER if not case.large_shape]
    assert len(list(exported.glob("*/*/*/case.json"))) == len(READER) + len(small)


def test_case_files_are_json_that_a_double_can_hold(exported):
    def integer(text):
        assert abs(int(text)) < 2**53

    readme = (ROOT / "conformance/README.md").read_text()
    for file in exported.glob("*/*/*/case.json"):
        record = json.loads(file.read_bytes(), parse_int=integer, parse_constant=pytest.fail)
        assert file.parent.as_posix().endswith(record["name"])
        assert all(f"`{member}`" in readme for member in record)


@each_case("valid")
def test_verify_accepts(case, checkpoint_of):
    assert embzarr.verify(checkpoint_of(case)).problems == []


def entries_of(path):
    """What format 1.2 adds to each entry."""
    tree = Tree(open_store(path))
    entries = [stored.entry for stored in tree.entries(tree.listings() + tree.state()[1])]
    return {entry.key: (entry.ids, entry.follows, entry.has_extended_state) for entry in entries}


@each_case("valid")
def test_info_and_archive_take(case, checkpoint_of, cli, path):
    source = checkpoint_of(case)
    assert cli("info", source).status == 0
    assert json.loads(cli("info", "--json", source).out)["step"] == case.content["step"]
    result = cli("archive", source, path)
    if case.layout.version in ("1.0", "1.1", "1.2"):
        assert result.status == 0, result.err
        assert repr(embzarr.open(path).metadata) == repr(embzarr.open(source).metadata)
        if case.layout.version == "1.2":
            assert entries_of(path) == entries_of(source)
    else:
        assert "rewrite-minor" in result.err


@each_case("invalid", "unsupported")
def test_verify_reports_the_one_fault(case, checkpoint_of):
    report = embzarr.verify(checkpoint_of(case))
    assert {problem.rule for problem in report.problems} == {case.rule}
    places = [(problem.file or "zarr.json", problem.json_path) for problem in report.problems]
    assert (case.file.removeprefix(f"{BASE}/"), case.json_path) in places
    assert report.unsupported == (case.outcome == "unsupported")


def manifest_of(folder):
    return manifest(json.loads((folder / "zarr.json").read_bytes()))


def stored_arrays(root, content):
    """Each array's path and expected value."""
    for section in ("tables", "dense"):
        listings = manifest_of(root / section)["entries"]
        for entry, listing in zip(content[section], listings, strict=True):
            folder = root / section / listing["folder"]
            if entry.get("quantized"):
                yield from ((folder / name, entry["quantized"][name]) for name in ("codes", "scale", "bias"))
            else:
                yield folder / ("weight" if section == "tables" else "value"), entry["values"]
            if entry["optimizer"]:
                slots = manifest_of(folder)["optimizer"]["slots"]
                for name, slot in entry["optimizer"]["slots"].items():
                    yield folder / "optimizer" / slots[name]["folder"], slot
            for name, array in entry["id_map"]["arrays"].items() if entry.get("id_map") else ():
                yield folder / "id_map" / name, array
            for name, array in entry["ids"]["arrays"].items() if entry.get("ids") else ():
                yield folder / "ids" / name, array


@each_case("valid")
@pytest.mark.filterwarnings("error")
def test_stock_zarr_reads_the_expected_values(case, checkpoint_of):
    root = checkpoint_of(case)
    if case.variant != "must-understand-false-in-groups":  # zarr-python 3.1 allows these only in arrays
        assert zarr.open_group(root, mode="r").attrs["embzarr"]["version"] == case.layout.version
    for path, expected in stored_arrays(root, case.content):
        if case.layout.deltas and not path.exists():  # whatever has the array's name is whole
            continue
        values, bits = zarr.open_array(path, mode="r")[...], np.atleast_1d(bits_of(expected))
        assert values.dtype.name == expected["dtype"].replace("bfloat16", "uint16")
        assert (values.shape, values.tobytes()) == (bits.shape, bits.tobytes())
