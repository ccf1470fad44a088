"""Turn content into the files of a checkpoint, in any layout, right or wrong."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from embzarr.conformance.cases.chunk_files import ChunkFile, ChunkLayout, chunk_files
from embzarr.conformance.cases.content import Json, bits_of, from_bits, int64s, required_features

Files = dict[str, bytes]
Edits = Mapping[str, Any]
"""New values by JSON path. A path without `$` starts at the manifest."""
_Arrays = dict[str, tuple[Json, list[str] | None]]
"""Each array and its dimension names, by its path below the entry."""

DROP = object()
SAVE_ID = "5f0c1d2e3a4b49c8a7b6c5d4e3f20110"
BASE_ID, BASE = "ba5e" * 8, "../base"
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C = {"name": "crc32c"}
SHARDING = "$.codecs[0].configuration"
_ID_AXES = {"values": "row", "present": "row", "bytes": "id_byte", "offsets": "id_offset", "fences": "fence"}
_PLAIN_NAME = re.compile(r"(?!con|prn|aux|nul|com|lpt)[a-z][a-z0-9_]{0,40}")


def compact(document: Json) -> bytes:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


class Splice(NamedTuple):
    array: str
    of: str | None
    runs: Sequence[Sequence[int]]
    literals: Sequence[int]


class Delta(NamedTuple):
    """How an entry takes its arrays from the base."""

    inherited: Sequence[str] = ()
    patched: Sequence[str] = ()
    rows: Sequence[int] = ()
    base_rows: int | None = None
    spliced: Sequence[Splice] = ()

    def features(self, version: str) -> list[str]:
        has_columns = any(path.startswith("columns/") for path in (*self.inherited, *self.patched))
        is_quantized = {"codes", "scale", "bias"} & {*self.patched}
        is_extended = self.spliced or self.base_rows is not None or is_quantized or has_columns
        return ["from_base", "extended_delta"] if is_extended and version != "1.1" else ["from_base"]


class Base(NamedTuple):
    content: Json
    layout: Mapping[str, Any]
    """The fields in which its layout differs from the delta's."""
    path: str = BASE


@dataclass(frozen=True, kw_only=True)
class Layout(ChunkLayout):
    """The hooks up to `tamper` run before digests are taken, so a change breaks no digest.

    A node or file of the base is named by its path from the delta, such as `../base/run`.
    """

    separator: str = "."
    whole_file_digests: bool = False
    version: str = "1.0"
    save_id: str = SAVE_ID
    base: Base | None = None
    deltas: Mapping[str, Delta] = field(default_factory=dict)
    """By the key of an entry."""
    folders: Mapping[str, str] = field(default_factory=dict)
    """By the name of a table or slot."""
    each: Callable[[Json], object] | None = None
    """Changes every document in place."""
    edits: Mapping[str, Edits] = field(default_factory=dict)
    """By node."""
    dump: Callable[[Json], bytes] = compact
    retype: Mapping[str, Callable[[bytes], bytes]] = field(default_factory=dict)
    """Changes a node's text."""
    tamper: Mapping[str, Callable[[ChunkFile], object]] = field(default_factory=dict)
    """By chunk file."""
    afterwards: Callable[[Files], object] | None = None
    """Changes the finished files in place."""

    def of_base(self) -> "Layout":
        assert self.base
        path = self.base.path

        def within(hooks: Mapping[str, Any]) -> Json:
            return {node[len(path) + 1 :]: hook for node, hook in hooks.items() if node.startswith(path)}

        own: Json = {"save_id": BASE_ID, "base": None, "deltas": {}, "afterwards": None}
        own |= {name: within(getattr(self, name)) for name in ("edits", "retype", "tamper")}
        return replace(self, **own | dict(self.base.layout))


def encode(content: Json, layout: Layout) -> Files:
    encoder = _Encoder(layout)
    identity = {"version": layout.version, "save_id": layout.save_id}
    run = identity | {name: content[name] for name in ("step", "metadata", "extra_state")}
    if base := layout.base:
        files = encode(base.content, base_layout := layout.of_base())
        encoder.files |= {posixpath.normpath(f"{base.path}/{name}"): data for name, data in files.items()}
        digest = _sha256(files["zarr.json"])
        run["base"] = {"path": base.path, "save_id": base_layout.save_id, "sha256": digest}
    children = {"run": encoder.group("run", run)}
    children |= {section: encoder.index(section, content[section]) for section in ("tables", "dense")}
    if state := content.get("state"):
        children["state"] = encoder.index("state", state["entries"], state)
    encoder.group("", identity | {"required_features": [], "children": children})
    if layout.afterwards:
        layout.afterwards(encoder.files)
    return encoder.files


