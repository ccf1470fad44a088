"""`write` and `Writer`, and the checks of what a user gives them."""

import sys
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from embzarr.array.source import SUSPECT_BYTES, ArraySource
from embzarr.array.spool import Spool
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.builder import Builder, check_entry
from embzarr.checkpoint.indexing import Array
from embzarr.checkpoint.pairing import ids_by_key
from embzarr.checkpoint.reader import Dense, Table
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, TABLES, Entry, Sharding, TableEntry
from embzarr.format.geometry import Box, Shape
from embzarr.format.names import is_safe, short_name
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord, Slot
from embzarr.format.root import RunRecord, check_step
from embzarr.format.rules import Rule
from embzarr.format.tagged import check_text
from embzarr.messages import listed
from embzarr.rows.given_ids import check_count
from embzarr.rows.id_index import BuiltIds, build_ids, in_batches
from embzarr.storage import Location, open_store


class UserArray(ArraySource):
    """Anything with a shape, a dtype and slicing."""

    def __init__(self, values: Any, key: str, as_column: bool = False) -> None:
        """With `as_column`, a 1-D array counts as having one column."""
        if isinstance(values, Table):
            values = values.weight
        elif isinstance(values, Dense):
            values = values.value
        elif not all(hasattr(values, name) for name in ("shape", "dtype", "__getitem__")):
            try:
                values = np.asarray(values)
            except ValueError as error:
                raise UsageError(f"the values are not an array: {error}", table=key) from None
        if np.ma.is_masked(values):
            raise UsageError("the format cannot hold a mask; use .filled()", table=key)
        self._values, self._key, self._ndim = values, key, len(values.shape)
        self._stored = values.__embzarr_source__() if isinstance(values, Array) else None
        if self._stored and values.nbytes > SUSPECT_BYTES:
            self._stored.probe()
        self.entry_shape: Shape = tuple(map(int, values.shape))
        """As an entry records it, which is () for a scalar."""
        if as_column and self._ndim == 1:
            self.entry_shape += (1,)
        self.shape = self.entry_shape or (1,)
        self.dtype = self._stored.dtype if self._stored else dtypes.logical_name(values.dtype, key)
        # Other array types need not be safe to slice from several threads.
        self._lock: Any = nullcontext() if isinstance(values, np.ndarray) else threading.Lock()

    def read(self, box: Box) -> NDArray:
        own = Box(box.offsets[: self._ndim], box.sizes[: self._ndim])
        if self._stored:
            return self._stored.read(own if self._ndim else box).reshape(box.sizes)
        with self._lock:
            block = _to_numpy(self._values[own.within(Box.whole(own.sizes))] if self._ndim else self._values)
        stored = dtypes.stored(self.dtype)
        if self.dtype == "bfloat16" and block.dtype.name in ("bfloat16", "uint16"):
            block = block.view(np.uint16)
        if block.shape != own.sizes or block.dtype.name != stored.name:
            message = f"slicing gave {block.shape} {block.dtype}, where {own.sizes} {self.dtype} was expected"
            raise UsageError(message, table=self._key)
        return block.astype(stored, copy=False).reshape(box.sizes)


def _to_numpy(block: Any) -> NDArray:
    torch = sys.modules.get("torch")  # never imported here: whoever holds a tensor has done that
    if torch and isinstance(block, torch.Tensor):
        block = block.detach().cpu()
        block = block.view(torch.uint16) if block.dtype == torch.bfloat16 else block
        return np.asarray(block.numpy())
    return np.asarray(block)


_OTHER_NAMES = {"learning_rate": "'lr'", "epsilon": "'eps'", "betas": "'beta1' and 'beta2'"}


@dataclass(frozen=True)
class OptimizerState:
    """The optimizer of a table or dense parameter, as given to a `Writer`."""

    kind: str
    """Such as "adagrad"; SPEC.md lists the kinds and their slots."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """A sliceable array per slot. A row-wise slot is [rows] or [rows, k]."""
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    """Such as "lr" and "eps"."""
    step: int | None = None
    """How many updates it has made."""
    column_bounds: Sequence[int] | None = None
    """The k + 1 bounds of the row-wise slots' column blocks. Needed only where k > 1."""

    def __post_init__(self) -> None:
        """Unknown kinds and names are kept as they are, so a near miss would never be restored."""
        kind = check_text(self.kind, "the optimizer's kind")
        if kind not in KINDS and kind.lower() in KINDS:
            raise UsageError(f"the optimizer kind {kind!r} is spelled {kind.lower()!r}")
        for name, value in (("state", self.state), ("hyperparameters", self.hyperparameters)):
            if not isinstance(value, Mapping):
                raise UsageError(f"the optimizer's {name} must be a dict, not {type(value).__name__}")
        for other, ours in _OTHER_NAMES.items() if kind in KINDS else ():
            if other in self.hyperparameters:
                raise UsageError(f"the hyperparameter {other!r} is called {ours}")


