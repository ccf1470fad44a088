"""`archive` and `quantize`: write a new checkpoint from an old one, which never changes."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import ArrayReader
from embzarr.array.source import (
    BUSY_THREADS,
    SUSPECT_BYTES,
    WIDE_ROW,
    ArraySource,
    InMemory,
    Scratch,
    column_blocks,
    whole_row_slabs,
)
from embzarr.array.writer import BATCH_BYTES, ArrayPlan, write_file
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.display import as_html
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.errors import InvalidCheckpointError, StorageError, UnsupportedError, UsageError, raise_first
from embzarr.format import dtypes, quantized
from embzarr.format.array_manifest import ArrayManifest, FileRecord
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.root import Listing, Run
from embzarr.format.rules import Rule
from embzarr.format.state import MODEL, JobState
from embzarr.messages import Note, warn
from embzarr.parallel import Meter, Progress, R, T, run_tasks
from embzarr.storage import Location, open_store
from embzarr.storage.base import Draft

CHECKSUMS = "SHA256SUMS"
_ARCHIVE_PASSES = 3  # verify the source, copy it, read the copy back
_SLAB_VALUES = 2**19
_MOST_ENCODERS = 8  # one thread writes what they make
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
    chunk_bytes: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Copy into a canonical form that can be checked and read without embzarr.

    `weights_only` leaves out optimizer and job state, even if that is damaged. `chunk_bytes` is as for
    `write`. Returns the report on the archive, which is committed only after it has been read back.
    """
    original = _Original(source, destination, weights_only)
    meter = Meter(progress, _ARCHIVE_PASSES * sum(each.entry.decoded_bytes for each in original.entries()))
    copier, reports = _Copier(), []

    def finish(draft: Draft, root: bytes) -> None:
        written = _Written(draft, root, copier.read_back)
        _add_documents(draft, written, root)
        reports.append(verify_tree(written))
        raise_first(reports[0].problems)

    with Builder(
        destination,
        original.run,
        state=original.state,
        compression=None if compression == "none" else compression,
        expected=original.names,
        meter=meter,
        chunk_bytes=chunk_bytes,
        file_writer=copier.copy,
        before_commit=finish,
    ) as builder:
        original.check(meter)
        builder.write_all((stored.entry, stored.arrays()) for stored in original.entries())
    return reports[0]


class _Copier:
    """Writes each chunk file and reads it back at once. That one pass checks, compares and hashes it."""

    def __init__(self) -> None:
        self.read_back: dict[str, ArrayManifest] = {}
        """By path, with the records of the files that have passed."""
        self._records: dict[str, list[FileRecord]] = {}
        self._scratch, self._lock = Scratch(), threading.Lock()

    def copy(self, draft: Draft, plan: ArrayPlan, file: int, source: ArraySource, meter: Meter) -> FileRecord:
        with self._lock:
            if plan.path not in self._records:
                self._records[plan.path] = [FileRecord(0, "")] * plan.grid.file_count
                self.read_back[plan.path] = plan.manifest(self._records[plan.path])
        records, original = self._records[plan.path], _Checksummed(source, self._scratch)
        records[file] = write_file(draft, plan, file, original, meter)
        reader = ArrayReader(draft.readable(), plan.path, self.read_back[plan.path], key="", root="")
        box, crc, rows_done = plan.grid.file_box(file), 0, 0

        def add(chunks: NDArray) -> None:
            nonlocal crc, rows_done
            padded = self._scratch.array(chunks.shape, chunks.dtype)
            padded[...] = chunks
            rows = padded.reshape(-1, *chunks.shape[2:])
            values = rows[(slice(box.sizes[0] - rows_done), *map(slice, box.sizes[1:]))]
            crc, rows_done = crc32c(byte_view(np.ascontiguousarray(values)), crc), rows_done + len(values)
            meter.advance(values.nbytes)

        records[file] = records[file]._replace(sha256=reader.read_file(file, hashing=True, use=add))
        if crc != original.crc:
            message = "the archive does not read back as the source did"
            raise StorageError(message, file=plan.file_path(file), rows=box.rows)
        return records[file]


class _Checksummed(ArraySource):
    """Keeps the checksum, from before compression, of all that is read. Each read ends the one before."""

    def __init__(self, source: ArraySource, scratch: Scratch) -> None:
        self.shape, self.dtype, self._source, self._scratch = source.shape, source.dtype, source, scratch
        self.crc = 0

    def read(self, box: Box) -> NDArray:
        values = self._scratch.read(self._source, box)
        self.crc = crc32c(byte_view(np.ascontiguousarray(values)), self.crc)
        return values


class _Written(Tree):
    """A draft. An array whose manifest is the one that it was read back with need not be read again."""

    def __init__(self, draft: Draft, root: bytes, read_back: Mapping[str, ArrayManifest]) -> None:
        super().__init__(draft.readable(), root)
        self._read_back = read_back

    def open_arrays(self, arrays: Sequence[tuple[StoredEntry, str]], threads: int = 1) -> None:
        super().open_arrays(arrays, threads)
        for reader in (stored.readers[name] for stored, name in arrays):
            reader.was_read_back = reader.manifest == self._read_back.get(reader.path)


