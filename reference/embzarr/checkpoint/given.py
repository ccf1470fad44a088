"""What a user gives a writer, checked and turned into entries and their sources."""

import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from embzarr.array.source import SUSPECT_BYTES, ArraySource, Lineage
from embzarr.array.spool import Spool
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.indexing import Array, Ids
from embzarr.checkpoint.reader import Dense, Optimizer, Table
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, TABLES, Entry, Sharding, TableEntry
from embzarr.format.geometry import Box, Shape, run_starts
from embzarr.format.names import is_safe, short_name
from embzarr.format.optimizer import KINDS, OTHER_KIND, SLOT_AXES, SLOT_TYPES, OptimizerRecord, Slot
from embzarr.format.root import check_step
from embzarr.format.rules import Rule
from embzarr.format.tagged import check_text
from embzarr.rows.given_ids import check_count
from embzarr.rows.id_index import BuiltIds, build_ids, in_batches

_MOST_BLOCK_BYTES = 2**30


class UserArray(ArraySource):
    """Anything with a shape, a dtype and slicing."""

    def __init__(self, values: Any, key: str, as_column: bool = False, dtype: str | None = None) -> None:
        """With `as_column`, a 1-D array counts as having one column. `dtype` is the type that is expected."""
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
        self._is_widened = (dtype, self.dtype) == ("bfloat16", "float32") and not self._stored
        """The values are bfloat16 given as float32, which is how the reader returns them."""
        if self._is_widened:
            self.dtype = "bfloat16"
        # Other array types need not be safe to slice from several threads.
        self._lock: Any = nullcontext() if isinstance(values, np.ndarray) else threading.Lock()
        self._block_bounds = _block_bounds(values, self.width * self.itemsize) if self._ndim else None
        self._block = 0, np.empty(0)
        self.is_read_in_order = self._block_bounds is not None

    @property
    def lazy(self) -> Any:
        """The values, if they are a Dask array."""
        return self._values if type(self._values).__module__.startswith("dask.") else None

    def lineage(self) -> Lineage | None:
        return self._stored.lineage() if self._stored and self._stored.shape == self.shape else None

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        """Rising rows, each run of them through one slice."""
        span = span or self.whole
        parts = np.split(rows, run_starts(rows * self.width * self.itemsize // BATCH_BYTES)[1:])
        found = [
            self.read(span.with_rows(each[0], each[-1] + 1))[each - each[0]] for each in parts if len(each)
        ]
        return np.concatenate([self.empty((0, *span.sizes[1:])), *found])

    def read(self, box: Box) -> NDArray:
        own = Box(box.offsets[: self._ndim], box.sizes[: self._ndim])
        if self._stored:
            return self._stored.read(own if self._ndim else box).reshape(box.sizes)
        with self._lock:
            block = self._sliced(own.within(Box.whole(own.sizes))) if self._ndim else _to_numpy(self._values)
        stored = dtypes.stored(self.dtype)
        if self._is_widened and (block.astype(np.float32, copy=False).view(np.uint32) & 0xFFFF).any():
            raise UsageError(
                "these float32 values are not all bfloat16 ones, and would be rounded", table=self._key
            )
        if self.dtype == "bfloat16" and (self._is_widened or block.dtype.name in ("bfloat16", "uint16")):
            block = dtypes.to_stored(block, self.dtype)
        if block.shape != own.sizes or block.dtype.name != stored.name:
            message = f"slicing gave {block.shape} {block.dtype}, where {own.sizes} {self.dtype} was expected"
            raise UsageError(message, table=self._key)
        return block.astype(stored, copy=False).reshape(box.sizes)

    def _sliced(self, index: tuple[slice, ...]) -> NDArray:
        """A source that has chunks of its own is read a row of those at a time, and so only once."""
        bounds, start, stop = self._block_bounds, index[0].start, index[0].stop
        if bounds is None or start == stop:
            return _to_numpy(self._values[index])
        parts = []
        while start < stop:
            top, block = self._block
            if not top <= start < top + len(block):
                top = int(bounds[bounds.searchsorted(start, "right") - 1])
                block = _to_numpy(self._values[top : bounds[bounds.searchsorted(stop)]])
                self._block = top, block
            part = block[start - top : stop - top][:, *index[1:]]
            if not len(part):  # the array is shorter than it claims, which `read` refuses
                break
            parts.append(part)
            start += len(part)
        if not parts:
            return np.empty(0)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _block_bounds(values: Any, row_bytes: int) -> NDArray | None:
    """The rows at which the chunks of a Zarr, HDF5 or Dask array start, and then the number of rows."""
    chunks, rows = getattr(values, "chunks", None), values.shape[0]
    if not isinstance(chunks, tuple) or not chunks or not rows:
        return None
    starts = np.cumsum([0, *chunks[0]]) if isinstance(chunks[0], tuple) else np.arange(0, rows, chunks[0])
    most_rows = max(1, _MOST_BLOCK_BYTES // max(1, row_bytes))
    return np.union1d(np.append(starts, rows), np.arange(0, rows, most_rows))


def _to_numpy(block: Any) -> NDArray:
    """A tensor of bfloat16 gives its bits, as uint16."""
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
    fused: bool | None = None
    """True if an update touches only the rows in the batch, and false if it touches all."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """State that is not an array."""

    def __post_init__(self) -> None:
        """Unknown kinds and names are kept as they are, so a near miss would never be restored."""
        kind = check_text(self.kind, "the optimizer's kind")
        if kind not in KINDS and kind.lower() in KINDS:
            raise UsageError(f"the optimizer kind {kind!r} is spelled {kind.lower()!r}")
        for name in ("state", "hyperparameters", "values"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise UsageError(f"the optimizer's {name} must be a dict, not {type(value).__name__}")
        for other, ours in _OTHER_NAMES.items():
            if kind in KINDS and other in self.hyperparameters:
                raise UsageError(f"the hyperparameter {other!r} is called {ours}")


def check_optimizer(optimizer: object, key: str) -> None:
    if not isinstance(optimizer, OptimizerState | Optimizer | None):
        message = f"optimizer must be an embzarr.OptimizerState, or a table's, not {type(optimizer).__name__}"
        raise UsageError(message, table=key)


def for_blocks(optimizer: "OptimizerState | Optimizer | None", key: str) -> OptimizerState | None:
    """For a table whose optimizer state comes later, with its rows."""
    check_optimizer(optimizer, key)
    if isinstance(optimizer, Optimizer):
        bounds = next(iter(optimizer.column_bounds.values()), None)
        fields = optimizer.hyperparameters, optimizer.step, bounds, optimizer.fused, optimizer.values
        return OptimizerState(optimizer.kind, {}, *fields)
    if optimizer and optimizer.state:
        raise UsageError("give this table's optimizer state with its rows, to append() or write()", table=key)
    return optimizer


def table_entry(key: str, shape: Shape, dtype: str, features: Sequence[str]) -> TableEntry:
    if len(shape) != 2:
        raise UsageError(f"a table must have the shape [rows, dim], not {shape}", table=key)
    name = short_name(check_text(key, "a table's key"))
    names = (features,) if isinstance(features, str) else tuple(features)
    return TableEntry(
        key=key, name=name, shape=shape, dtype=dtype, sharding=Sharding.unsharded(shape), features=names
    )


def built_ids(ids: Any, key: str, spool: Spool) -> BuiltIds:
    if isinstance(ids, BuiltIds):
        return ids
    check_count(ids, None, key)
    return build_ids(in_batches(ids), key, spool)


def with_rows_named(
    entry: TableEntry, weight: Any, ids: Any, columns: Mapping[str, Any] | None, spool: Spool
) -> tuple[TableEntry, dict[str, ArraySource]]:
    """The entry with its ids and columns, and their arrays. A `Table` as `weight` brings those not given."""
    sources: dict[str, ArraySource] = {}
    if isinstance(weight, Table) and weight.key == entry.key:
        entry = replace(entry, name=weight.name)
    if ids is None and isinstance(weight, Table):
        ids = weight.ids
    if isinstance(ids, Ids) and len(ids) == entry.shape[0]:  # also an id map, which no list can stand for
        stored = ids.__embzarr_entry__()
        entry, sources = replace(entry, row_space=stored.entry.row_space), stored.id_arrays()
    elif ids is not None:
        built = built_ids(ids, entry.key, spool)
        check_count(range(built.record.length if ids is built else len(ids)), entry.shape[0], entry.key)
        entry, sources = replace(entry, row_space=built.record), dict(built.sources)
    if columns is None:
        columns = weight.columns if isinstance(weight, Table) else {}
    entry, arrays = with_columns(entry, columns, entry.shape[0])
    return entry, sources | arrays


def with_columns(entry: TableEntry, columns: Any, rows: int) -> tuple[TableEntry, dict[str, ArraySource]]:
    """`rows` is the number that they are given for."""
    if not isinstance(columns, Mapping):
        message = f"columns must be a dict from a name to an array, not {type(columns).__name__}"
        raise UsageError(message, table=entry.key)
    arrays = {name: _column(name, values, entry.key, rows) for name, values in columns.items()}
    entry = replace(entry, columns={**entry.columns, **{name: array.dtype for name, array in arrays.items()}})
    return entry, {COLUMNS + name: array for name, array in arrays.items()}


def _column(name: str, values: Any, key: str, rows: int) -> UserArray:
    if not is_safe(check_text(name, "a column's name")):
        message = f"a column's name is also its folder's, so it cannot be {name!r:.80}"
        raise UsageError(f"{message}; use ASCII letters, digits and _", rule=Rule.NAME_SAFE, table=key)
    array = UserArray(values.to_numpy() if hasattr(values, "to_numpy") else values, key)
    if array.entry_shape != (rows,):
        message = f"the column {name!r} is {array.entry_shape}, and needs one value for each of the"
        raise UsageError(f"{message} {rows:,} rows", table=key)
    return array


def block_of(
    table: TableEntry, weight: Any, optimizer: OptimizerState | None, state: Mapping[str, Any]
) -> tuple[Entry, dict[str, ArraySource]]:
    """Some rows of a table and of its slots, and the whole table's entry as they make it."""
    block = UserArray(weight, table.key, dtype=table.dtype)
    if len(block.entry_shape) != 2 or (block.entry_shape[1], block.dtype) != (table.shape[1], table.dtype):
        message = (
            f"expected rows of {table.shape[1]} {table.dtype} values, got {block.entry_shape} {block.dtype}"
        )
        raise UsageError(message, table=table.key)
    if state and not optimizer:
        raise UsageError("optimizer state needs optimizer= where the table is begun", table=table.key)
    with_state = replace(optimizer, state=state) if optimizer else None
    return with_optimizer(table, block, with_state, table.shape[0])


def with_optimizer(
    entry: Entry,
    value: UserArray,
    optimizer: OptimizerState | Optimizer | None,
    total_rows: int | None = None,
) -> tuple[Entry, dict[str, ArraySource]]:
    """The entry and the source of each of its arrays. With `total_rows`, the sources are a block of rows."""
    if optimizer is None:
        return entry, {entry.value_path: value}
    if isinstance(optimizer, Optimizer):
        stored = optimizer.__embzarr_entry__()
        assert stored.entry.optimizer
        paths = map(stored.entry.optimizer.slot_path, optimizer.state)
        entry = replace(
            entry, optimizer=stored.entry.optimizer, has_extended_state=stored.entry.has_extended_state
        )
        return entry, {entry.value_path: value} | {path: stored.array(path) for path in paths}
    kind = KINDS.get(optimizer.kind, OTHER_KIND)
    slots, state = {}, {}
    for name, values in optimizer.state.items():
        as_column = entry.section == TABLES or name in kind.per_block
        source = state[name] = UserArray(values, entry.key, as_column=as_column)
        shape = source.entry_shape
        bounds = _column_bounds(entry, optimizer, name, shape, value.entry_shape)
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
    is_extended = bool({SLOT_TYPES, SLOT_AXES} & record.values.keys())
    return replace(entry, optimizer=record, has_extended_state=is_extended), sources


def _column_bounds(
    entry: Entry, optimizer: OptimizerState, name: str, shape: Shape, value_shape: Shape
) -> Shape | None:
    """Those of the slot with this name and shape, if it has one value per row and column block."""
    kind = KINDS.get(optimizer.kind, OTHER_KIND)
    looks_row_wise = name not in kind.per_element and shape != value_shape and shape[:1] == value_shape[:1]
    is_row_wise = name in kind.per_block or (entry.section == TABLES and looks_row_wise)
    if len(entry.shape) != 2 or not is_row_wise:
        return None
    if optimizer.column_bounds is None:
        if shape[1:] == (1,):
            return 0, entry.shape[1]
        if name in kind.per_block:
            message = f"slot {name!r} has the shape {shape}, so it needs column_bounds"
            raise UsageError(message, table=entry.key)
        return None
    bounds = tuple(map(int, optimizer.column_bounds))
    if bounds and shape[1:] != (len(bounds) - 1,):
        wanted = (*value_shape[:1], len(bounds) - 1)
        message = f"slot {name!r} has one value per row and column block: {wanted}, not {shape}"
        raise UsageError(message, rule=Rule.OPTIMIZER_SHAPE, table=entry.key)
    return bounds


def optimizer_record(optimizer: OptimizerState, slots: Mapping[str, Slot]) -> OptimizerRecord:
    step = check_step(optimizer.step, "the optimizer's step")
    always_listed = dict.fromkeys(KINDS.get(optimizer.kind, OTHER_KIND).hyperparameters)
    hyperparameters = always_listed | dict(optimizer.hyperparameters)
    return OptimizerRecord(
        optimizer.kind, hyperparameters, step, slots, dict(optimizer.values), optimizer.fused
    )