def check_optimizer(optimizer: object, key: str) -> None:
    if not isinstance(optimizer, OptimizerState | None):
        message = f"optimizer must be an embzarr.OptimizerState, not {type(optimizer).__name__}"
        raise UsageError(message, table=key)


def table_entry(key: str, shape: Shape, dtype: str, features: Sequence[str]) -> TableEntry:
    if len(shape) != 2:
        raise UsageError(f"a table must have the shape [rows, dim], not {shape}", table=key)
    name = short_name(check_text(key, "a table's key"))
    names = (features,) if isinstance(features, str) else tuple(features)
    return TableEntry(
        key=key, name=name, shape=shape, dtype=dtype, sharding=Sharding.unsharded(shape), features=names
    )


def _built(ids: Any, key: str, spool: Spool) -> BuiltIds:
    if isinstance(ids, BuiltIds):
        return ids
    check_count(ids, None, key)
    return build_ids(in_batches(ids), key, spool)


def _by_table(given: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        message = f"{what}= must be a dict from a table's key to its {what}, not {type(given).__name__}"
        raise UsageError(message)
    return given or {}


def _check_taken(names: Iterable[str], taken: Container[str], what: str) -> None:
    if unused := [name for name in names if name not in taken]:
        raise UsageError(f"{what}= has {listed(unused)}, but no table took them")


def _with_rows(
    entry: TableEntry, weight: Any, ids: Any, columns: Mapping[str, Any] | None, spool: Spool
) -> tuple[TableEntry, dict[str, ArraySource]]:
    """With its ids and columns, and their arrays. A `Table` given as its weight brings those not given."""
    sources: dict[str, ArraySource] = {}
    if ids is not None:
        built = _built(ids, entry.key, spool)
        check_count(range(built.record.length if ids is built else len(ids)), entry.shape[0], entry.key)
        entry, sources = replace(entry, row_space=built.record), dict(built.sources)
    elif isinstance(weight, Table):
        stored = weight.__embzarr_entry__()
        entry, sources = replace(entry, row_space=stored.entry.row_space), stored.id_arrays()
    if columns is None:
        columns = weight.columns if isinstance(weight, Table) else {}
    if not isinstance(columns, Mapping):
        message = f"columns must be a dict from a name to an array, not {type(columns).__name__}"
        raise UsageError(message, table=entry.key)
    arrays = {name: _column(name, values, entry) for name, values in columns.items()}
    sources |= {COLUMNS + name: array for name, array in arrays.items()}
    return replace(entry, columns={name: array.dtype for name, array in arrays.items()}), sources


def _column(name: str, values: Any, table: TableEntry) -> UserArray:
    if not is_safe(check_text(name, "a column's name")):
        message = f"a column's name is also its folder's, so it cannot be {name!r:.80}"
        raise UsageError(f"{message}; use ASCII letters, digits and _", rule=Rule.NAME_SAFE, table=table.key)
    array = UserArray(values.to_numpy() if hasattr(values, "to_numpy") else values, table.key)
    if array.entry_shape != table.shape[:1]:
        message = f"the column {name!r} is {array.entry_shape}, and needs one value for each of the"
        raise UsageError(f"{message} {table.shape[0]:,} rows", table=table.key)
    return array


def with_optimizer(
    entry: Entry, value: UserArray, optimizer: OptimizerState | None, total_rows: int | None = None
) -> tuple[Entry, dict[str, ArraySource]]:
    """The entry and the source of each of its arrays. With `total_rows`, the sources are a block of rows."""
    if optimizer is None:
        return entry, {entry.value_path: value}
    kind = KINDS.get(optimizer.kind, OTHER_KIND)
    slots, state = {}, {}
    for name, values in optimizer.state.items():
        source = state[name] = UserArray(
            values, entry.key, as_column=entry.section == TABLES or name in kind.per_block
        )
        shape, bounds = source.entry_shape, None
        is_extra_column = (
            name not in kind.per_element and shape != value.entry_shape and shape[:1] == value.entry_shape[:1]
        )
        if len(entry.shape) == 2 and (
            name in kind.per_block or (entry.section == TABLES and is_extra_column)
        ):
            given = optimizer.column_bounds
            if given is None and shape[1:] != (1,) and name in kind.per_block:
                raise UsageError(
                    f"slot {name!r} has the shape {shape}, so it needs column_bounds", table=entry.key
                )
            if given is not None or shape[1:] == (1,):
                bounds = (0, entry.shape[1]) if given is None else tuple(map(int, given))
        if bounds and shape[1:] != (len(bounds) - 1,):
            wanted = (*value.entry_shape[:1], len(bounds) - 1)
            message = f"slot {name!r} has one value per row and column block: {wanted}, not {shape}"
            raise UsageError(message, rule=Rule.OPTIMIZER_SHAPE, table=entry.key)
        if total_rows is not None:
            if shape[:1] != value.entry_shape[:1]:
                raise UsageError(
                    f"slot {name!r} is {shape}, beside {value.entry_shape[0]} rows", table=entry.key
                )
            shape = (total_rows, *shape[1:])
        slots[check_text(name, "a slot's name")] = Slot.of(
            optimizer.kind, shape, source.dtype, column_bounds=bounds
        )
    record = optimizer_record(optimizer, slots)
    sources: dict[str, ArraySource] = {entry.value_path: value}
    sources |= {record.slot_path(name): source for name, source in state.items()}
    return replace(entry, optimizer=record), sources


def optimizer_record(optimizer: OptimizerState, slots: Mapping[str, Slot]) -> OptimizerRecord:
    step = check_step(optimizer.step, "the optimizer's step")
    hyperparameters = dict.fromkeys(KINDS.get(optimizer.kind, OTHER_KIND).hyperparameters) | dict(
        optimizer.hyperparameters
    )
    return OptimizerRecord(optimizer.kind, hyperparameters, step, slots)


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
    entries = [_with_rows(e, tables[e.key], ids.get(e.key), columns.get(e.key), spool) for e in bare]
    with Builder(
        path,
        run,
        compression=compression,
        chunk_bytes=chunk_bytes,
        expected=names,
        discard_incomplete=discard_incomplete,
    ) as builder:
        for entry, others in entries:
            builder.write(entry, {"weight": weights[entry.key], **others})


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
        self._spool = Spool(open_store(path).scratch_folder)
        self._ids = {name: _built(each, name, self._spool) for name, each in _by_table(ids, "ids").items()}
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
            _check_taken(self._ids, self._takers, "ids")

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def add_table(
        self,
        key: str,
        weight: Any,
        *,
        ids: Any = None,
        columns: Mapping[str, Any] | None = None,
        optimizer: OptimizerState | None = None,
        features: Sequence[str] = (),
    ) -> None:
        """Write a whole table. `weight` and the optimizer's state are read a slice at a time."""
        source = UserArray(weight, key)
        entry = table_entry(key, source.entry_shape, source.dtype, features)
        entry, others = _with_rows(entry, weight, self._ids_for(entry, ids), columns, self._spool)
        self._add(entry, others, source, optimizer)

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
        columns: Mapping[str, Any] | None = None,
        optimizer: OptimizerState | None = None,
        features: Sequence[str] = (),
    ) -> TableStream:
        """Begin a table whose rows, and their optimizer state, will be appended in order."""
        check_optimizer(optimizer, key)
        if optimizer and optimizer.state:
            raise UsageError("give a streamed table's optimizer state to append(), with its rows", table=key)
        lengths = tuple(check_step(length, "a length") or 0 for length in shape)
        entry = table_entry(key, lengths, dtypes.logical_name(dtype, key), features)
        entry, others = _with_rows(entry, None, self._ids_for(entry, ids), columns, self._spool)
        stream = TableStream(self._builder, entry, others, optimizer)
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
        others: Mapping[str, ArraySource],
        value: UserArray,
        optimizer: OptimizerState | None,
    ) -> None:
        check_optimizer(optimizer, entry.key)
        entry, sources = with_optimizer(entry, value, optimizer)
        self._builder.write(entry, {**sources, **others})