def _add_documents(draft: Draft, written: Tree, root: bytes) -> None:
    sums = {MANIFEST_NAME: digest(root)} | dict(written.files())
    schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
    for path in ["SPEC.md", *schemas]:
        data = bundled(path).read_bytes()
        draft.put(path, data)
        sums[path] = digest(data)
    draft.put(CHECKSUMS, "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode())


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
    entry = replace(stored.entry, dtype="float32", bits=bits)
    encoder = _Encoder(stored.values(), bits, entry.key, meter)
    if entry.shape[1] > WIDE_ROW:
        codes = _WideCodes(encoder)
        per_row = {"scale": InMemory(codes.scale, "float16"), "bias": InMemory(codes.bias, "float16")}
        builder.write(entry, {"codes": codes, **per_row, **stored.id_arrays()})
    else:
        slabs = whole_row_slabs(encoder.source, _SLAB_VALUES * encoder.source.itemsize)
        with (
            builder.appending(entry, builder.reserve(entry)) as append,
            closing(_on_all_cores(encoder.encode, slabs)) as encoded,
        ):
            for parts in encoded:
                for name, part in zip(quantized.PARTS, parts, strict=True):
                    append(name, part)
            for name, source in stored.id_arrays().items():
                for slab in whole_row_slabs(source, BATCH_BYTES):
                    append(name, values := source.read(slab))
                    meter.advance(values.nbytes)
    sizes = stored.entry.decoded_bytes, entry.decoded_bytes
    return TableLoss(entry.key, *sizes, encoder.largest_error, encoder.relative_error)


class _Encoder:
    """Quantizes a table's rows on any thread, and sums up what is lost."""

    def __init__(self, source: ArraySource, bits: int, key: str, meter: Meter) -> None:
        self.source, self.bits, self.key, self.meter = source, bits, key, meter
        self.largest_error = 0.0
        self._squared_error = self._squared_values = Fraction()  # exact, so the threads' order has no effect
        self._stored, self._values, self._work = Scratch(), Scratch(), Scratch()
        self._lock = threading.Lock()

    def read(self, box: Box) -> NDArray:
        """As float32. The values last until this thread's next read."""
        stored = self._stored.read(self.source, box)
        with np.errstate(over="ignore"):
            return dtypes.to_float32(stored, self.source.dtype, self._values.array(box.sizes))

    def encode(self, slab: Box) -> tuple[NDArray, NDArray, NDArray]:
        values = self.read(slab)
        parts = quantized.quantize(values, self.bits, self._work.array(values.shape))
        _check_kept(quantized.lost_rows(*parts[1:]), slab.offsets[0], self.key)
        self.measure(values, *parts)
        self.meter.advance(slab.volume * self.source.itemsize)
        return parts

    def measure(self, values: NDArray, codes: NDArray, scale: NDArray, bias: NDArray) -> None:
        work = self._work.array(values.shape)
        error = quantized.dequantize(codes, scale, bias, self.bits, values.shape[1], work)
        error -= values
        largest, squares = max(error.max(), -error.min()), (_sum_of_squares(error), _sum_of_squares(values))
        with self._lock:
            self.largest_error = max(self.largest_error, float(largest))
            self._squared_error += squares[0]
            self._squared_values += squares[1]

    @property
    def relative_error(self) -> float:
        return math.sqrt(self._squared_error / self._squared_values) if self._squared_values else 0.0


def _sum_of_squares(values: NDArray) -> Fraction:
    """In float32 over short runs only, which keeps the digits."""
    flat = values.reshape(-1)
    runs, rest = flat[: flat.size // 1024 * 1024].reshape(-1, 1024), flat[flat.size // 1024 * 1024 :]
    return Fraction(float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest @ rest))


def _on_all_cores(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with a few results made ahead while the caller uses one."""
    threads = min(BUSY_THREADS, _MOST_ENCODERS)
    with ThreadPoolExecutor(threads, "embzarr-io") as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _WideCodes(ArraySource):
    """The codes of rows too wide to hold. A first pass finds the range of each row."""

    def __init__(self, encoder: _Encoder) -> None:
        self._encoder, self._per_byte, values = encoder, 8 // encoder.bits, encoder.source
        self.shape, self.dtype = (values.shape[0], ceil_div(values.width, self._per_byte)), "uint8"
        ranges = []
        for row in range(values.shape[0]):
            blocks = map(encoder.read, column_blocks(values.whole.with_rows(row, row + 1)))
            ends = np.array([(block.min(), block.max()) for block in blocks])
            ranges.append([ends.min(), ends.max()] * 2)
            encoder.meter.advance(values.width * values.itemsize - self.width)
        self._ranges = np.array(ranges, np.float32).reshape(-1, 4)
        _, self.scale, self.bias = quantized.quantize(self._ranges, encoder.bits)
        _check_kept(quantized.lost_rows(self.scale, self.bias), 0, encoder.key)

    def read(self, box: Box) -> NDArray:
        columns = Box(
            (box.offsets[0], box.offsets[1] * self._per_byte), (box.sizes[0], box.sizes[1] * self._per_byte)
        )
        values = self._encoder.read(columns.overlap(self._encoder.source.whole))
        # With the ends of its row in front, which fill whole bytes, a block gets that row's scale and bias.
        codes, scale, bias = quantized.quantize(
            np.hstack([self._ranges[slice(*box.rows)], values]), self._encoder.bits
        )
        codes = codes[:, 4 // self._per_byte :]
        self._encoder.measure(values, codes, scale, bias)
        return codes


def _check_kept(lost: NDArray, start: int, key: str) -> None:
    if lost.any():
        row = start + int(lost.argmax())
        held = "NaN, an infinity, or values too large for the encoding's float16 scale and bias"
        raise UnsupportedError(f"a row holds {held}", table=key, rows=(row, row + 1))