def full_path(path: str) -> str:
    return path if path.startswith("$") else f"$.attributes.embzarr.{path}"


def _edit(document: Json, path: str, value: Any) -> None:
    *steps, last = (int(s) if s.isdigit() else s for s in re.findall(r"[^.\[\]]+", full_path(path)[1:]))
    holder: Any = document
    for step in steps:
        holder = holder[step]
    if value is DROP:
        del holder[last]
    else:
        holder[last] = value


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _type_of(array: Json) -> Json:
    return {"shape": array["shape"], "dtype": array["dtype"]}


def _take_from_base(delta: Delta, arrays: _Arrays) -> Json:
    """Put a patch in place of the arrays that `delta` names, and return the manifest's field."""
    for path in delta.inherited:
        del arrays[path]
    for number, path in enumerate(delta.patched):
        whole = arrays.pop(path)[0]
        bits = bits_of(whole)
        rows = [bits[row] if 0 <= row < len(bits) else ~bits[0] for row in delta.rows]
        arrays[f"patch/values-{number}"] = from_bits(whole["dtype"], rows), None
        arrays["patch/rows"] = int64s(delta.rows), None
    fields: Json = {
        "inherited": list(delta.inherited),
        "patched": list(delta.patched),
        "rows": len(delta.rows),
    }
    for number, (path, of, runs, literals) in enumerate(delta.spliced):
        dtype = arrays.pop(path)[0]["dtype"]
        arrays[f"patch/runs-{number}"] = (
            int64s([each for run in runs for each in run]) | {"shape": [len(runs), 3]},
            None,
        )
        if literals:
            arrays[f"patch/literals-{number}"] = from_bits(dtype, literals), None
        sizes = {"runs": len(runs), "literals": len(literals)}
        fields.setdefault("spliced", []).append({"array": path, "of": of, **sizes})
    return fields | ({} if delta.base_rows is None else {"base_rows": delta.base_rows})


