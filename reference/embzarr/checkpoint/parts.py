"""A table that is written in parts, by other processes or from the blocks of a Dask array."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource, RowSlice
from embzarr.array.spool import Spool
from embzarr.array.writer import ArrayPlan, write_file
from embzarr.checkpoint.builder import Builder, Done, Encoding, check_entry
from embzarr.checkpoint.given import OptimizerState, UserArray, block_of, optimizer_record, with_columns
from embzarr.checkpoint.tasks import ChunkFiles
from embzarr.errors import InvalidCheckpointError, UsageError
from embzarr.format import dtypes
from embzarr.format.entries import Entry, FirstAxis, TableEntry
from embzarr.format.geometry import Box, ceil_div
from embzarr.format.grid import FILE_BYTES, part_grid, part_height
from embzarr.messages import import_extra, listed
from embzarr.parallel import run_tasks
from embzarr.rows.given_ids import check_count
from embzarr.rows.id_index import build_ids, in_batches
from embzarr.storage.base import Draft


class _Layout(NamedTuple):
    """All that it takes to write any part of one table."""

    draft: Draft
    path: str
    height: int
    row_bytes: int
    encoding: Encoding

    @classmethod
    def of(cls, builder: Builder, table: Entry, folder: str, parts: int) -> "_Layout":
        row_bytes = max(1, table.shape[1] * dtypes.stored(table.dtype).itemsize)
        height = part_height(table.shape[0], parts, row_bytes)
        # A copy syncs its own files, so parts may be written on any threads.
        draft = pickle.loads(pickle.dumps(builder.work.draft))
        return cls(draft, f"{table.section}/{folder}", height, row_bytes, builder.encoding)

    def plan(self, entry: Entry, name: str) -> ArrayPlan:
        spec = entry.arrays[name]
        itemsize = dtypes.stored(spec.dtype).itemsize
        grid = part_grid(spec.shape, itemsize, self.height, self.row_bytes, self.encoding.chunk_bytes)
        return ArrayPlan(f"{self.path}/{name}", spec, grid, self.encoding.compression)

    def write(self, plan: ArrayPlan, start: int, block: ArraySource) -> ChunkFiles:
        """`block` has the rows from `start` on."""
        self.draft.check_is_open()
        files = plan.grid.files_touching(Box.whole(plan.grid.shape).with_rows(start, start + block.shape[0]))
        source = RowSlice(block, -start, plan.grid.shape[0])
        return {(plan.path, file): write_file(self.draft, plan, file, source) for file in files}


@dataclass(frozen=True, repr=False)
class Receipt:
    """What a part has written."""

    save_id: str
    number: int
    entry: Entry
    files: ChunkFiles
    ids: Any

    def __repr__(self) -> str:
        return f"<the receipt of part {self.number} of {self.entry.key!r}>"


class Part:
    """Some rows of a table. Made by `Writer.split_table`."""

    def __init__(
        self, save_id: str, number: int, table: TableEntry, optimizer: OptimizerState | None, layout: _Layout
    ) -> None:
        self._save_id, self._number, self._table = save_id, number, table
        self._optimizer, self._layout = optimizer, layout
        self.rows = range(table.shape[0])[number * layout.height : (number + 1) * layout.height]
        """Its rows of the table. The last parts may have fewer than the others, or none."""

    def write(
        self, weight: Any, /, *, ids: Any = None, columns: Mapping[str, Any] | None = None, **state: Any
    ) -> Receipt:
        """Write these rows, with their `ids` and `columns`, and each optimizer slot as a keyword argument.

        Writing the same values again does no harm, so a task may be retried.
        """
        table, count = self._table, len(self.rows)
        if ids is not None and table.row_space.has_ids:
            raise UsageError("its ids are given twice, with the table and with a part", table=table.key)
        if ids is not None:
            check_count(ids, None, table.key)
        table, sources = with_columns(table, columns or {}, count)
        entry, arrays = block_of(table, weight, self._optimizer, state)
        lengths = {"rows": arrays[entry.value_path].shape[0], "ids": count if ids is None else len(ids)}
        for what, length in lengths.items():
            if length != count:
                message = f"part {self._number} has {count:,} rows, but was given {length:,} {what}"
                raise UsageError(message, table=table.key)
        check_entry(entry)
        files: ChunkFiles = {}
        for name, block in (sources | arrays).items():
            files |= self._layout.write(self._layout.plan(entry, name), self.rows.start, block)
        return Receipt(self._save_id, self._number, entry, files, ids)

    def __repr__(self) -> str:
        return f"<embzarr part {self._number} of {self._table.key!r}: {self.rows}>"


class SplitTable:
    """The writer's side of a table in parts: it gathers their receipts, and then writes the rest."""

    def __init__(
        self,
        builder: Builder,
        table: TableEntry,
        others: Mapping[str, ArraySource],
        optimizer: OptimizerState | None,
        count: int,
    ) -> None:
        """`others` are the arrays that were given whole."""
        self._builder, self._others, self._folder = builder, others, builder.reserve(table)
        self._layout = _Layout.of(builder, table, self._folder, count)
        self._entry: Entry = replace(table, optimizer=optimizer_record(optimizer, {}) if optimizer else None)
        self.parts = [
            Part(builder.work.origin.save_id, n, table, optimizer, self._layout) for n in range(count)
        ]
        self._files: ChunkFiles = {}
        self._ids: dict[int, tuple[int, int] | None] = {}
        """For each part that has come, where the spool has its ids."""
        self._first: int | None = None
        """The number of the first part that came with rows, which all the others must be like."""

    def add(self, receipt: Receipt, spool: Spool) -> None:
        number, key = receipt.number, receipt.entry.key
        if number in self._ids:
            raise UsageError(f"part {number} was collected twice", table=key)
        self._ids[number] = None
        if not self.parts[number].rows:
            return
        first = self._first
        if first is None:
            self._first = number
        elif receipt.entry.arrays != self._entry.arrays or (receipt.ids is None) != (not self._ids[first]):
            message = f"parts {first} and {number} differ in their slots or columns, or only one has ids"
            raise UsageError(message, table=key)
        self._entry = receipt.entry
        self._files |= receipt.files
        if receipt.ids is not None:
            data = np.frombuffer(pickle.dumps(receipt.ids), np.uint8)
            self._ids[number] = spool.append(data), len(data)

    def finish(self, spool: Spool) -> None:
        entry, others = self._entry, dict(self._others)
        missing = [number for number, part in enumerate(self.parts) if part.rows and number not in self._ids]
        if missing:
            message = f"nothing was committed, as these parts were not collected: {listed(missing)}"
            raise UsageError(message, table=entry.key)
        plans = {name: self._layout.plan(entry, name) for name in entry.arrays if name not in others}
        expected = {(plan.path, file) for plan in plans.values() for file in range(plan.grid.file_count)}
        if self._files.keys() - expected:
            raise UsageError("a column is given twice, with the table and with its parts", table=entry.key)
        self._check_files(list(plans.values()))
        if places := [place for _, place in sorted(self._ids.items()) if place]:
            given = (pickle.loads(spool.read(offset, (length,), "uint8").data) for offset, length in places)
            built = build_ids((batch for ids in given for batch in in_batches(ids)), entry.key, spool)
            entry, others = replace(entry, row_space=built.record), others | dict(built.sources)
            self._builder.axes[entry.key] = FirstAxis.of(entry)
        done = Done({name: plan.grid for name, plan in plans.items()}, self._files)
        self._builder.write(entry, others, self._folder, done)

    def _check_files(self, plans: list[ArrayPlan]) -> None:
        """One value of each file shows whether it is still the one that its receipt is for."""
        store = self._builder.work.draft.readable()
        for plan in plans:
            files = range(plan.grid.file_count)
            manifest = plan.manifest([self._files[plan.path, file] for file in files])
            reader = ArrayReader(store, plan.path, manifest)
            corners = (Box(plan.grid.file_box(file).offsets, (1,) * len(plan.grid.shape)) for file in files)
            try:
                run_tasks((partial(reader.read, corner) for corner in corners), store.threads_for_small_io)
            except InvalidCheckpointError as error:
                number = error.rows[0] // self._layout.height if error.rows else 0
                message = f"the receipt of part {number} is stale: its file has been changed or removed since"
                raise UsageError(message, table=self._entry.key, file=error.file) from error


