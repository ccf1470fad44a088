"""SPEC.md against the code."""

import json
import re
import struct
import zlib
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

import embzarr
from embzarr.conformance.cases.case import valid
from embzarr.conformance.cases.content import checkpoint, from_bits, ids, key_of, table
from embzarr.conformance.cases.encoder import Base, Delta, Splice
from embzarr.format import rules
from embzarr.format.rules import Rule

SPEC = (Path(__file__).parent.parent / "SPEC.md").read_text()


def test_every_must_and_should_has_an_id_that_the_code_shares():
    musts = [text for text in SPEC.split("\n\n") if re.search("MUST|SHOULD", text) and "RFC 2119" not in text]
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
    opened = embzarr.open(path)
    assert (opened.step, opened.metadata) == (100, {"best_loss": float("inf")})
    assert opened.tables["user"].weight[:].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert zarr.open_array(path / "tables/user/weight", mode="r")[:].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_the_worked_delta_is_what_it_says(tmp_path):
    text = SPEC[SPEC.index("### Ids and a delta") : SPEC.index("## 12. Conformance")]
    manifests = [json.loads(each) for each in re.findall(r"```json\n(.*?)```", text, re.DOTALL)]
    arrays = re.findall(r"^\| `(.*?)` \| ?`?(.*?)`? \| ?`?(.*?)`? \|$", text, re.MULTILINE)

    def content(last_id, rows):
        values = from_bits("float32", np.array(rows, "<f4").view("<u4"))
        return checkpoint(
            table("user", (4, 2), values=values, ids=ids(["ann", "bo", "cy", last_id], stride=2))
        )

    old, new = (
        content(None, [[1, 2], [3, 4], [5, 6], [0, 0]]),
        content("dee", [[1, 2], [3.5, 4.5], [5, 6], [7, 8]]),
    )
    shown = {name: json.loads(values) for name, _, values in arrays if values}
    spliced = [
        Splice(each["array"], each["of"], shown[f"patch/runs-{n}"], shown[f"patch/literals-{n}"])
        for n, each in enumerate(manifests[1]["delta"]["spliced"])
    ]
    deltas = {key_of("user"): Delta((), ["weight"], shown["patch/rows"], spliced=spliced)}
    valid("", "", new, version="1.2", deltas=deltas, base=Base(old, {}, "../step-100")).write(
        tmp_path / "step-200"
    )

    assert embzarr.verify(tmp_path / "step-200").ok
    user = embzarr.open(tmp_path / "step-200").tables["user"]
    assert user[user.rows_of(["bo", "cy"])].tolist() == [[3.5, 4.5], [5, 6]]
    for column, name in enumerate(["step-100", "step-200"]):
        stored = zarr.open_group(tmp_path / name / "tables/user", mode="r")
        assert manifests[column].items() <= stored.attrs["embzarr"].items()
        held = {
            path: each[...].tolist() for path, each in stored.members(None) if isinstance(each, zarr.Array)
        }
        assert held == {path: json.loads(each[column]) for path, *each in arrays if each[column]}


def test_any_bool_byte_but_zero_is_true(path):
    embzarr.write(path, {"t": np.array([[0, 1, 2, 255]], np.uint8).view(bool)})
    assert embzarr.verify(path).ok
    assert embzarr.open(path).tables["t"].weight[0].astype(int).tolist() == [0, 1, 1, 1]


def test_every_rule_about_programs_binds_a_class():
    classes = SPEC[SPEC.index("| Class |") : SPEC.index("| Option |")]
    named = {word for word in re.findall("`([a-z-]+)`", classes) if "-" in word}
    about_programs = re.findall(
        r"^\*\*\[((?:read|load|commit|delete|verify|write|rewrite)-.*?)\]", SPEC, re.M
    )
    assert set(about_programs) <= named <= set(Rule)


def unshuffled(block, flags, size):
    count = len(block) // size
    elements = np.frombuffer(block, "u1", count * size)
    if flags & 1:
        elements = elements.reshape(size, count).T
    elif flags & 4 and count % 8 == 0:
        bits = np.unpackbits(elements, bitorder="little").reshape(8 * size, count).T
        elements = np.packbits(bits, axis=1, bitorder="little")
    return elements.tobytes() + block[count * size :]


def from_blosc(buffer):
    """Section 6's description, with no Blosc library."""
    version, _, flags, size, length, block_length, whole = struct.unpack_from("<4B3I", buffer)
    assert (version, whole) == (2, len(buffer))
    if flags & 2:
        return buffer[16:]
    decompress = {
        1: lambda data, part: numcodecs.LZ4().decode(struct.pack("<I", part) + data),
        3: lambda data, part: zlib.decompress(data),
        4: lambda data, part: numcodecs.Zstd().decode(data),
    }[flags >> 5]
    data = b""
    for at in struct.unpack_from(f"<{-(-length // block_length)}I", buffer, 16):
        own, block = min(block_length, length - len(data)), b""
        is_split = not flags & 16 and own == block_length and size <= 16 and own // size >= 128
        part = own // size if is_split else own
        while len(block) < own:
            stream = buffer[at + 4 : at + 4 + struct.unpack_from("<I", buffer, at)[0]]
            block += stream if len(stream) == part else decompress(stream, part)
            at += 4 + len(stream)
        data += unshuffled(block, flags, size)
    return data


@pytest.mark.parametrize("name", ["lz4", "lz4hc", "zlib", "zstd"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_a_blosc_buffer_decodes_as_described(name, shuffle):
    for dtype, count in [("u1", 9), ("u1", 1000), ("u2", 100), ("u4", 1001), ("u4", 4096), ("u8", 200_008)]:
        values = np.random.default_rng(0).integers(256 if dtype == "u4" else 4, size=count).astype(dtype)
        assert from_blosc(numcodecs.Blosc(name, 1, shuffle).encode(values)) == values.tobytes()
