"""The reference adapter with one deliberate fault: python faulty_adapter.py FAULT"""

import contextlib
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from embzarr.array import chunk_file, codecs, reader
from embzarr.array.chunk_file import ChunkBuffer
from embzarr.array.reader import ArrayReader
from embzarr.checkpoint import tree
from embzarr.conformance.cases import FEATURES
from embzarr.conformance.cases.chunk_files import ABSENT
from embzarr.conformance.cases.content import bits_of, from_bits, rows_by_id
from embzarr.conformance.cases.encoder import Layout, encode
from embzarr.conformance.reference import answer, serve
from embzarr.errors import InvalidCheckpointError
from embzarr.format import documents, entries, root
from embzarr.format.array_manifest import ArrayManifest


class Anything:
    """A checksum that matches whatever it is compared with."""

    __array_ufunc__ = None

    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return np.False_

    def tobytes(self):
        return self


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for member in list(value.values() if isinstance(value, dict) else value):
            yield from objects_in(member)


def changing(member, change, side):
    """Apply `change` to each object that has the member, in every request or in every reply."""

    def respond(request):
        message = request if side == "request" else answer(request)
        for record in objects_in(message):
            if member in record:
                record |= change(record)
        return answer(request) if side == "request" else message

    return respond


def skips_chunk_crcs():
    ChunkBuffer.are_intact = lambda frames, count: True


def skips_index_crcs():
    chunk_file.codecs = SimpleNamespace(**vars(codecs) | {"crc32c": lambda data: Anything()})
    chunk_file._MOST_CACHED_CAPACITY = 0  # or the index would be compared with the usual one


def skips_chunk_crcs_in_row_reads():
    real = ChunkBuffer.are_intact

    def respond(request):
        ChunkBuffer.are_intact = (lambda frames, count: True) if request["op"] == "rows" else real
        return answer(request)

    return respond


def skips_file_digests():
    codecs.file_digest = lambda crcs: Anything()


def skips_manifest_digests():
    tree.digest = lambda data: Anything()


def skips_file_sizes():
    def read_map(source, manifest, file):
        files = [record._replace(size=source.size) for record in manifest.files]
        return chunk_file.read_map(source, replace(manifest, files=files), file)

    reader.read_map = read_map


def reading_as_zeros(rule):
    real = ArrayReader.read_into

    def read_into(self, box, out):
        try:
            real(self, box, out)
        except InvalidCheckpointError as error:
            if error.rule != rule:
                raise
            out[...] = 0

    ArrayReader.read_into = read_into


def ignores_required_features():
    documents.check_features = root.check_features = lambda *arguments, **options: None


def ignores_the_byte_order():
    real = documents.check_schema

    def check(document, *arguments):
        for record in objects_in(document):
            if "endian" in record:
                record["endian"] = "little"
        real(document, *arguments)

    documents.check_schema = check


def assumes_its_own_separator():
    real = ArrayManifest.parse
    ArrayManifest.parse = lambda data, spec: replace(real(data, spec), separator=".")


def refuses_newer_minor_versions():
    def respond(request):
        with contextlib.suppress(KeyError, OSError):
            if b'"version":"1.12"' in Path(request["path"], "zarr.json").read_bytes():
                return {"status": "unsupported"}
        return answer(request)

    return respond


def through_doubles(array):
    if array["dtype"] not in ("float32", "int64"):
        return {}
    bits = bits_of(array)
    with np.errstate(invalid="ignore"):
        values = bits.view(array["dtype"]).astype("float64").astype(array["dtype"])
    return from_bits(array["dtype"], values.view(bits.dtype))


def without_table_features(honest):
    if honest:
        entries.TABLE_FEATURES = ()
    return changing(
        "status", lambda reply: {"features": FEATURES[:5]} if "features" in reply else {}, "reply"
    )


def without(*lacking):
    """It answers as a reader that knows neither those features nor the fields of those names."""
    entries.TABLE_FEATURES = tuple(each for each in entries.TABLE_FEATURES if each not in lacking)
    entries.ENTRY_FEATURES = tuple(each for each in entries.ENTRY_FEATURES if each not in lacking)
    respond = changing("values", lambda _: dict.fromkeys(lacking), "reply")
    hello = {"status": "ok", "features": [each for each in FEATURES if each not in lacking]}
    return lambda request: hello if request["op"] == "hello" else respond(request)


def takes_1_1_for_1_2():
    documents.BEFORE_1_2 = entries.BEFORE_1_2 = ("1.0",)


def finds_fillers(request):
    """It searches the stored ids, and never looks at `present`."""
    if request["op"] != "find":
        return answer(request)
    [table, *_] = answer(request | {"op": "read"})["checkpoint"]["tables"]
    table["ids"]["arrays"].pop("present", None)
    rows = {str(each): row for each, row in rows_by_id(table["ids"]).items()}
    return {"status": "ok", "rows": [rows.get(each, -1) for each in request["ids"]]}