class _Encoder:
    """Each method that writes a node returns its digest."""

    def __init__(self, layout: Layout) -> None:
        self.files: Files = {}
        self._layout = layout

    def group(self, node: str, manifest: Json | None = None) -> str:
        attributes = {} if manifest is None else {"embzarr": manifest}
        return self._document(node, {"zarr_format": 3, "node_type": "group", "attributes": attributes})

    def index(self, section: str, entries: list[Json], fields: Json | None = None) -> str:
        listings = []
        folders = self._folders(entry.get("name") or entry["key"] for entry in entries)
        for entry, folder in zip(entries, folders, strict=True):
            identity: Json = {name: entry[name] for name in ("key", "name") if name in entry}
            identity |= _type_of(entry["values"])
            digest = self._entry(f"{section}/{folder}", entry, identity)
            listings.append(identity | {"folder": folder, "aliases": entry["aliases"], "sha256": digest})
        return self.group(section, (fields or {}) | {"entries": listings})

    def _folders(self, names: Iterable[str]) -> list[str]:
        folders: list[str] = []
        for name in names:
            usable = _PLAIN_NAME.fullmatch(name) and name not in folders
            folders.append(self._layout.folders.get(name, name if usable else f"n-{len(folders)}"))
        return folders

    def _entry(self, node: str, entry: Json, identity: Json) -> str:
        is_table = "name" in entry
        manifest: Json = identity | {"required_features": required_features(entry), "optimizer": None}
        if "follows" in entry:
            manifest["follows"] = entry["follows"]
        arrays: _Arrays = {}
        if is_table:
            manifest |= self._table(entry, arrays)
        else:
            arrays["value"] = entry["values"], None
        if record := entry["optimizer"]:
            slots = {}
            for (name, slot), folder in zip(
                record["slots"].items(), self._folders(record["slots"]), strict=True
            ):
                slots[name] = {key: value for key, value in slot.items() if key != "hex"} | {"folder": folder}
                names = ["row", "col"] if slot["shape"] == identity["shape"] else None
                names = ["row", f"{name}_block"] if "column_bounds" in slot else names
                arrays[f"optimizer/{folder}"] = slot, names if is_table else None
            manifest["optimizer"] = record | {"slots": slots}
        if delta := self._layout.deltas.get(entry["key"]):
            manifest["required_features"].extend(delta.features(self._layout.version))
            manifest["delta"] = _take_from_base(delta, arrays)
        children = {path: self._array(f"{node}/{path}", *parts) for path, parts in arrays.items()}
        for group in sorted({path.split("/")[0] for path in arrays if "/" in path}):
            children[group] = self.group(f"{node}/{group}")
        return self.group(node, manifest | {"children": children})

    def _table(self, entry: Json, arrays: _Arrays) -> Json:
        """The fields that only a table has. Its arrays are added to `arrays`."""
        fields = {name: entry[name] for name in ("features", "pooling", "sharding")}
        fields |= {"encoding": {"type": "plain"}, "row_space": {"type": "index"}}
        if quantized := entry["quantized"]:
            fields["encoding"] = {"type": "rowwise_quantized", "bits": quantized["bits"]}
            arrays["codes"] = quantized["codes"], ["row", "code_byte"]
            arrays |= {name: (quantized[name], ["row"]) for name in ("scale", "bias")}
        else:
            arrays["weight"] = entry["values"], ["row", "col"]
        if id_map := entry["id_map"]:
            types = {name: array["dtype"] for name, array in id_map["arrays"].items()}
            fields["row_space"] = id_map | {"type": "slot", "arrays": types}
            arrays |= {f"id_map/{name}": (array, ["entry"]) for name, array in id_map["arrays"].items()}
        if ids := entry.get("ids"):
            fields["ids"] = {name: value for name, value in ids.items() if name != "arrays"}
            for name, array in ids["arrays"].items():
                arrays[f"ids/{name}"] = array, [_ID_AXES.get(name.removeprefix("masked_"), "entry")]
        if columns := entry.get("columns"):
            fields["columns"] = {name: array["dtype"] for name, array in columns.items()}
            arrays |= {f"columns/{name}": (array, ["row"]) for name, array in columns.items()}
        return fields

    def _array(self, node: str, array: Json, names: list[str] | None) -> str:
        layout, bits = self._layout, bits_of(array).reshape(array["shape"] or [1])
        file_shape, chunk_shape = layout.cells(bits.shape)
        files: Json = {"sizes": [], "chunk_crc32c_sha256": [], "sha256": []}
        for position, parts in chunk_files(bits, layout):
            path = f"{node}/{layout.separator.join(['c', *map(str, position)])}"
            if path in layout.tamper:
                layout.tamper[path](parts)
            data = self.files[posixpath.normpath(path)] = parts.join(layout)
            files["sizes"].append(len(data))
            files["chunk_crc32c_sha256"].append(_sha256(b"".join(parts.crcs)))
            files["sha256"].append(_sha256(data))
        if not layout.whole_file_digests:
            del files["sha256"]
        sharding = {
            "chunk_shape": chunk_shape,
            "codecs": [BYTES, *([layout.compressor] if layout.compressor else []), CRC32C],
            "index_codecs": [BYTES, CRC32C],
            "index_location": "start" if layout.index_first else "end",
        }
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(bits.shape),
            "data_type": array["dtype"].replace("bfloat16", "uint16"),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": layout.separator}},
            "fill_value": False if array["dtype"] == "bool" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {"embzarr": {"crc_table": layout.crc_table, "files": files}},
        }
        return self._document(node, document | ({"dimension_names": names} if names else {}))

    def _document(self, node: str, document: Json) -> str:
        layout = self._layout
        document = json.loads(json.dumps(document))  # so that an edit reaches no shared part
        if layout.each:
            layout.each(document)
        for path, value in layout.edits.get(node, {}).items():
            _edit(document, path, value)
        data = layout.dump(document)
        if node in layout.retype:
            data = layout.retype[node](data)
        self.files[posixpath.normpath(posixpath.join(node, "zarr.json"))] = data
        return _sha256(data)
