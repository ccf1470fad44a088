"""An array's `zarr.json`: Zarr metadata within the format's profile, and the list of its files."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import mod
from typing import NamedTuple, Self

import numpy as np

from embzarr.errors import CheckpointError, InvalidCheckpointError, raise_first
from embzarr.format import documents, dtypes
from embzarr.format.documents import Json, integers
from embzarr.format.entries import ArraySpec
from embzarr.format.grid import Grid
from embzarr.format.rules import MAX_CHUNK_BYTES, MAX_CHUNKS_PER_FILE, Rule, broken

_BYTES = '{"name":"bytes","configuration":{"endian":"little"}}'
_CRC = '{"name":"crc32c"}'
_CELL = rb'"chunk_shape":\[([1-9]\d{0,14}(?:,[1-9]\d{0,14}){0,30})\]'
_ONE_FILE = re.compile(
    rb".{0,999}?%b.{0,999}?%b.{0,999}" % (_CELL, _CELL)
    + rb'"sizes":\[(\d{1,15})\],"chunk_crc32c_sha256":\["([0-9a-f]{64})"\]}}}}'
)


class FileRecord(NamedTuple):
    size: int
    digest: str
    sha256: str | None = None


def file_name(grid: Grid, file: int, separator: str = ".") -> str:
    if not file:
        return "c" + f"{separator}0" * len(grid.shape)
    return separator.join(["c", *map(str, grid.file_position(file))])


@dataclass(frozen=True)
class ArrayManifest:
    spec: ArraySpec
    grid: Grid
    files: Sequence[FileRecord]
    compressor: Json | None = None
    """The Zarr codec between `bytes` and `crc32c`."""
    crc_table: bool = True
    separator: str = "."

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.grid.chunk_shape) * dtypes.stored(self.spec.dtype).itemsize

    def to_bytes(self) -> bytes:
        spec, grid = self.spec, self.grid
        sizes, digests, sha256s = zip(*self.files, strict=True) if self.files else ((), (), ())
        files = f'"sizes":{_numbers(sizes)},"chunk_crc32c_sha256":{_digests(digests)}'
        if any(sha256s):
            files += f',"sha256":{_digests(sha256s)}'
        compressor = f"{documents.dumps(self.compressor).decode()}," if self.compressor else ""
        names = spec.dimensions or tuple(f"dim_{length}_{i}" for i, length in enumerate(grid.shape))
        # As text, since a load calls this for every small array that it parses.
        data = (
            f'{{"zarr_format":3,"node_type":"array","shape":{_numbers(grid.shape)},'
            f'"data_type":"{dtypes.zarr_name(spec.dtype)}",'
            f'"chunk_grid":{{"name":"regular","configuration":{{"chunk_shape":{_numbers(grid.file_shape)}}}}},'
            f'"chunk_key_encoding":{{"name":"default","configuration":{{"separator":"{self.separator}"}}}},'
            f'"fill_value":{"false" if spec.dtype == "bool" else 0},'
            f'"codecs":[{{"name":"sharding_indexed","configuration":{{"chunk_shape":{_numbers(grid.chunk_shape)},'
            f'"codecs":[{_BYTES},{compressor}{_CRC}],"index_codecs":[{_BYTES},{_CRC}],"index_location":"end"}}}}],'
            f'"dimension_names":{_names(names)},'
            f'"attributes":{{"embzarr":{{"crc_table":{str(self.crc_table).lower()},"files":{{{files}}}}}}}}}'
        ).encode()
        documents.check_manifest_size(len(data))
        return data

    @classmethod
    def parse(cls, data: bytes, spec: ArraySpec) -> Self:
        return cls._parse_usual(data, spec) or cls._parse_any(data, spec)

    @classmethod
    def _parse_usual(cls, data: bytes, spec: ArraySpec) -> Self | None:
        """Small arrays come by the thousand, nearly all just as we would write them. None for any other."""
        if not (found := _ONE_FILE.fullmatch(data)):
            return None
        file_shape, chunk_shape = (tuple(map(int, found[i].split(b","))) for i in (1, 2))
        grid = Grid(spec.stored_shape, file_shape, chunk_shape)
        manifest = cls(spec, grid, [FileRecord(int(found[3]), found[4].decode())])
        fits = not _grid_fault(grid, spec) and grid.file_count == 1
        return manifest if fits and manifest.to_bytes() == data else None

    @classmethod
    def _parse_any(cls, data: bytes, spec: ArraySpec) -> Self:
        document = documents.loads(data)
        documents.check_schema(document, "array", len(data))
        manifest, sharding = document["attributes"]["embzarr"], document["codecs"][0]["configuration"]
        file_shape = integers(document["chunk_grid"]["configuration"]["chunk_shape"])
        grid = Grid(integers(document["shape"]), file_shape, integers(sharding["chunk_shape"]))
        raise_first(_check_metadata(document, grid, spec))
        files = manifest["files"]
        lists = [integers(files["sizes"]), files["chunk_crc32c_sha256"]]
        if "sha256" in files:
            lists.append(files["sha256"])
        if any(len(values) != grid.file_count for values in lists):
            message = (
                f"the grid has {grid.file_count} files, but the lists have {[len(v) for v in lists]} items"
            )
            raise broken(Rule.ARRAY_FILE_LIST, message, "files")
        return cls(
            spec,
            grid,
            [FileRecord(*values) for values in zip(*lists, strict=True)],
            sharding["codecs"][1] if len(sharding["codecs"]) == 3 else None,
            manifest.get("crc_table", False),
            document["chunk_key_encoding"].get("configuration", {}).get("separator", "/"),
        )


def _numbers(values: Sequence[int]) -> str:
    return f"[{','.join(map(str, values))}]"


def _digests(values: Sequence[str]) -> str:
    return '["' + '","'.join(values) + '"]' if values else "[]"


@lru_cache(maxsize=64)
def _names(names: tuple[str, ...]) -> str:
    return documents.dumps(names).decode()


def _is_fill_value(value: object, data_type: str) -> bool:
    stored = dtypes.stored(data_type)
    if stored.kind == "b":
        return isinstance(value, bool)
    if stored.kind != "f":
        return type(value) is int and np.iinfo(stored).min <= value <= np.iinfo(stored).max
    if isinstance(value, str):
        return bool(re.fullmatch(rf"NaN|-?Infinity|0x[0-9a-fA-F]{{{2 * stored.itemsize}}}", value))
    return not isinstance(value, bool)


def _members_with_fractions(document: Json) -> list[str]:
    """The schema takes 8.0 for an integer, but Zarr libraries do not."""
    sharding = document["codecs"][0]["configuration"]
    numbers = {
        "zarr_format": [document["zarr_format"]],
        "shape": document["shape"],
        "chunk_grid": document["chunk_grid"]["configuration"]["chunk_shape"],
        "codecs": [*sharding["chunk_shape"], *sharding["codecs"][1].get("configuration", {}).values()],
    }
    return [name for name, values in numbers.items() if float in map(type, values)]


def _check_metadata(document: Json, grid: Grid, spec: ArraySpec) -> Iterator[CheckpointError]:
    def fault(rule: Rule, name: str, message: str) -> CheckpointError:
        return InvalidCheckpointError(message, rule=rule, json_path=f"$.{name}")

    if grid.shape != spec.stored_shape:
        yield fault(Rule.ARRAY_AGREES, "shape", f"is {grid.shape}, but the entry needs {spec.stored_shape}")
    if document["data_type"] != (wanted := dtypes.zarr_name(spec.dtype)):
        yield fault(
            Rule.ARRAY_AGREES, "data_type", f"is {document['data_type']}, but the entry needs {wanted}"
        )
    if not _is_fill_value(document["fill_value"], document["data_type"]):
        yield fault(Rule.ZARR_PROFILE, "fill_value", f"is not a value of the type {document['data_type']}")
    for name in _members_with_fractions(document):
        yield fault(Rule.ZARR_PROFILE, name, "has an integer with a fraction or an exponent")
    names = document.get("dimension_names")
    if spec.dimensions and names != list(spec.dimensions):
        yield fault(Rule.ARRAY_DIMENSIONS, "dimension_names", f"must be {list(spec.dimensions)}")
    elif names is not None and len(names) != len(grid.shape):
        yield fault(Rule.ARRAY_DIMENSIONS, "dimension_names", "must have one name per axis")
    if found := _grid_fault(grid, spec):
        rule, message = found
        yield fault(rule, "codecs[0].configuration.chunk_shape", message)


def _grid_fault(grid: Grid, spec: ArraySpec) -> tuple[Rule, str] | None:
    shape, files, chunks = grid
    if not len(shape) == len(files) == len(chunks) or any(map(mod, files, chunks)):
        return Rule.ZARR_GRID, f"chunks of {chunks} must divide files of {files}, on every array axis"
    size = math.prod(chunks)
    if (
        size * dtypes.stored(spec.dtype).itemsize > MAX_CHUNK_BYTES
        or math.prod(files) > size * MAX_CHUNKS_PER_FILE
    ):
        return (
            Rule.LIMIT_CHUNK,
            f"a file may have {MAX_CHUNKS_PER_FILE:,} chunks of {MAX_CHUNK_BYTES:,} bytes at most",
        )
    return None