def on_reads(action):
    return lambda request: answer(request) if request["op"] == "hello" else action(request)


def when_invalid(action):
    return lambda request: action() if (reply := answer(request))["status"] == "invalid" else reply


def transposed(slot):
    return {"hex": bits_of(slot).T.tobytes().hex()}


def writing_with(**layout):
    def write(request):
        if os.path.exists(request["path"]):
            return {"status": "refused"}
        for name, data in encode(request["checkpoint"], Layout(**layout)).items():
            Path(request["path"], name).parent.mkdir(parents=True, exist_ok=True)
            Path(request["path"], name).write_bytes(data)
        return {"status": "ok"}

    return on_reads(write)


class EveryFile(dict):
    def __contains__(self, path):
        return True

    def __missing__(self, path):
        return self["*"]


def drop_zero_chunks(parts):
    parts.index = [item if any(parts.body[item[0] : sum(item) - 4]) else ABSENT for item in parts.index]


def overwrites(status=None):
    def write(request):
        occupied = os.path.exists(request["path"])
        shutil.rmtree(request["path"], ignore_errors=True)
        return answer(request) | ({"status": status} if occupied and status else {})

    return on_reads(write)


FAULTS = {
    "skips-chunk-crcs": skips_chunk_crcs,
    "skips-chunk-crcs-in-row-reads": skips_chunk_crcs_in_row_reads,
    "skips-index-crcs": skips_index_crcs,
    "skips-file-digests": skips_file_digests,
    "skips-manifest-digests": skips_manifest_digests,
    "skips-file-sizes": skips_file_sizes,
    "reads-a-lost-file-as-zeros": lambda: reading_as_zeros("file-present"),
    "reads-an-absent-chunk-as-zeros": lambda: reading_as_zeros("chunk-present"),
    "reads-a-short-chunk-as-zeros": lambda: reading_as_zeros("chunk-size"),
    "ignores-required-features": ignores_required_features,
    "ignores-the-byte-order": ignores_the_byte_order,
    "assumes-its-own-separator": assumes_its_own_separator,
    "refuses-newer-minor-versions": refuses_newer_minor_versions,
    "reads-through-doubles": lambda: changing("hex", through_doubles, "reply"),
    "sorts-row-ids": lambda: changing("op", lambda r: {"rows": sorted(r.get("rows", []))}, "request"),
    "lacks-table-features": lambda: without_table_features(honest=True),
    "reads-features-that-it-lacks": lambda: without_table_features(honest=False),
    "finds-fillers": lambda: finds_fillers,
    "takes-1.1-for-1.2": takes_1_1_for_1_2,
    "invents-followers": lambda: changing("aliases", lambda _: {"follows": "a table"}, "reply"),
    "hides-followers": lambda: changing("follows", lambda _: {"follows": None}, "reply"),
    "knows-no-ids-and-nothing-of-1.2": lambda: without("ids", "spare_rows", "follows", "extended_state"),
    "rejects-everything": lambda: on_reads(lambda request: {"status": "invalid"}),
    "crashes-to-reject": lambda: when_invalid(lambda: sys.exit("out of luck")),
    "babbles-to-reject": lambda: when_invalid(lambda: "invalid"),
    "errs-to-reject": lambda: when_invalid(lambda: {"status": "error", "message": "a bell \a"}),
    "transposes-row-wise-state": lambda: changing("column_bounds", transposed, "request"),
    "drops-all-zero-chunks": lambda: writing_with(tamper=EveryFile({"*": drop_zero_chunks})),
    "uses-names-as-folders": lambda: writing_with(folders={"con": "con", "user": "user", "User": "User"}),
    "drops-hyperparameters": lambda: changing("kind", lambda _: {"hyperparameters": {"lr": 0.1}}, "request"),
    "drops-the-optimizers-step": lambda: changing("kind", lambda _: {"step": None}, "request"),
    "drops-optimizers": lambda: changing("optimizer", lambda _: {"optimizer": None}, "request"),
    "drops-the-step": lambda: changing("tables", lambda _: {"step": None}, "request"),
    "drops-metadata": lambda: changing("tables", lambda _: {"metadata": {}}, "request"),
    "drops-dense-entries": lambda: changing("tables", lambda _: {"dense": []}, "request"),
    "drops-aliases": lambda: changing("aliases", lambda _: {"aliases": []}, "request"),
    "drops-followers": lambda: changing("follows", lambda _: {"follows": None}, "request"),
    "drops-ranks": lambda: changing("ranks", lambda s: {"ranks": [0] * len(s["ranks"])}, "request"),
    "dequantizes": lambda: changing("quantized", lambda _: {"quantized": None}, "request"),
    "writes-through-doubles": lambda: changing("hex", through_doubles, "request"),
    "writes-nothing": lambda: on_reads(lambda request: {"status": "ok"}),
    "overwrites": overwrites,
    "overwrites-and-says-refused": lambda: overwrites("refused"),
}

if __name__ == "__main__":
    serve(FAULTS[sys.argv[1]]() or answer)