def write_lazy(builder: Builder, entry: TableEntry, sources: Mapping[str, ArraySource]) -> None:
    """One graph writes all of a table's Dask arrays, so each block is computed once, on a Dask worker."""
    dask = import_extra("dask", "dask", "writing a Dask array")
    lazy = {
        name: each
        for name in entry.row_arrays
        if isinstance(each := sources[name], UserArray) and each.lazy is not None
    }
    blocks = max((each.lazy.numblocks[0] for each in lazy.values()), default=1)
    folder = builder.reserve(entry)
    most_parts = ceil_div(entry.decoded_bytes, FILE_BYTES // 8)  # so that no part's files are tiny
    layout = _Layout.of(builder, entry, folder, max(1, min(blocks, most_parts)))
    plans, tasks = {name: layout.plan(entry, name) for name in lazy}, []
    for name, source in lazy.items():
        parts = source.lazy.rechunk((layout.height, *source.lazy.shape[1:])).to_delayed(optimize_graph=False)
        for number, block in enumerate(parts.ravel()):
            write = partial(_write_block, layout, plans[name], number * layout.height, entry.key)
            tasks.append(dask.delayed(write, pure=False)(block))
    with builder.writing():
        files = {place: record for each in dask.compute(*tasks) for place, record in each.items()}
    builder.write(entry, sources, folder, Done({name: plan.grid for name, plan in plans.items()}, files))


def _write_block(layout: _Layout, plan: ArrayPlan, start: int, key: str, values: Any) -> ChunkFiles:
    block = UserArray(values, key, as_column=len(plan.grid.shape) == 2)
    expected = min(layout.height, plan.grid.shape[0] - start), *plan.grid.shape[1:]
    if (block.shape, block.dtype) != (expected, plan.spec.dtype):
        message = (
            f"a block came out as {block.shape} {block.dtype}, where Dask "
            f"promised {expected} {plan.spec.dtype}"
        )
        raise UsageError(message, table=key)
    return layout.write(plan, start, block)
