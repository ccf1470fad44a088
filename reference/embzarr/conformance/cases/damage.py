"""Each kind of damage in each kind of array and manifest, since a reader may check one and not another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from embzarr.conformance.cases.case import USER, WEIGHT, ReaderCase, invalid, manifest_file
from embzarr.conformance.cases.chunk_files import ABSENT, ChunkFile, blosc, compress, crc, zstd
from embzarr.conformance.cases.content import (
    Json,
    checkpoint,
    dense,
    ids,
    optimizer,
    quantized_table,
    random,
    sorted_id_map,
    table,
)
from embzarr.conformance.cases.deltas import ID_MAP, KEY, SUM, on_base
from embzarr.conformance.cases.encoder import BASE, Delta, Splice
from embzarr.conformance.cases.extended_deltas import extended
from embzarr.conformance.cases.invalid_tree import changing, removing
from embzarr.conformance.cases.job_state import with_state

_COMPRESSORS = {"": None, "-under-zstd": zstd(checksum=False), "-under-blosc": blosc("lz4", "noshuffle")}


class _Place(NamedTuple):
    """A node, and the smallest checkpoint that has one of its kind."""

    name: str
    node: str
    content: Json
    layout: Json
    rows: Sequence[int] = ()
    """The rows of the table that depend on it. Of an array, they depend on the second file's first chunk."""
    axes: int = 2
    is_read: bool = True
    """Whether every reader needs it for a whole read."""


def cases() -> Iterator[ReaderCase]:
    arrays = list(_arrays())
    for place, (suffix, compressor) in product(arrays, _COMPRESSORS.items()):
        file = f"{place.node}/c.1{'.0' * (place.axes - 1)}"
        for rule, variant, layout in _damage(place.node, file, compressor):
            # What lies around the chunks is the same under either compressor.
            if "blosc" not in suffix or rule in ("chunk-crc", "chunk-size"):
                name = f"{variant}-in-{place.name}{suffix}"
                yield _case(rule, name, file, place, layout | {"compressor": compressor})
    for place in [*arrays, *_groups()]:
        file = manifest_file(place.node)
        yield _case(
            "manifest-present", f"lost-from-{place.name}", file, place, {"afterwards": removing(file)}
        )
        longer = changing(file, lambda text: text + b" ")
        yield _case("manifest-digest", f"changed-in-{place.name}", file, place, {"afterwards": longer})


def _case(rule: str, variant: str, file: str, place: _Place, layout: Json) -> ReaderCase:
    case = invalid(rule, variant, file, None, place.content, **place.layout | layout)
    return replace(
        case,
        readers_must_reject=case.readers_must_reject and place.is_read,
        rows_at_fault={KEY: list(place.rows)} if place.rows else {},
        absent_ids={KEY: []} if "/ids/" in place.node else {},
    )


