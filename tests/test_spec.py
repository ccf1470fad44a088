"""SPEC.md against the code."""

import re
from pathlib import Path

import numpy as np
import zarr

import embzarr
from embzarr.format import rules
from embzarr.format.rules import Rule

SPEC = (Path(__file__).parent.parent / "SPEC.md").read_text()


def test_every_must_has_an_id_that_the_code_shares():
    musts = [
        paragraph for paragraph in SPEC.split("\n\n") if "MUST" in paragraph and "RFC 2119" not in paragraph
    ]
    ids = [re.match(r"\*\*\[([a-z0-9-]+)\]\*\*", paragraph)[1] for paragraph in musts]
    assert sorted(ids) == sorted(Rule)


def test_the_limits_are_the_codes():
    limits = " ".join(SPEC[SPEC.index("## 10. Limits") :].split())
    for text in (
        f"2^{rules.MAX_MANIFEST_BYTES.bit_length() - 1} bytes (64 MiB)",
        f"{rules.MAX_JSON_DEPTH} deep",
        f"2^{rules.MAX_JSON_ITEMS.bit_length() - 1} of the characters",
        f"{rules.MAX_FILES_PER_ARRAY:,} files",
        f"decode to more than 2^{rules.MAX_CHUNK_BYTES.bit_length() - 1} bytes",
        f"2^{rules.MAX_CHUNKS_PER_FILE.bit_length() - 1} chunks",
    ):
        assert text in limits


def test_the_worked_example_is_a_valid_checkpoint(path):
    files = re.findall(r"^`([^`]+)`:\n\n```(json|hex)\n(.*?)```", SPEC, re.DOTALL | re.MULTILINE)
    for name, language, text in files:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(
            bytes.fromhex(re.sub("#.*", "", text)) if language == "hex" else text.encode()
        )
    assert embzarr.verify(path).ok
    checkpoint = embzarr.open(path)
    assert (checkpoint.step, checkpoint.metadata) == (100, {"best_loss": float("inf")})
    assert checkpoint.tables["user"].weight[:].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert zarr.open_array(path / "tables/user/weight", mode="r")[:].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_any_bool_byte_but_zero_is_true(path):
    embzarr.write(path, {"t": np.array([[0, 1, 2, 255]], np.uint8).view(bool)})
    assert embzarr.verify(path).ok
    assert embzarr.open(path).tables["t"].weight[0].astype(int).tolist() == [0, 1, 1, 1]
