"""`archive` and `quantize`: write a new checkpoint from an old one, which never changes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from embzarr.array.source import (
    BUSY_THREADS,
    SUSPECT_BYTES,
    WIDE_ROW,
    InMemory,
    whole_row_slabs,
)
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.display import as_html
from embzarr.errors import InvalidCheckpointError, UnsupportedError, UsageError, raise_first
from embzarr.format import dtypes, quantized
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.format.entries import OPTIMIZER_PREFIX, Entry, TableEntry
from embzarr.format.root import Listing, RunRecord
from embzarr.format.rules import Rule
from embzarr.format.state import MODEL, STATE_DICT, JobState
from embzarr.messages import Note
from embzarr.parallel import Meter, Progress, run_tasks
from embzarr.rewrite.checked_copy import Copier, WrittenTree
from embzarr.rewrite.quantizer import Encoder, WideCodes
from embzarr.storage import Location, open_store
from embzarr.storage.base import Draft, Store

CHECKSUMS = "SHA256SUMS"
_ARCHIVE_PASSES = 3  # verify the source, copy it, read the copy back
_MODEL_STATE = (MODEL, STATE_DICT)
"""The state that belongs to the weights: what modules keep beside them, and their own keys for them."""
_NO_TABLE = (
    "it has no table, so nothing was quantized; embzarr.torchrec saves a bare nn.Embedding or "
    "nn.EmbeddingBag as a dense entry, whereas embzarr.torch saves it as a table"
)


class _Original:
    """The part of a checkpoint that a rewrite keeps."""

    def __init__(
        self, source: Location, destination: Location, weights_only: bool, discard_state: bool = False
    ) -> None:
        self.tree = open_with_hints(open_store(source))
        if self.tree.root.is_newer:
            message = f"the source has format {self.tree.root.version}, whose new fields a rewrite would drop"
            raise UnsupportedError(f"{message}; upgrade embzarr", rule=Rule.REWRITE_MINOR)
        run = self.tree.run()
        for tree in [self.tree, self.tree.base] if run.base else [self.tree]:
            if f"{open_store(destination).location}/".startswith(f"{tree.store.location}/"):
                raise UsageError("the destination must lie outside the source, which never changes")
        self.run = RunRecord(run.step, run.metadata, run.extra_state, run_id=run.run_id, source=run.origin)
        self._weights_only, self._listings = weights_only or discard_state, self.tree.listings()
        if self._weights_only:
            self._listings = [each for each in self._listings if not each.key.startswith(OPTIMIZER_PREFIX)]
            self.state, in_state = (JobState(), []) if discard_state else self._model_state()
        else:
            self.state, in_state = self.tree.state()
        self._listings += in_state
        self.names = [(listing.section, listing.name) for listing in self._listings]

    def _model_state(self) -> tuple[JobState, list[Listing]]:
        try:
            state, listings = self.tree.state()
        except InvalidCheckpointError as error:
            error.message += (
                "; a part of the model, such as modules' extra state, may be in it. To copy the weights "
                "without that, archive with --discard-state (discard_state=True in Python)"
            )
            raise
        kept = replace(
            state,
            values={name: value for name, value in state.values.items() if name in _MODEL_STATE},
            rank_values={name: value for name, value in state.rank_values.items() if name in _MODEL_STATE},
        )
        keys = {key for name in kept.names for key in kept.keys_of(name)}
        return kept, [each for each in listings if each.key in keys]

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
            if self._weights_only:
                stored = stored.with_entry(replace(stored.entry, optimizer=None, has_extended_state=False))
            yield stored


def archive(
    source: Location,
    destination: Location,
    *,
    weights_only: bool = False,
    discard_state: bool = False,
    compression: str | None = "zstd",
    chunk_bytes: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Copy into a canonical form that can be checked and read without embzarr.

    `weights_only` leaves out optimizer and job state, even if that is damaged. `discard_state` also leaves
    out the part of the model that is stored with the job's state, such as tensors in modules' extra state.
    `chunk_bytes` is as for `write`. Returns the report on the archive, which is committed only after it has
    been read back.
    """
    original = _Original(source, destination, weights_only, discard_state)
    meter = Meter(progress, _ARCHIVE_PASSES * sum(each.entry.decoded_bytes for each in original.entries()))
    copier, reports = Copier(), []

    def finish(draft: Draft, root: bytes) -> None:
        written = WrittenTree(draft, root, copier.read_back)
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
        entries = ((stored.entry, stored.arrays()) for stored in original.entries())
        builder.write_all(entries, _copying_threads(original.tree.store, open_store(destination)))
    return reports[0]


def _copying_threads(*stores: Store) -> int:
    """One for each core and one to wait for the disk. More only help where they wait for a network."""
    return max([BUSY_THREADS + 1, *(store.threads for store in stores if store.threads_for_small_io > 1)])


def _add_documents(draft: Draft, written: Tree, root: bytes) -> None:
    sums = {MANIFEST_NAME: digest(root)} | {file.path: file.sha256 for file in written.files()}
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
    encoder = Encoder(stored.values(), bits, entry.key, meter)
    if entry.shape[1] > WIDE_ROW:
        codes = WideCodes(encoder)
        per_row = {"scale": InMemory(codes.scale, "float16"), "bias": InMemory(codes.bias, "float16")}
        builder.write(entry, {"codes": codes, **per_row, **stored.id_arrays()})
    else:
        with (
            builder.appending(entry, builder.reserve(entry)) as append,
            closing(encoder.encoded()) as encoded,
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
