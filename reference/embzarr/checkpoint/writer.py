"""Write a checkpoint from one process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from embzarr.array.source import ArraySource
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.arguments import (
    OptimizerState,
    UserArray,
    check_ids_taken,
    check_optimizer,
    indexed_by_name,
    optimizer_record,
    table_entry,
    with_ids,
    with_optimizer,
)
from embzarr.checkpoint.builder import Builder, check_entry
from embzarr.checkpoint.pairing import ids_by_key
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry, TableEntry
from embzarr.format.names import short_name
from embzarr.format.root import RunRecord, check_step
from embzarr.format.tagged import check_text
from embzarr.storage import Location


class TableStream:
    """Made by `Writer.stream_table`."""

    def __init__(
        self,
        builder: Builder,
        entry: TableEntry,
        id_arrays: Mapping[str, ArraySource],
        optimizer: OptimizerState | None,
    ) -> None:
        self._builder, self._id_arrays, self._optimizer = builder, id_arrays, optimizer
        self._entry: Entry = entry
        self._bare = entry
        self._append: Callable[[str, NDArray], None] | None = None
        self._open = ExitStack()
        self._rows = 0
        self._folder = builder.reserve(entry)

    def append(self, weight: Any, /, **state: Any) -> None:
        """Add the next rows, with the same rows of each optimizer slot as keyword arguments."""
        key, (rows, columns) = self._bare.key, self._bare.shape
        block = UserArray(weight, key)
        if len(block.entry_shape) != 2 or (block.entry_shape[1], block.dtype) != (columns, self._bare.dtype):
            message = (
                f"expected rows of {columns} {self._bare.dtype} values, got {block.entry_shape} {block.dtype}"
            )
            raise UsageError(message, table=key)
        if self._rows + block.entry_shape[0] > rows:
            raise UsageError(f"more than the declared {rows} rows were appended", table=key)
        if state and not self._optimizer:
            raise UsageError("optimizer state needs optimizer= in stream_table", table=key)
        optimizer = self._optimizer and replace(self._optimizer, state=state)
        entry, sources = with_optimizer(self._bare, block, optimizer, rows)
        if self._append and entry.optimizer != self._entry.optimizer:
            raise UsageError("every append must bring the same slots, widths and types", table=key)
        append = self._append or self._begin(entry)
        self._copy(sources, append)
        self._rows += block.shape[0]

    def _copy(self, sources: Mapping[str, ArraySource], append: Callable[[str, NDArray], None]) -> None:
        with self._builder.writing():
            for name, source in sources.items():
                for slab in source.slabs(source.whole, BATCH_BYTES):
                    append(name, source.read(slab))

    def _begin(self, entry: Entry) -> Callable[[str, NDArray], None]:
        check_entry(entry)
        self._entry = entry
        self._append = self._open.enter_context(self._builder.appending(entry, self._folder))
        self._copy(self._id_arrays, self._append)
        return self._append

    def __exit__(self, *failure: Any) -> None:
        """`Writer` calls this when its own block ends."""
        if failure[0]:
            self._open.__exit__(*failure)
            return
        with self._open, self._builder.writing():
            key, rows = self._bare.key, self._bare.shape[0]
            if self._rows != rows:
                raise UsageError(f"only {self._rows} of the declared {rows} rows were appended", table=key)
            if not self._append:
                record = optimizer_record(self._optimizer, {}) if self._optimizer else None
                self._begin(replace(self._bare, optimizer=record))


def write(
    path: Location,
    tables: Mapping[str, Any],
    *,
    ids: Mapping[str, Any] | None = None,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    chunk_bytes: int | None = None,
    discard_incomplete: bool = False,
) -> None:
    """Write 2-D sliceable arrays as the tables of a new checkpoint.

    `ids` has, for any of the tables, the id of each row: all strings or all integers, and no two alike. None
    marks a spare row, which has no id, and rows after the last id are spare too. A `Table` keeps its own ids
    unless others are given.

    `compression` is None, "zstd" or "blosc". `chunk_bytes` is the least that is read to get one row, 16 KiB
    by default. On an object store, `discard_incomplete` asserts that whoever left an unfinished save at
    `path` is dead.
    """
    if not isinstance(tables, Mapping):
        raise UsageError(f"tables must be a dict from key to array, not {type(tables).__name__}")
    names = [(TABLES, short_name(check_text(key, "a table's key"))) for key in tables]
    run, named_ids = RunRecord.checked(step, metadata), indexed_by_name(ids)
    weights = {key: UserArray(weight, key) for key, weight in tables.items()}
    bare = [table_entry(key, weight.entry_shape, weight.dtype, ()) for key, weight in weights.items()]
    given = ids_by_key(named_ids, bare)
    check_ids_taken(given, tables)
    entries = [with_ids(entry, given.get(entry.key), tables[entry.key]) for entry in bare]
    with Builder(
        path,
        run,
        compression=compression,
        chunk_bytes=chunk_bytes,
        expected=names,
        discard_incomplete=discard_incomplete,
    ) as builder:
        for entry, id_arrays in entries:
            builder.write(entry, {"weight": weights[entry.key], **id_arrays})


class Writer:
    """Writes a checkpoint piece by piece. Leaving the `with` block commits it; an exception discards it."""

    def __init__(
        self,
        path: Location,
        *,
        ids: Mapping[str, Any] | None = None,
        step: int | None = None,
        metadata: Mapping[Any, Any] | None = None,
        compression: str | None = None,
        chunk_bytes: int | None = None,
        discard_incomplete: bool = False,
    ) -> None:
        """The options are as for `write`. `ids` may also be given with each table."""
        self._ids = indexed_by_name(ids)
        self._takers: dict[str, str] = {}
        """The key of the table that each name in `ids=` went to."""
        self._builder = Builder(
            path,
            RunRecord.checked(step, metadata),
            compression=compression,
            chunk_bytes=chunk_bytes,
            discard_incomplete=discard_incomplete,
        )
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self._open.enter_context(self._builder)
        self._open.push(self._check_ids_taken)
        return self

    def _check_ids_taken(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure:
            check_ids_taken(self._ids, self._takers)

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def add_table(
        self,
        key: str,
        weight: Any,
        *,
        ids: Any = None,
        optimizer: OptimizerState | None = None,
        features: Sequence[str] = (),
    ) -> None:
        """Write a whole table. `weight` and the optimizer's state are read a slice at a time."""
        source = UserArray(weight, key)
        entry = table_entry(key, source.entry_shape, source.dtype, features)
        self._add(*with_ids(entry, self._ids_for(entry, ids), weight), source, optimizer)

    def add_dense(self, key: str, value: Any, *, optimizer: OptimizerState | None = None) -> None:
        """Write a parameter or buffer of any rank."""
        source = UserArray(value, check_text(key, "a key"))
        self._add(Entry(key=key, shape=source.entry_shape, dtype=source.dtype), {}, source, optimizer)

    def stream_table(
        self,
        key: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        ids: Any = None,
        optimizer: OptimizerState | None = None,
        features: Sequence[str] = (),
    ) -> TableStream:
        """Begin a table whose rows, and their optimizer state, will be appended in order."""
        check_optimizer(optimizer, key)
        if optimizer and optimizer.state:
            raise UsageError("give a streamed table's optimizer state to append(), with its rows", table=key)
        lengths = tuple(check_step(length, "a length") or 0 for length in shape)
        entry = table_entry(key, lengths, dtypes.logical_name(dtype, key), features)
        stream = TableStream(self._builder, *with_ids(entry, self._ids_for(entry, ids)), optimizer)
        self._open.push(stream.__exit__)
        return stream

    def _ids_for(self, entry: TableEntry, own: Any) -> Any:
        """`own` came with the table. Later tables are unknown, so a name goes to the first that it fits."""
        name = entry.key if entry.key in self._ids else entry.name
        if name not in self._ids:
            return own
        if own is not None:
            raise UsageError("its ids are given twice, to the writer and with the table", table=entry.key)
        if (taker := self._takers.setdefault(name, entry.key)) != entry.key:
            raise UsageError(
                f"ids= names {name!r}, which fits both {taker!r} and {entry.key!r}; use full keys"
            )
        return self._ids[name]

    def _add(
        self,
        entry: Entry,
        id_arrays: Mapping[str, ArraySource],
        value: UserArray,
        optimizer: OptimizerState | None,
    ) -> None:
        check_optimizer(optimizer, entry.key)
        entry, sources = with_optimizer(entry, value, optimizer)
        self._builder.write(entry, {**sources, **id_arrays})