def _damage(node: str, file: str, compressor: Json | None) -> Iterator[tuple[str, str, Json]]:
    def afterwards(change: Callable[[bytes], bytes]) -> Json:
        return {"afterwards": changing(file, change)}

    def tamper(change: Callable[[ChunkFile], object]) -> Json:
        return {"tamper": {file: change}}

    def flip(parts: ChunkFile) -> None:
        # The change has to look innocent: so short a compressed payload ends in the elements themselves,
        # and the lowest bit of a row number leaves it in range.
        body = bytearray(parts.body)
        body[parts.index[0][1] - 5 if compressor else 0] ^= 1
        parts.body = bytes(body)

    def rewrite(parts: ChunkFile) -> None:
        flip(parts)
        payload = parts.body[: parts.index[0][1] - 4]
        parts.body = payload + crc(payload) + parts.body[len(payload) + 4 :]

    def shorten(parts: ChunkFile) -> None:
        payload = compress(np.zeros(1, np.uint8), compressor)
        parts.index[0], parts.crcs[0] = (len(parts.body), len(payload) + 4), crc(payload)
        parts.body += payload + crc(payload)

    yield "file-present", "lost", {"afterwards": removing(file)}
    yield "file-size", "tail-twice", afterwards(lambda data: data + data[-44:])
    yield "index-crc", "bit", afterwards(lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    yield "chunk-present", "absent", tamper(lambda parts: parts.index.__setitem__(0, ABSENT))
    yield "chunk-crc", "bit", tamper(flip)
    yield "chunk-size", "short", tamper(shorten)
    yield "crc-table", "rewritten", tamper(rewrite)
    yield "file-digest", "rewritten-with-no-crc-table", tamper(rewrite) | {"crc_table": False}
    yield "file-digest", "another-listed", {"edits": {node: {"files.chunk_crc32c_sha256[1]": "0" * 64}}}


_V1_1: Json = {"version": "1.1"}
_LONG_CHUNKS: Json = {"file": (32, None), "chunk": (16, None)}
_TRAINED = checkpoint(table("user", optimizer=optimizer("rowwise_adagrad", (9, 4))))
_DENSE = checkpoint(dense=[dense("w", (9,), optimizer=optimizer("adagrad", (9,)))])
_MAPPED = checkpoint(table("user", (9, 1), id_map=sorted_id_map()))
_NUMBERED = checkpoint(table("user", (9, 1), ids=ids(range(10, 19), stride=1)))
_STATE: Json = with_state() | {"tables": []}
# Row 5 is at place 4 of the patch, and row 4 is the base's.
_PATCHED = on_base(_TRAINED, {KEY: Delta((), ["weight", SUM], (0, 1, 2, 3, 5, 8))})


def _arrays() -> Iterator[_Place]:
    yield _Place("a-weight", WEIGHT, checkpoint(table("user")), {}, [5])
    yield _Place("a-per-block-slot", f"{USER}/{SUM}", _TRAINED, {})
    adam = checkpoint(table("user", (9, 1), optimizer=optimizer("adam", (9, 1))))
    yield _Place("a-second-slot", f"{USER}/optimizer/exp_avg_sq", adam, {})
    yield _Place("a-dense-value", "dense/w/value", _DENSE, {}, axes=1)
    yield _Place("a-dense-slot", f"dense/w/{SUM}", _DENSE, {}, axes=1)
    for path in ID_MAP:
        yield _Place(path.replace("/", "-").replace("_", "-"), f"{USER}/{path}", _MAPPED, {}, axes=1)
    packed = checkpoint(quantized_table("user", 9, 4, 4))
    for part, axes in {"codes": 2, "scale": 1, "bias": 1}.items():
        yield _Place(f"quantized-{part}", f"{USER}/{part}", packed, {}, [5], axes)

    named = checkpoint(table("user", (9, 1), ids=ids(list("abcdefghi"))))
    for part in ("values", "bytes", "offsets", "keys", "rows", "fences"):
        content, is_read = (
            named if part in ("bytes", "offsets") else _NUMBERED,
            part in ("values", "bytes", "offsets"),
        )
        yield _Place(f"ids-{part}", f"{USER}/ids/{part}", content, _V1_1, axes=1, is_read=is_read)
    gaps = checkpoint(table("user", (9, 1), ids=ids([None, *range(11, 19)])))
    yield _Place("ids-present", f"{USER}/ids/present", gaps, {"version": "1.2"}, axes=1)
    state = {"world_size": 1, "values": {"ema": {"$tensor": {"key": "state:ema"}}}, "rank_values": {}}
    one_array = checkpoint(state=state | {"entries": [dense("state:ema", (9,))]})
    yield _Place("a-state-array", "state/n-0/value", one_array, _V1_1, axes=1)
    yield _Place("the-ranks-records", "state/n-2/value", _STATE, _V1_1 | _LONG_CHUNKS, axes=1)

    yield _Place("patch-rows", f"{USER}/patch/rows", _TRAINED, _PATCHED, [5], axes=1)
    yield _Place("a-weights-patch", f"{USER}/patch/values-0", _TRAINED, _PATCHED, [5])
    yield _Place("a-slots-patch", f"{USER}/patch/values-1", _TRAINED, _PATCHED)
    yield _Place("a-patched-weight", f"{BASE}/{WEIGHT}", _TRAINED, _PATCHED, [4])
    yield _Place("a-patched-slot", f"{BASE}/{USER}/{SUM}", _TRAINED, _PATCHED)
    inherited = on_base(_TRAINED, {KEY: Delta(["weight"])})
    yield _Place("an-inherited-weight", f"{BASE}/{WEIGHT}", _TRAINED, inherited, [5])
    yield _Place("a-deltas-own-slot", f"{USER}/{SUM}", _TRAINED, inherited)
    of_dense = on_base(_DENSE, {"w": Delta(["value", SUM])})
    yield _Place("an-inherited-dense-value", f"{BASE}/dense/w/value", _DENSE, of_dense, axes=1)
    of_map = on_base(_MAPPED, {KEY: Delta(["weight", *ID_MAP])})
    counted = checkpoint(table("user", (9, 1), columns={"count": random("int32", (9,), "count")}))
    yield _Place("a-column", f"{USER}/columns/count", counted, {"version": "1.2"}, axes=1)
    runs = [[row + 1, -1 - row, 0] for row in range(9)]
    spliced = extended(
        _NUMBERED, {KEY: Delta(spliced=[Splice("ids/values", "ids/values", runs, range(10, 19))])}
    )
    yield _Place("a-splices-runs", f"{USER}/patch/runs-0", _NUMBERED, spliced)
    yield _Place("a-splices-literals", f"{USER}/patch/literals-0", _NUMBERED, spliced, axes=1)
    yield _Place("an-inherited-id-map", f"{BASE}/{USER}/id_map/rows", _MAPPED, of_map, axes=1)


def _groups() -> Iterator[_Place]:
    yield _Place("a-dense-entry", "dense/w", _DENSE, {})
    yield _Place("a-mapped-table", USER, _MAPPED, {}, [5])
    yield _Place("the-state", "state", _STATE, _V1_1 | _LONG_CHUNKS)
    yield _Place("a-state-entry", "state/n-0", _STATE, _V1_1 | _LONG_CHUNKS)
    yield _Place("a-deltas-run", "run", _TRAINED, _PATCHED, [4])
    yield _Place("a-deltas-table", USER, _TRAINED, _PATCHED, [4])
    yield _Place("the-bases-index", f"{BASE}/tables", _TRAINED, _PATCHED, [4])
    yield _Place("the-bases-table", f"{BASE}/{USER}", _TRAINED, _PATCHED, [4])
    yield _Place("the-bases-run", f"{BASE}/run", _TRAINED, _PATCHED, [4], is_read=False)
    yield _Place("the-group-id-map", f"{USER}/id_map", _MAPPED, {})
    yield _Place("the-group-ids", f"{USER}/ids", _NUMBERED, _V1_1)
    yield _Place("the-group-patch", f"{USER}/patch", _TRAINED, _PATCHED, [5])
