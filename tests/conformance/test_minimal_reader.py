"""The example reader, which has only SPEC.md to go by."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import embzarr
from embzarr.conformance.cases import reader_cases
from embzarr.conformance.cases.content import arrays_in
from tests.test_layers import imports

EXAMPLE = Path(__file__).parents[2] / "reference/examples/minimal_reader.py"
minimal = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
LACKS = {"index_features", "zstd", "blosc", "rowwise_quantized", "slot_rows", "from_base"}
UNREAD = {"state", "ids", "columns"}


def each_case(wanted):
    return pytest.mark.parametrize("case", list(filter(wanted, reader_cases())), ids=lambda case: case.name)


def test_it_needs_only_the_standard_library_and_numpy():
    assert {name.partition(".")[0] for name in imports(EXAMPLE)} - sys.stdlib_module_names == {"numpy"}


@each_case(lambda case: case.outcome == "valid" and not case.features & LACKS)
def test_it_reads(case, checkpoint_of):
    checkpoint = minimal.read_checkpoint(checkpoint_of(case))
    assert (checkpoint["step"], checkpoint["metadata"]) == (case.content["step"], case.content["metadata"])
    for section in ("tables", "dense"):
        assert list(checkpoint[section]) == [entry["key"] for entry in case.content[section]]
        for entry in case.content[section]:
            found = checkpoint[section][entry["key"]]
            names = entry["optimizer"]["slots"] if entry["optimizer"] else {}
            arrays = [found["values"], *(found["state"][name] for name in names)]
            assert [(a.dtype.name, list(a.shape), a.tobytes().hex()) for a in arrays] == [
                (a["dtype"].replace("bfloat16", "uint16"), a["shape"], a["hex"])
                for a in arrays_in(entry | {"ids": None, "columns": {}})
            ]


@each_case(lambda case: case.outcome == "unsupported" or (case.outcome == "valid" and case.features & LACKS))
def test_it_knows_what_it_lacks(case, checkpoint_of):
    if (
        case.name in ("delta-arrays/state", "feature-known/slot-rows-on-a-dense-item")
        or "a-state-entry" in case.name
    ):
        minimal.read_checkpoint(checkpoint_of(case))  # it looks at neither the state nor an item's features
        return
    with pytest.raises(minimal.UnsupportedError):
        minimal.read_checkpoint(checkpoint_of(case))


@each_case(lambda case: case.readers_must_reject and not case.features & {*LACKS, *UNREAD, "hardened"})
def test_it_names_the_damage(case, checkpoint_of):
    rule = case.rule.replace("crc-table", "file-digest")  # it takes the digest from the chunks themselves
    with pytest.raises(minimal.InvalidError, match=f"^{rule}: "):
        minimal.read_checkpoint(checkpoint_of(case))


@each_case(lambda case: case.outcome == "invalid" and not case.readers_must_reject)
def test_no_other_fault_makes_it_return_wrong_values(case, checkpoint_of):
    entries = case.content["tables"] + case.content["dense"]
    stored = {array["hex"] for entry in entries for array in arrays_in(entry)}
    try:
        checkpoint = minimal.read_checkpoint(checkpoint_of(case))
    except (minimal.InvalidError, minimal.UnsupportedError, LookupError, ValueError, TypeError):
        return
    for entry in [*checkpoint["tables"].values(), *checkpoint["dense"].values()]:
        assert {array.tobytes().hex() for array in [entry["values"], *entry["state"].values()]} <= stored


def test_as_a_script_it_reads_what_embzarr_writes(path):
    def run():
        return subprocess.run([sys.executable, EXAMPLE, path], capture_output=True, text=True)

    embzarr.write(path, {"user": np.array([[1, 2], [3, 4]], "int16")})
    assert run().stdout == "user\nint16\n[[1 2]\n [3 4]]\n"
    (path / "tables/user/weight/c.0.0").unlink()
    assert (result := run()).returncode == 1
    assert result.stderr.startswith("InvalidError: file-present: ")
