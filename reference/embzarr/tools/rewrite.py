"""`archive` and `quantize`: write a new checkpoint from an old one, which never changes."""

import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import ArrayReader
from embzarr.array.source import (
    SUSPECT_BYTES,
    WIDE_ROW,
    ArraySource,
    InMemory,
    column_blocks,
    read_rows,
    whole_row_slabs,
)
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.display import as_html
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError, UsageError, raise_first
from embzarr.format import dtypes, quantized
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.root import Listing, Run
from embzarr.format.rules import Rule
from embzarr.format.state import MODEL, JobState
from embzarr.messages import Note, warn
from embzarr.parallel import Meter, Progress, Task, run_tasks
from embzarr.storage import Location, open_store
from embzarr.storage.base import Draft

CHECKSUMS = "SHA256SUMS"
_ARCHIVE_PASSES = 4  # verify the source, copy it, verify the copy, compare its values
_NO_TABLE = (
    "it has no table, so nothing was quantized; embzarr.torchrec saves a bare nn.Embedding or "
    "nn.EmbeddingBag as a dense entry, whereas embzarr.torch saves it as a table"
)


class _Original:
    """The part of a checkpoint that a rewrite keeps."""

    def __init__(self, source: Location, destination: Location, weights_only: bool) -> None:
        self.tree = Tree(open_store(source))
        if self.tree.root.is_newer:
            message = f"the source has format {self.tree.root.version}, whose new fields a rewrite would drop"
            raise UnsupportedError(f"{message}; upgrade embzarr", rule=Rule.REWRITE_MINOR)
        run = self.tree.run()
        for tree in [self.tree, self.tree.base] if run.base else [self.tree]:
            if f"{open_store(destination).location}/".startswith(f"{tree.store.location}/"):
                raise UsageError("the destination must lie outside the source, which never changes")
        self.run = Run(run.step, run.metadata, run.extra_state, source=run.origin)
        self.state, in_state = self._readable_state() if weights_only else self.tree.state()
        self._weights_only, self._listings = weights_only, self.tree.listings()
        if weights_only:
            self._listings = [each for each in self._listings if not each.key.startswith(OPTIMIZER_PREFIX)]
            self.state = self.state.only(MODEL)
            in_state = [each for each in in_state if each.key in self.state.keys_of(MODEL)]
        self._listings += in_state
        self.names = [(listing.section, listing.name) for listing in self._listings]

    def _readable_state(self) -> tuple[JobState, list[Listing]]:
        try:
            return self.tree.state()
        except InvalidCheckpointError as error:
            warn(f"the job's state is damaged, so the copy lacks any extra state of modules in it: {error}")
            return JobState(), []

    def check(self, meter: Meter) -> None:
        """Damage in what a copy leaves out does not stop it, so that the weights can be salvaged."""
        if not self._weights_only:
            raise_first(verify_tree(self.tree, meter=meter).problems)
            return
        for stored in self.entries():
            readers = self.tree.open_all([stored])
            run_tasks(
                partial(each.check_contents, file) for each in readers for file in range(each.grid.file_count)
            )
            meter.advance(stored.entry.decoded_bytes)

    def entries(self) -> Iterator[StoredEntry]:
        """Read afresh each time, as the shard lists of many tables can be large."""
        for listing in self._listings:
            stored = self.tree.entry(listing)
            yield stored.without_optimizer() if self._weights_only else stored


def archive(
    source: Location,
    destination: Location,
    *,
    weights_only: bool = False,
    compression: str | None = "zstd",
    progress: Progress | None = None,
) -> VerifyReport:
    """Copy into a canonical form that can be checked and read without embzarr.

    `weights_only` leaves out optimizer and job state, even if that is damaged. Returns the report on the
    archive, which is committed only after it has been read back.
    """
    original = _Original(source, destination, weights_only)
    meter = Meter(progress, _ARCHIVE_PASSES * sum(each.entry.decoded_bytes for each in original.entries()))
    sources: dict[tuple[str, str], _Checksummed] = {}
    reports = []

    def read_back(draft: Draft, root: bytes) -> None:
        written = Tree(draft.readable(), root)
        _add_documents(draft, written, root)
        reports.append(verify_tree(written, meter=meter))
        raise_first(reports[0].problems)
        run_tasks(_comparisons(written, sources, meter))

    with Builder(
        destination,
        original.run,
        state=original.state,
        compression=None if compression == "none" else compression,
        expected=original.names,
        meter=meter,
        sha256=True,
        before_commit=read_back,
    ) as builder:
        original.check(meter)
        for stored in original.entries():
            arrays = {name: _Checksummed(reader) for name, reader in stored.arrays().items()}
            sources |= {(stored.entry.key, name): array for name, array in arrays.items()}
            builder.write(stored.entry, arrays)
    return reports[0]


