"""`write` and `Writer`."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from embzarr.array.source import ArraySource
from embzarr.array.spool import Spool
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.bases import named_as_base, open_as_base
from embzarr.checkpoint.builder import Builder, Encoding, check_entry
from embzarr.checkpoint.deltas import Version, cut_down, version_in
from embzarr.checkpoint.given import (
    OptimizerState,
    UserArray,
    block_of,
    built_ids,
    check_optimizer,
    for_blocks,
    optimizer_record,
    table_entry,
    with_optimizer,
    with_rows_named,
)
from embzarr.checkpoint.given_state import GivenState
from embzarr.checkpoint.pairing import ids_by_key
from embzarr.checkpoint.parts import Part, Receipt, SplitTable, write_lazy
from embzarr.checkpoint.reader import Optimizer, Table
from embzarr.checkpoint.work import Work
from embzarr.errors import UsageError
from embzarr.format import dtypes, quantized
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry, Sharding, TableEntry, wrong_followers
from embzarr.format.names import short_name
from embzarr.format.root import RunRecord, check_step
from embzarr.format.tagged import check_text
from embzarr.messages import listed
from embzarr.storage import Location, open_store


class TableStream:
    """Made by `Writer.stream_table`."""

    def __init__(
        self,
        builder: Builder,
        entry: TableEntry,
        others: Mapping[str, ArraySource],
        optimizer: OptimizerState | None,
    ) -> None:
        self._builder, self._others, self._optimizer = builder, others, optimizer
        self._entry: Entry = entry
        self._bare = entry
        self._append: Callable[[str, NDArray], None] | None = None
        self._open = ExitStack()
        self._rows = 0
        self._folder = builder.reserve(entry)

    def append(self, weight: Any, /, **state: Any) -> None:
        """Add the next rows, with the same rows of each optimizer slot as keyword arguments."""
        key, rows = self._bare.key, self._bare.shape[0]
        entry, sources = block_of(self._bare, weight, self._optimizer, state)
        count = sources[entry.value_path].shape[0]
        if self._rows + count > rows:
            raise UsageError(f"more than the declared {rows} rows were appended", table=key)
        if self._append and entry.optimizer != self._entry.optimizer:
            raise UsageError("every append must bring the same slots, widths and types", table=key)
        append = self._append or self._begin(entry)
        self._copy(sources, append)
        self._rows += count

    def _copy(self, sources: Mapping[str, ArraySource], append: Callable[[str, NDArray], None]) -> None:
        with self._builder.writing():
            for name, source in sources.items():
                for slab in source.slabs(source.whole, BATCH_BYTES):
                    append(name, source.read(slab))

    def _begin(self, entry: Entry) -> Callable[[str, NDArray], None]:
        check_entry(entry)
        self._entry = entry
        self._append = self._open.enter_context(self._builder.appending(entry, self._folder))
        self._copy(self._others, self._append)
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


def _by_table(given: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        message = f"{what}= must be a dict from a table's key to its {what}, not {type(given).__name__}"
        raise UsageError(message)
    return given or {}


def _check_taken(names: Iterable[str], taken: Container[str], what: str) -> None:
    if unused := [name for name in names if name not in taken]:
        raise UsageError(f"{what}= has {listed(unused)}, but no table took them")


def _put(builder: Builder, entry: Entry, sources: Mapping[str, ArraySource]) -> None:
    is_lazy = any(isinstance(each, UserArray) and each.lazy is not None for each in sources.values())
    if isinstance(entry, TableEntry) and is_lazy:
        write_lazy(builder, entry, sources)
    else:
        builder.write(entry, sources)


def _as_stored(entry: TableEntry, weight: Any) -> tuple[TableEntry, dict[str, ArraySource]]:
    """A quantized `Table` keeps its codes."""
    stored = weight.__embzarr_entry__() if isinstance(weight, Table) else None
    if not stored or not stored.entry.bits or entry.optimizer:
        return entry, {}
    return replace(entry, bits=stored.entry.bits), {path: stored.array(path) for path in quantized.PARTS}


def write(
    path: Location,
    tables: Mapping[str, Any],
    *,
    ids: Mapping[str, Any] | None = None,
    columns: Mapping[str, Mapping[str, Any]] | None = None,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    chunk_bytes: int | None = None,
    discard_incomplete: bool = False,
) -> None:
    """Write 2-D sliceable arrays as the tables of a new checkpoint.

    `ids` has, for any of the tables, the id of each row: all strings or all integers, and no two alike. None
    marks a spare row, which has no id, and rows after the last id are spare too. `columns` has, for any of
    the tables, named arrays with a value for each row. A `Table` keeps its own ids and columns unless others
    are given.

    `compression` is None, "zstd" or "blosc". `chunk_bytes` is the least that is read to get one row, 16 KiB
    by default. On an object store, `discard_incomplete` asserts that whoever left an unfinished save at
    `path` is dead.
    """
    if not isinstance(tables, Mapping):
        raise UsageError(f"tables must be a dict from key to array, not {type(tables).__name__}")
    names = [(TABLES, short_name(check_text(key, "a table's key"))) for key in tables]
    run, spool = RunRecord.checked(step, metadata), Spool(open_store(path).scratch_folder)
    weights = {key: UserArray(weight, key) for key, weight in tables.items()}
    bare = [table_entry(key, weight.entry_shape, weight.dtype, ()) for key, weight in weights.items()]
    ids, columns = ids_by_key(_by_table(ids, "ids"), bare), ids_by_key(_by_table(columns, "columns"), bare)
    _check_taken(ids, tables, "ids")
    _check_taken(columns, tables, "columns")
    entries = [with_rows_named(e, tables[e.key], ids.get(e.key), columns.get(e.key), spool) for e in bare]
    work, encoding = Work(open_store(path), None, discard_incomplete), Encoding(compression, chunk_bytes)
    with Builder(work, run, encoding=encoding, expected=names) as builder:
        for entry, others in entries:
            entry, codes = _as_stored(entry, tables[entry.key])
            _put(builder, entry, {"weight": weights[entry.key], **others, **codes})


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
        base: Location | None = None,
        state: Mapping[str, Any] | None = None,
        rank_state: Mapping[str, Sequence[Any]] | None = None,
        extra_state: Mapping[str, Any] | None = None,
    ) -> None:
        """The first options are as for `write`. `ids` may also be given with each table.

        With `base`, `add_table` and `add_dense` store only what differs from that checkpoint. `state`,
        `rank_state` and `extra_state` take what a `Checkpoint` has under those names.
        """
        store = open_store(path)
        self._spool = Spool(store.scratch_folder)
        self._ids = {name: built_ids(each, name, self._spool) for name, each in _by_table(ids, "ids").items()}
        self._takers: dict[str, str] = {}
        """The key of the table that each name in `ids=` went to."""
        self._state = GivenState(state, rank_state, extra_state)
        self._base = None if base is None else open_as_base(open_store(base))
        self._builder = Builder(
            Work(store, None, discard_incomplete),
            RunRecord.checked(step, metadata, self._state.extra_state),
            state=self._state.manifest,
            encoding=Encoding(compression, chunk_bytes),
        )
        if self._base:
            self._builder.base = named_as_base(self._base, store)
        self._splits: dict[str, SplitTable] = {}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self._open.enter_context(self._builder)
        self._open.push(self._finish)
        return self

    def _finish(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            return
        _check_taken(self._ids, self._takers, "ids")
        for table in self._splits.values():
            table.finish(self._spool)
        axes = self._builder.axes
        for entry, source in self._state.entries:
            follows = entry.follows if entry.follows in axes else None
            self._write(replace(entry, follows=follows), {entry.value_path: source})
        for key, error in wrong_followers(axes):
            raise UsageError(error.message, rule=error.rule, table=key)
        self._builder.check_base()

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def add_table(
        self,
        key: str,
        weight: Any,
        *,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
        optimizer: OptimizerState | Optimizer | None = None,
        features: Sequence[str] = (),
        aliases: Sequence[str] = (),
        follows: str | None = None,
        pooling: str | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        """Write a whole table. `weight` and the optimizer's state are read a slice at a time.

        Each option takes what a `Table` has under its name. A `Table` given as the weight brings its own
        ids, columns and encoding.
        """
        source = UserArray(weight, key)
        entry = table_entry(key, source.entry_shape, source.dtype, features)
        if not isinstance(sharding, Sharding | None):
            raise UsageError(f"sharding must be a table's, not {type(sharding).__name__}", table=key)
        entry = replace(entry, pooling=pooling, sharding=sharding or entry.sharding)
        entry, others = with_rows_named(entry, weight, self._ids_for(entry, ids), columns, self._spool)
        entry, codes = _as_stored(entry, None if optimizer else weight)
        self._add(entry, others | codes, source, optimizer, aliases, follows)

    def add_dense(
        self,
        key: str,
        value: Any,
        *,
        optimizer: OptimizerState | Optimizer | None = None,
        aliases: Sequence[str] = (),
        follows: str | None = None,
    ) -> None:
        """Write a parameter or buffer of any rank."""
        source = UserArray(value, check_text(key, "a key"))
        entry = Entry(key=key, shape=source.entry_shape, dtype=source.dtype)
        self._add(entry, {}, source, optimizer, aliases, follows)

    def stream_table(
        self,
        key: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
        optimizer: OptimizerState | Optimizer | None = None,
        features: Sequence[str] = (),
    ) -> TableStream:
        """Begin a table whose rows, and their optimizer state, will be appended in order."""
        state = for_blocks(optimizer, key)
        stream = TableStream(self._builder, *self._begun(key, shape, dtype, ids, columns, features), state)
        self._open.push(stream.__exit__)
        return stream

    def split_table(
        self,
        key: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        parts: int,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
        optimizer: OptimizerState | Optimizer | None = None,
        features: Sequence[str] = (),
    ) -> list[Part]:
        """Begin a table that is written in `parts`, by any processes that see the path.

        Each part pickles. Give its `write` the values of its `rows`, and give what that returns to `collect`.
        """
        state = for_blocks(optimizer, key)
        if not check_step(parts, "parts"):
            raise UsageError("parts must be at least 1", table=key)
        entry, others = self._begun(key, shape, dtype, ids, columns, features)
        table = self._splits[key] = SplitTable(self._builder, entry, others, state, parts)
        return table.parts

    def collect(self, receipts: Iterable[Receipt]) -> None:
        """Take what the parts' `write` returned, in any order and in any number of calls."""
        with self._builder.writing():
            for receipt in receipts:
                if not isinstance(receipt, Receipt):
                    raise UsageError(
                        f"collect() takes what a part's write() returns, not {type(receipt).__name__}"
                    )
                if receipt.save_id != self._builder.work.origin.save_id:
                    raise UsageError(
                        f"part {receipt.number} is stale: it is of another writer", table=receipt.entry.key
                    )
                self._splits[receipt.entry.key].add(receipt, self._spool)

    def _begun(
        self, key: str, shape: Sequence[int], dtype: Any, ids: Any, columns: Any, features: Sequence[str]
    ) -> tuple[TableEntry, dict[str, ArraySource]]:
        lengths = tuple(check_step(length, "a length") or 0 for length in shape)
        entry = table_entry(key, lengths, dtypes.logical_name(dtype, key), features)
        return with_rows_named(entry, None, self._ids_for(entry, ids), columns, self._spool)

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
        others: Mapping[str, ArraySource],
        value: UserArray,
        optimizer: OptimizerState | Optimizer | None,
        aliases: Sequence[str],
        follows: str | None,
    ) -> None:
        check_optimizer(optimizer, entry.key)
        given = [aliases] if isinstance(aliases, str) else aliases
        names = tuple(check_text(each, "an alias") for each in given)
        entry, sources = with_optimizer(replace(entry, aliases=names, follows=follows), value, optimizer)
        is_extended = entry.has_extended_state or entry.key in self._state.extended
        self._write(replace(entry, has_extended_state=is_extended), {**sources, **others})

    def _write(self, entry: Entry, sources: Mapping[str, ArraySource]) -> None:
        if theirs := version_in(self._base, entry):
            check_entry(entry)
            self._builder.write(*cut_down(Version(entry, sources), theirs))
        else:
            _put(self._builder, entry, sources)