class _Checksummed(ArraySource):
    """Remembers the checksum, from before compression, of each box that is read."""

    def __init__(self, source: ArraySource) -> None:
        self.shape, self.dtype, self._source = source.shape, source.dtype, source
        self.crcs: dict[Box, int] = {}

    def read(self, box: Box) -> NDArray:
        values = self._source.read(box)
        self.crcs[box] = crc32c(byte_view(np.ascontiguousarray(values)))
        return values


def _add_documents(draft: Draft, written: Tree, root: bytes) -> None:
    sums = {MANIFEST_NAME: digest(root)} | dict(written.files())
    schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
    for path in ["SPEC.md", *schemas]:
        data = bundled(path).read_bytes()
        draft.put(path, data)
        sums[path] = digest(data)
    draft.put(CHECKSUMS, "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode())


def _comparisons(
    written: Tree, sources: Mapping[tuple[str, str], _Checksummed], meter: Meter
) -> Iterator[Task]:
    def compare(reader: ArrayReader, box: Box, crc: int) -> None:
        values = reader.read(box)
        if crc32c(byte_view(values)) != crc:
            message = "the archive does not read back as the source did"
            raise StorageError(message, file=reader.path, table=reader.key, rows=box.rows)
        meter.advance(values.nbytes)

    for listing in written.listings() + written.state()[1]:
        stored = written.entry(listing)
        for name in stored.own.arrays:
            for box, crc in sources[listing.key, name].crcs.items():
                yield partial(compare, stored.reader(name), box, crc)


@dataclass(frozen=True)
class TableLoss:
    key: str
    bytes_before: int
    bytes_after: int
    max_error: float
    relative_error: float
    """The norm of the error over the norm of the values."""


@dataclass(frozen=True)
class QuantizeReport:
    tables: list[TableLoss]
    notes: list[Note]

    def _repr_html_(self) -> str:
        header = ["table", "bytes before", "bytes after", "largest error", "relative error"]
        rows = (
            [
                t.key,
                f"{t.bytes_before:,}",
                f"{t.bytes_after:,}",
                f"{t.max_error:.3g}",
                f"{t.relative_error:.2%}",
            ]
            for t in self.tables
        )
        return as_html("Quantized", (note.text for note in self.notes), header, rows)


def quantize(
    source: Location, destination: Location, *, bits: int, progress: Progress | None = None
) -> QuantizeReport:
    """Copy with the tables quantized to 8, 4 or 2 `bits` for serving, and without optimizer state."""
    if bits not in (8, 4, 2):
        raise UsageError(f"bits must be 8, 4 or 2, not {bits!r:.80}")
    original = _Original(source, destination, weights_only=True)
    total = 0
    for stored in original.entries():
        _check_quantizable(stored.entry)
        if stored.entry.decoded_bytes > SUSPECT_BYTES:
            stored.values().probe()
        total += stored.entry.decoded_bytes
    meter, tables = Meter(progress, total), []
    with Builder(
        destination, original.run, state=original.state, expected=original.names, meter=meter
    ) as builder:
        for stored in original.entries():
            if isinstance(stored.entry, TableEntry):
                tables.append(_write_quantized(builder, stored, int(bits), meter))
            else:
                builder.write(stored.entry, stored.arrays())
    return QuantizeReport(tables, [] if tables else [Note(original.tree.store.location, _NO_TABLE)])


def _check_quantizable(entry: Entry) -> None:
    if entry.bits:
        raise UsageError(f"it is already {entry.bits}-bit; quantize the original", table=entry.key)
    if isinstance(entry, TableEntry) and (entry.dtype not in dtypes.FLOATS or not entry.shape[1]):
        raise UnsupportedError(f"cannot quantize rows of {entry.shape[1]} {entry.dtype}", table=entry.key)


def _write_quantized(builder: Builder, stored: StoredEntry, bits: int, meter: Meter) -> TableLoss:
    entry, loss = replace(stored.entry, dtype="float32", bits=bits), _Loss(bits)
    if entry.shape[1] > WIDE_ROW:
        codes = _WideCodes(stored.values(), loss, entry.key, meter)
        per_row = {"scale": InMemory(codes.scale, "float16"), "bias": InMemory(codes.bias, "float16")}
        builder.write(entry, {"codes": codes, **per_row, **stored.id_arrays()})
    else:
        with builder.appending(entry, builder.reserve(entry)) as append:
            for start, values in _blocks(stored.values(), meter):
                parts = quantized.quantize(values, bits)
                _check_kept(quantized.lost_rows(*parts[1:]), start, entry.key)
                for name, part in zip(quantized.PARTS, parts, strict=True):
                    append(name, part)
                loss.add(values, *parts)
            for name, source in stored.id_arrays().items():
                for _, values in _blocks(source, meter):
                    append(name, values)
    return TableLoss(entry.key, stored.entry.decoded_bytes, entry.decoded_bytes, loss.largest, loss.relative)


class _Loss:
    def __init__(self, bits: int) -> None:
        self.bits, self.largest = bits, 0.0
        self._squared_error = self._squared_values = 0.0
        self._lock = threading.Lock()

    def add(self, values: NDArray, codes: NDArray, scale: NDArray, bias: NDArray) -> None:
        error = quantized.dequantize(codes, scale, bias, self.bits, values.shape[1])
        error -= values
        with self._lock:
            self.largest = max(self.largest, float(np.abs(error).max()))
            self._squared_error += float(np.einsum("ij,ij->i", error, error).sum(dtype=np.float64))
            self._squared_values += float(np.square(values, dtype=np.float32).sum(dtype=np.float64))

    @property
    def relative(self) -> float:
        return math.sqrt(self._squared_error / self._squared_values) if self._squared_values else 0.0


class _WideCodes(ArraySource):
    """The codes of rows too wide to hold. A first pass finds the range of each row."""

    def __init__(self, values: ArraySource, loss: _Loss, key: str, meter: Meter) -> None:
        self._values, self._loss, self._per_byte = values, loss, 8 // loss.bits
        self.shape, self.dtype = (values.shape[0], ceil_div(values.width, self._per_byte)), "uint8"
        ranges = []
        for row in range(values.shape[0]):
            blocks = map(self._read_values, column_blocks(values.whole.with_rows(row, row + 1)))
            ends = np.array([(block.min(), block.max()) for block in blocks])
            ranges.append([ends.min(), ends.max()] * 2)
            meter.advance(values.width * values.itemsize - self.width)
        self._ranges = np.array(ranges, np.float32).reshape(-1, 4)
        _, self.scale, self.bias = quantized.quantize(self._ranges, loss.bits)
        _check_kept(quantized.lost_rows(self.scale, self.bias), 0, key)

    def _read_values(self, box: Box) -> NDArray:
        return dtypes.to_readable(self._values.read(box), self._values.dtype).astype(np.float32, copy=False)

    def read(self, box: Box) -> NDArray:
        columns = Box(
            (box.offsets[0], box.offsets[1] * self._per_byte), (box.sizes[0], box.sizes[1] * self._per_byte)
        )
        values = self._read_values(columns.overlap(self._values.whole))
        # With the ends of its row in front, which fill whole bytes, a block gets that row's scale and bias.
        codes, scale, bias = quantized.quantize(
            np.hstack([self._ranges[slice(*box.rows)], values]), self._loss.bits
        )
        codes = codes[:, 4 // self._per_byte :]
        self._loss.add(values, codes, scale, bias)
        return codes


def _blocks(source: ArraySource, meter: Meter) -> Iterator[tuple[int, NDArray]]:
    for slab in whole_row_slabs(source, BATCH_BYTES // 2):
        yield slab.offsets[0], read_rows(source, *slab.rows)
        meter.advance(slab.volume * source.itemsize)


def _check_kept(lost: NDArray, start: int, key: str) -> None:
    if lost.any():
        row = start + int(lost.argmax())
        held = "NaN, an infinity, or values too large for the encoding's float16 scale and bias"
        raise UnsupportedError(f"a row holds {held}", table=key, rows=(row, row + 1))
